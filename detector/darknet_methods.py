"""The members of `Detector` that need a darknet network."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe import DataFrame
from feedframe.dataframe.values.row import Row
from feedframe.detector.class_replacement import replace_classes
from feedframe.detector.detection_methods import Classes, DetectionMixin
from feedframe.detector.formats.limits import MAX_CLASSES
from feedframe.detector.inference.detection_model import InputSpec
from feedframe.detector.inference.detections import Detections
from feedframe.detector.inference.postprocessing import DETECT_THRESHOLD, NMS_IOU
from feedframe.detector.inference.preprocessing import resize_to_input
from feedframe.detector.models.loader import read_names
from feedframe.detector.models.writer import save_model
from feedframe.detector.network.graph import Network
from feedframe.detector.network.head_decoding import decode_dense
from feedframe.detector.network.summary import format_layer_table
from feedframe.detector.runners.darknet import DarknetRunner
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.runtime import gpu
from feedframe.ops.runtime.lazy_imports import torch
from feedframe.ops.validation import require_integer, require_seed

if TYPE_CHECKING:
    from feedframe.detector.network.torch_module import NetworkModule


class NotDarknetError(InputError, AttributeError):
    """Also an AttributeError, so that `hasattr` and debuggers can probe the properties that raise it."""


class DarknetMixin(DetectionMixin):
    @property
    def network(self) -> Network:
        """The layer graph of a darknet network, which `yolo_loss` takes."""
        return self._get_darknet_runner("network").network

    @property
    def fresh_layers(self) -> tuple[int, ...]:
        """The indices of the layers of a darknet network that `partial=True` initialized randomly."""
        return self._get_darknet_runner("fresh_layers").model.initialized_layers

    @property
    def module(self) -> NetworkModule:
        """The network as a trainable torch module, initially in eval mode on the CPU.

        It maps (N, 3, H, W) floats on the 0..1 scale to the list of raw heads. Detection and `save` use its current
        weights, so after the first access, each detection call checks them for changes.

        Example:
            >>> optimizer = torch.optim.SGD(detector.module.parameters(), lr=1e-3)
        """
        return self._get_darknet_runner("module").get_module()

    def with_classes(self, names: StrPath | Sequence[str], *, seed: int = 0) -> Self:
        """Create a copy of a darknet detector with heads for other classes, to train in a custom loop.

        The current weights are retained, except those of the removed classes. A class whose name the detector already
        has keeps its weights, and the others are initialized randomly.

        Args:
            names: A list of class names, or a file with one name per line.
            seed: The seed of the new weights.

        Returns:
            The new detector.

        Raises:
            InputError: If an argument is invalid, or a head's input is not a convolution that can be resized.

        Example:
            >>> module = detector.with_classes(frame.classes).module.train()
        """
        runner, class_names = self._get_darknet_runner("with_classes"), read_names(names)
        require_integer("the number of names", len(class_names), maximum=MAX_CLASSES)
        model = replace_classes(runner.get_current_model(), class_names, require_seed(seed))
        detector = copy.copy(self)
        detector._runner = DarknetRunner(model, **runner.options, thread_count=self._thread_count)
        detector.names = class_names
        return detector

    def save(self, path: StrPath, *, float16: bool = False) -> list[Path]:
        """Save the model with its current weights.

        Args:
            path: The output file, whose suffix selects the format. A .gguf file holds the complete model. A darknet
                .weights file is written with a .cfg and a .names file. An .onnx file maps NCHW floats on the 0..1 scale
                to the output of `decode`.
            float16: Whether to store the convolution kernels in float16. Only GGUF supports this.

        Returns:
            The paths of the written files.

        Raises:
            InputError: If the suffix is unsupported, the format cannot represent the model, or the call would overwrite
                a file that the detector was loaded from, or a .cfg or .names file that Feedframe did not write.

        Example:
            >>> detector.save("model.gguf")
            [PosixPath('model.gguf')]
        """
        return save_model(self._get_darknet_runner("save").get_current_model(), path, float16=float16)

    def layer_table(self) -> str:
        """Format the network as a table.

        Returns:
            One line per layer, with its output shape and type.

        Example:
            >>> print(detector.layer_table())
        """
        return format_layer_table(self._get_darknet_runner("layer_table").network)

    def heads(self, images: NDArray[np.uint8] | torch.Tensor) -> list[torch.Tensor]:
        """Run the network on a batch.

        Args:
            images: An RGB uint8 batch, NCHW or NHWC, whose height and width equal `size`.

        Returns:
            One raw (N, channels, H, W) tensor per head, on `device`.

        Raises:
            InputError: If `images` has the wrong dtype or shape.

        Example:
            >>> heads = detector.heads(batch["image"])
        """
        return [torch.as_tensor(head) for head in self._get_darknet_runner("heads").compute_raw_heads(images)]

    def postprocess(
        self,
        heads: Sequence[torch.Tensor],
        batch: Mapping[str, Any],
        threshold: float = DETECT_THRESHOLD,
        *,
        iou: float = NMS_IOU,
        max_detections: int | None = None,
        classes: Classes = None,
    ) -> list[Detections]:
        """Decode raw heads, apply NMS, and map the boxes to the pixels of the source images.

        Args:
            heads: The output of `heads` or `module` for `batch`.
            batch: A batch of a frame that `prepare` returned.
            threshold: The score, from 0 to 1, that a detection must exceed.
            iou: The IoU threshold of per-class non-maximum suppression (NMS).
            max_detections: The maximum number of detections per image, or None for no limit.
            classes: The names or indices of the classes to keep, or None for all.

        Returns:
            One `Detections` per image.

        Raises:
            InputError: If the shapes of `heads` do not match `batch` and the network, or an argument is invalid.

        Example:
            >>> detections = detector.postprocess(detector.heads(batch["image"]), batch)
        """
        predictor = self._create_predictor(threshold, iou, max_detections, classes)
        network = self._get_darknet_runner("postprocess").network
        tensors = [head.detach() for head in _validate_heads(heads, len(batch["image"]), network)]
        raw_heads = tensors if gpu.is_gpu(tensors[0].device) else [head.cpu().numpy() for head in tensors]
        source_transforms = batch.source_transforms.get("image") if isinstance(batch, Row) else None
        predictions = predictor.config.apply(network, raw_heads, source_transforms)
        return predictor.build_detections(predictions, batch, "image")

    def decode(self, heads: Sequence[torch.Tensor]) -> torch.Tensor:
        """Decode every prediction in DeepStream-Yolo's layout, without thresholding, clipping or NMS.

        Args:
            heads: The output of `heads` or `module`.

        Returns:
            An (N, predictions, 6) tensor, ordered by head, anchor, row and column. Each prediction is x1, y1, x2, y2 in
            network input pixels, the highest class score, and the index of that class, or -1 if no score is above 0.

        Raises:
            InputError: If the shapes of `heads` do not match the network.

        Example:
            >>> detector.decode(detector.heads(batch["image"])).shape
            torch.Size([8, 2535, 6])
        """
        network = self._get_darknet_runner("decode").network
        return decode_dense(_validate_heads(heads, len(heads[0]) if heads else 0, network), network)

    def _resize_images(self, frame: DataFrame, spec: InputSpec) -> DataFrame:
        if not isinstance(runner := self._runner, DarknetRunner):
            return super()._resize_images(frame, spec)
        # The same steps as in training, so that a saved `state_dict` of either pipeline remains valid.
        return resize_to_input(frame, "image", "image", runner.network.input[1:], runner.model.resize_mode)

    def _get_darknet_runner(self, member_name: str) -> DarknetRunner:
        if not isinstance(self._runner, DarknetRunner):
            raise NotDarknetError(f"{member_name} needs a darknet or GGUF model, and {self.name} is not one")
        return self._runner


def _validate_heads(heads: Sequence[torch.Tensor], image_count: int, network: Network) -> list[torch.Tensor]:
    expected_shapes = [(image_count, *head.shape) for head in network.heads]
    if (actual_shapes := [tuple(head.shape) for head in heads]) != expected_shapes:
        raise InputError(f"expected heads of shapes {expected_shapes}, not {actual_shapes}")
    return [torch.as_tensor(head).float() for head in heads]
