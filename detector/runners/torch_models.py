"""The detectors of torchvision and Hugging Face Transformers, each as a `DetectionModel`."""

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedframe.detector.inference.detection_model import DetectionModel, InputSpec, Predictions
from feedframe.detector.inference.runner import UNUSED_NAME
from feedframe.detector.runners.class_names import COCO_ID_COUNT, create_default_names, resolve_names
from feedframe.ops.errors import InputError
from feedframe.ops.runtime import gpu

type Images = Sequence[NDArray[np.uint8]]

# One forward pass already uses all of torch's threads, and several detectors may share a module and its mode.
_FORWARD_LOCK = threading.RLock()


def wrap_module(module: Any, names: Sequence[str] | None, processor: Any) -> DetectionModel:
    """See `Detector.from_torch` for the parameters."""
    # The wrapper of torch.compile has the original module as `_orig_mod`.
    module_class = type(getattr(module, "_orig_mod", module))
    libraries = {base.__module__.partition(".")[0] for base in module_class.__mro__}
    if "transformers" in libraries and module_class.__name__.endswith("ForObjectDetection"):
        return TransformersModel(module, module_class.__name__, names, processor)
    if any(base.__module__.startswith("torchvision.models.detection") for base in module_class.__mro__):
        if processor is not None:
            raise InputError("processor is for Hugging Face models, but module is a torchvision model")
        return TorchvisionModel(module, module_class.__name__, names)
    raise InputError(
        f"module must be a torchvision detector or a Hugging Face ...ForObjectDetection model, but is a "
        f"{module_class.__name__}. Export it to ONNX, or wrap it in a DetectionModel"
    )


class _TorchModel:
    backend = "torch"
    # Both libraries pad a batch to its largest image, which would make a result depend on the other images.
    input_spec = InputSpec(None, batch_size=1)

    def __init__(self, module: Any, name: str) -> None:
        self._module, self.name = module, name

    @property
    def gpu(self) -> torch.device | None:
        return device if gpu.is_gpu(device := self._get_parameter().device) else None

    def _get_parameter(self) -> torch.Tensor:
        parameter: torch.Tensor = next(self._module.parameters())
        return parameter

    @contextmanager
    def _enter_eval_mode(self) -> Iterator[None]:
        """Disable gradients and training mode, and restore the mode of each submodule afterward."""
        with _FORWARD_LOCK, torch.no_grad():
            training_modules = [module for module in self._module.modules() if module.training]
            if training_modules:
                self._module.eval()
            try:
                yield
            finally:
                for module in training_modules:
                    module.training = True


class TorchvisionModel(_TorchModel):
    def __init__(self, module: Any, name: str, names: Sequence[str] | None) -> None:
        super().__init__(module, name)
        default_names = None
        if label_count := _count_torchvision_labels(module):
            default_names = create_default_names(name, label_count, may_use_category_ids=True)
            if label_count != COCO_ID_COUNT:  # Label 0 is the background.
                default_names = [UNUSED_NAME, *default_names[:-1]]
        self.names = resolve_names(name, names, default_names)

    def predict_batch(self, images: Images, threshold: float) -> list[Predictions]:
        parameter = self._get_parameter()
        tensors = [torch.from_numpy(image).to(parameter.device).permute(2, 0, 1) for image in images]
        tensors = [(tensor / 255).to(parameter.dtype) for tensor in tensors]
        with self._enter_eval_mode():
            return _convert_results(self._module(tensors))


class TransformersModel(_TorchModel):
    def __init__(self, module: Any, class_name: str, names: Sequence[str] | None, processor: Any) -> None:
        super().__init__(module, module.name_or_path or class_name)
        if hasattr(module.config, "text_config"):
            raise InputError(f"{class_name} needs text prompts; wrap it in a DetectionModel that passes them")
        self._processor = _load_processor(module) if processor is None else processor
        if not hasattr(self._processor, "post_process_object_detection"):
            raise InputError(f"processor must be the model's image processor, but is {self._processor!r:.60}")
        parameters = inspect.signature(self._processor.post_process_object_detection).parameters
        has_option = "use_focal_loss" in parameters and hasattr(module.config, "use_focal_loss")
        self._options = {"use_focal_loss": module.config.use_focal_loss} if has_option else {}
        name_by_label = module.config.id2label
        recorded_names = [name_by_label.get(label, UNUSED_NAME) for label in range(max(name_by_label) + 1)]
        self.names = resolve_names(self.name, names, recorded_names)

    def predict_batch(self, images: Images, threshold: float) -> list[Predictions]:
        parameter = self._get_parameter()
        inputs = self._processor(list(images), return_tensors="pt", input_data_format="channels_last")
        inputs = inputs.to(device=parameter.device, dtype=parameter.dtype)
        with self._enter_eval_mode():
            outputs = self._module(**inputs)
        # A half-precision box would be rounded to several pixels when it is scaled.
        outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
        options = {"threshold": threshold, "target_sizes": [image.shape[:2] for image in images], **self._options}
        return _convert_results(self._processor.post_process_object_detection(outputs, **options))


def _convert_results(results: Sequence[dict[str, Any]]) -> list[Predictions]:
    return [Predictions(result["boxes"], result["scores"], result["labels"], needs_nms=False) for result in results]


def _count_torchvision_labels(module: Any) -> int | None:
    """Read the count from the head of an R-CNN, a RetinaNet or FCOS, or an SSD. Returns None for a custom head."""
    for name, submodule in module.named_modules():
        if name.endswith("box_predictor.cls_score"):
            return getattr(submodule, "out_features", None)
        if name.endswith("head.classification_head"):
            return getattr(submodule, "num_classes", None) or getattr(submodule, "num_columns", None)
    return None


def _load_processor(module: Any) -> Any:
    advice = "pass processor=, the image processor that it was trained with"
    if not module.name_or_path:
        raise InputError(f"the {type(module).__name__} was not loaded with from_pretrained; {advice}")
    try:
        return import_module("transformers").AutoImageProcessor.from_pretrained(module.name_or_path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load an image processor from {module.name_or_path}; {advice}") from error
