"""`Detector` and its constructors."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, cast

from feedframe.detector.backends.factory import check_options, resolve_backend_gpu
from feedframe.detector.darknet_methods import DarknetMixin
from feedframe.detector.inference.detection_model import DetectionModel, Fit
from feedframe.detector.inference.runner import ModelRunner
from feedframe.detector.models.loader import Model, is_onnx_path, load_model, read_names
from feedframe.detector.network.graph import ResizeMode
from feedframe.detector.runners.darknet import DarknetRunner
from feedframe.detector.runners.onnx_families import Family
from feedframe.detector.runners.onnx_model import OnnxModel
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.runtime.devices import Device
from feedframe.ops.runtime.lazy_imports import torch
from feedframe.ops.validation import require_size


class Detector(DarknetMixin):
    """An object detector. Create one with `Detector.load`, with `Detector.from_torch`, or from a `DetectionModel`.

    It is thread-safe, and can be pickled and deep-copied.

    Args:
        model: A `DetectionModel`.
        device, backend, precision: For darknet networks only; see `load`.
        threads: The number of worker threads. By default, one per core.

    Attributes:
        name: The model's name in reports: by default, the name of its file or class.
        names: The class names, by label.

    Raises:
        InputError: If `model` is not a `DetectionModel`, or an argument is invalid.

    Example:
        >>> detector = Detector.load("yolov3-tiny.weights")
        >>> detector.detect("dog.jpg").names
        ['car', 'bicycle', 'dog', 'truck']
    """

    def __init__(
        self,
        model: DetectionModel | Model,
        *,
        device: Device = "auto",
        backend: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
    ) -> None:
        check_options(threads, precision=precision, backend=backend)
        if isinstance(model, Model):
            super().__init__(DarknetRunner(model, device, backend, precision, threads), threads)
        elif (device, backend, precision) == ("auto", "auto", "auto"):
            super().__init__(ModelRunner(model), threads)
        else:
            raise InputError("device, backend and precision do not apply to a DetectionModel, which selects its own")

    @classmethod
    def load(
        cls,
        weights: StrPath | None = None,
        cfg: StrPath | None = None,
        names: StrPath | Sequence[str] | None = None,
        *,
        family: Family | None = None,
        size: int | tuple[int, int] | None = None,
        mask: Sequence[int] | None = None,
        fit: Fit | None = None,
        partial: bool = False,
        device: Device = "auto",
        precision: str = "auto",
        backend: str = "auto",
        threads: int | None = None,
    ) -> Self:
        """Load a model from darknet weights, a GGUF file or an ONNX file.

        `cfg`, `mask`, `partial`, `precision` and `backend` do not apply to ONNX.

        Args:
            weights: The model file. By default, the official YOLOv3-tiny weights, which are downloaded once.
            cfg: The darknet cfg file. By default, the cfg in the GGUF file, or obj.cfg for obj.weights and
                obj_final.weights. Without one, the network is YOLOv3-tiny with the class count that matches `weights`.
            names: A file with one class name per line, or a list of names. By default, the names in the model file,
                or obj.names for obj.weights and obj_final.weights.
            family: The layout of an ONNX file whose tensor names and metadata do not identify it: "yolov5", "yolov8",
                "yolo11", "yolo26", "yolox", "rf-detr", "d-fine", "rt-detr" or "feedframe".
            size: The input size, as an int or (height, width). By default, the size in the cfg or the ONNX file.
            mask: The anchor indices of the last head. By default, the mask in the cfg, or (1, 2, 3) for the official
                weights.
            fit: The resize mode, "letterbox" or "stretch". By default, the cfg's `letter_box`, or else the default of
                the darknet version that wrote `weights`. For ONNX, the default is the family's.
            partial: Whether to accept a backbone such as yolov3-tiny.conv.15 for training. The missing layers are
                initialized randomly and listed in `fresh_layers`.
            device: "cpu", "cuda", "cuda:N", or "auto" for a CUDA GPU if one is available.
            precision: "fp32", or "auto" to allow int16 on a CPU and float16 on a GPU.
            backend: "cpu" for Feedframe's kernels, "torch", or "auto" for the kernels on a CPU and torch on a GPU.
            threads: The thread count of inference and of a frame's workers. By default, one per core.

        Returns:
            The detector.

        Raises:
            InputError: If an argument is invalid, a file is malformed, `weights` does not match the network, or an
                ONNX file's family is unknown.
            OSError: If a file cannot be read or downloaded.

        Example:
            >>> detector = Detector.load("obj_best.weights", "obj.cfg", size=608)
            >>> detector = Detector.load("yolox_nano.onnx", family="yolox")
        """
        check_options(threads, precision=precision, backend=backend)
        if weights is not None and (family is not None or is_onnx_path(weights)):
            if Path(weights).suffix.lower() in (".gguf", ".weights"):
                raise InputError(f"family (--family) describes an ONNX file, so omit it for {weights}")
            is_provided = {"cfg": cfg, "mask": mask is not None, "partial": partial}
            is_provided |= {"backend": backend != "auto", "precision": precision != "auto"}
            if arguments := [name for name, value in is_provided.items() if value]:
                raise InputError(f"{weights} is read as ONNX, to which {' and '.join(arguments)} cannot apply")
            return cls(OnnxModel(Path(weights), family, names, size, fit, device, threads), threads=threads)
        if family is not None:
            raise InputError("family describes an ONNX file, but no model was passed (--model)")
        resolve_backend_gpu(backend, device)  # Validate the device before a download starts.
        model = load_model(weights, cfg, names, size, mask, cast(ResizeMode | None, fit), partial)
        return cls(model, device=device, backend=backend, precision=precision, threads=threads)

    @classmethod
    def from_torch(
        cls,
        module: torch.nn.Module,
        names: StrPath | Sequence[str] | None = None,
        *,
        processor: Any = None,
        threads: int | None = None,
    ) -> Self:
        """Create a detector from a torchvision or Hugging Face Transformers detection model.

        The module is not copied. It runs with its current weights, device and dtype, in eval mode, and with its
        library's preprocessing and postprocessing, so `iou` applies only between tiles.

        Args:
            module: A model from `torchvision.models.detection`, or one such as `AutoModelForObjectDetection` returns.
            names: A list of class names, or a file with one name per line. The background class may be omitted. By
                default, the names in a Hugging Face config, or COCO's for a torchvision model with 91 labels.
            processor: A Hugging Face model's image processor. By default, the one stored with the pretrained model.
            threads: The number of a frame's workers. By default, one per core.

        Returns:
            The detector.

        Raises:
            InputError: If `module` is of another kind, `names` does not match it, or its processor cannot be found.

        Example:
            >>> detector = Detector.from_torch(AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50"))
        """
        from feedframe.detector.runners.torch_models import wrap_module

        return cls(wrap_module(module, None if names is None else read_names(names), processor), threads=threads)

    def __repr__(self) -> str:
        target = f"device='{self.device}'" if self._runner.gpu else f"backend={self.backend!r}"
        return f"Detector({len(self.names)} classes, size={self.size}, {target})"

    @property
    def backend(self) -> str:
        """What runs the model: "cpu" for Feedframe's kernels, "torch", "onnxruntime" or "custom"."""
        return self._runner.backend

    @property
    def device(self) -> torch.device:
        """The torch device on which the model runs."""
        return self._runner.gpu or torch.device("cpu")

    @property
    def size(self) -> tuple[int, int] | None:
        """The (height, width) of the model's input, or None if the model resizes its images itself."""
        return None if (size := self._runner.input_spec.size) is None else require_size("size", size)

    @property
    def fit(self) -> Fit | None:
        """The resize mode: "letterbox", "top-left" or "stretch", or None if the model resizes its images itself."""
        return None if self.size is None else self._runner.input_spec.fit
