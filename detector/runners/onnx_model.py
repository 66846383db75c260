"""An ONNX file of a known family as a `DetectionModel`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.inference.detection_model import Fit, InputSpec, Predictions
from feedframe.detector.inference.runner import UNUSED_NAME
from feedframe.detector.models.loader import read_names
from feedframe.detector.runners.class_names import create_default_names, resolve_names
from feedframe.detector.runners.onnx_decoders import LayoutError, Outputs, RfDetrDecoder, RtDetrDecoder
from feedframe.detector.runners.onnx_families import (
    FAMILIES,
    TARGET_SIZES_INPUT,
    Family,
    describe_tensors,
    select_decoder,
)
from feedframe.detector.runners.onnx_metadata import Metadata, read_label_modulus, read_metadata
from feedframe.detector.runners.onnx_session import OnnxSession, TensorInfo
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.runtime.devices import Device
from feedframe.ops.runtime.lazy_imports import TorchDevice
from feedframe.ops.runtime.memory import round_up
from feedframe.ops.runtime.thread_pool import act_as_worker
from feedframe.ops.validation import Size, require_choice, require_size

MAX_INPUT_PIXELS = 1 << 26
"""For one session call, including a fixed batch size."""

_INPUT_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16"}
_CPU_BATCH_SIZE = 8
"""Amortizes a frame's overhead per chunk. The session receives single images, whose activations stay in the cache."""
_GPU_BATCH_SIZE = 16


class OnnxModel:
    backend = "onnxruntime"

    def __init__(
        self,
        path: Path,
        family: Family | None = None,
        names: StrPath | Sequence[str] | None = None,
        size: Size | None = None,
        fit: Fit | None = None,
        device: Device = "auto",
        thread_count: int | None = None,
    ) -> None:
        """See `Detector.load` for the parameters."""
        if family is not None:
            require_choice("family", family, FAMILIES)
        self.name = path.name
        self.files = tuple(Path(source).absolute() for source in (path, names) if isinstance(source, str | os.PathLike))
        self._session = session = OnnxSession(path, device, thread_count)
        metadata = read_metadata(session)
        decoder_class, family_name = select_decoder(session, metadata, family)
        self._input = _find_image_input(session)
        self._output_names = list(decoder_class.output_names or session.outputs)[: len(decoder_class.output_names) or 1]
        # A model with embedded NMS is traced for one batch size, even if the axis is dynamic.
        self._has_traced_batch_size = metadata.has_final_rows
        provided_names = None if names is None else read_names(names)
        name_count = len(metadata.names or provided_names or ()) or None
        self._decoder = decoder_class(self._resolve_size(size, metadata), name_count, metadata.has_extra_channels)

        options = {**decoder_class.input_options, **metadata.input_options, **({} if fit is None else {"fit": fit})}
        batch_size = round_up(_GPU_BATCH_SIZE if session.gpu else _CPU_BATCH_SIZE, self._input.shape[0] or 1)
        options |= {"dtype": _INPUT_DTYPES[self._input.type], "batch_size": batch_size}
        self.input_spec = InputSpec(self._decoder.size, **options)
        try:
            self._decoder.inspect_outputs(self._probe_outputs())
        except LayoutError as error:
            raise InputError(
                f"{path}: a {family_name} model has the output {error}, but this one does not "
                f"({describe_tensors(session)}). {error.advice} (--family)"
            ) from None
        self.names = self._resolve_names(provided_names, metadata)

    @property
    def gpu(self) -> TorchDevice | None:
        return self._session.gpu

    def predict_batch(self, images: NDArray[Any], threshold: float) -> list[Predictions]:
        is_batched = self.gpu and not self._has_traced_batch_size
        step = self._input.shape[0] or (len(images) if is_batched else 1)
        return [
            self._decoder.decode_outputs(outputs, threshold)
            for start in range(0, len(images), step)
            for outputs in self._run_session(images[start : start + step])
        ]

    def _run_session(self, images: NDArray[Any]) -> list[Outputs]:
        """Return the outputs of each image. A fixed batch size is filled with blank images."""
        image_count, batch_size = len(images), self._input.shape[0] or len(images)
        if image_count < batch_size:
            images = np.concatenate([images, np.zeros((batch_size - image_count, *images.shape[1:]), images.dtype)])
        inputs = {self._input.name: images}
        if TARGET_SIZES_INPUT in self._session.inputs:
            dtype = np.float32 if "float" in self._session.inputs[TARGET_SIZES_INPUT].type else np.int64
            inputs[TARGET_SIZES_INPUT] = np.tile(np.array(self._decoder.size[::-1], dtype), (batch_size, 1))
        outputs = self._session.run(self._output_names, inputs)
        if not all(isinstance(output, np.ndarray) and output.shape[:1] == (batch_size,) for output in outputs):
            raise InputError(f"{self._session.path}: the first axis of {self._output_names} is not the batch")
        outputs = [output.astype(np.float32, copy=False) for output in outputs]
        return [[output[index] for output in outputs] for index in range(image_count)]

    def _probe_outputs(self) -> Outputs:
        """Run the model on a gray image, which reveals dynamic shapes and invalid weights."""
        if not set(self._output_names) <= self._session.outputs.keys():
            raise LayoutError(f"names {', '.join(self._output_names)}")
        gray_image = np.full((1, 3, *self._decoder.size), 0.5, self.input_spec.dtype)
        with act_as_worker():  # Uses the existing single-threaded session.
            (outputs,) = self._run_session(gray_image)
        if any(np.isnan(output).any() for output in outputs):
            raise InputError(f"{self._session.path}: the model's output contains NaN, so its weights are invalid")
        return outputs

    def _resolve_size(self, size: Size | None, metadata: Metadata) -> tuple[int, int]:
        path, (batch_size, _, *fixed_size) = self._session.path, self._input.shape
        requested_size = size if size is not None else fixed_size if all(fixed_size) else metadata.size
        if requested_size is None:
            raise InputError(f"{path} has a dynamic input size; pass size= (--size), the size that it was trained at")
        height, width = require_size("size", requested_size)
        if any(fixed not in (None, side) for fixed, side in zip(fixed_size, (height, width), strict=True)):
            raise InputError(f"{path} has the fixed input {self._input}, so size cannot be {(height, width)}")
        if (batch_size or 1) * height * width > MAX_INPUT_PIXELS:
            raise InputError(
                f"{path}: an input of {(batch_size or 1, height, width)} exceeds {MAX_INPUT_PIXELS:,} pixels"
            )
        return height, width

    def _resolve_names(self, names: tuple[str, ...] | None, metadata: Metadata) -> Sequence[str]:
        path, is_rf_detr = str(self._session.path), isinstance(self._decoder, RfDetrDecoder)
        is_rt_detr = isinstance(self._decoder, RtDetrDecoder)
        label_count = read_label_modulus(self._session) if is_rt_detr else self._decoder.class_count
        default_names: Sequence[str] | None = metadata.names
        if label_count is not None:
            if default_names and is_rf_detr:  # Its metadata omits the unused labels.
                default_names = [*default_names, *[UNUSED_NAME] * (label_count - len(default_names))]
            if not default_names:
                default_names = create_default_names(path, label_count, may_use_category_ids=is_rf_detr)
            if len(default_names) != label_count:
                raise InputError(f"{path} has {label_count} classes, but its metadata names {len(default_names)}")
        return resolve_names(path, names, default_names)


def _find_image_input(session: OnnxSession) -> TensorInfo:
    inputs = [tensor for name, tensor in session.inputs.items() if name != TARGET_SIZES_INPUT]
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].shape[1] not in (3, None):
        raise InputError(f"{session.path}: expected one input (batch, 3, height, width) ({describe_tensors(session)})")
    if inputs[0].type not in _INPUT_DTYPES:
        raise InputError(f"{session.path}: the input must be float32 or float16, but is {inputs[0].type}")
    return inputs[0]
