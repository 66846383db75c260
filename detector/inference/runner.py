"""`Runner`, which maps a preprocessed batch to final predictions, and its implementation for a `DetectionModel`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.column_values import as_numpy
from feedframe.detector.inference.detection_model import DetectionModel, InputSpec, Predictions
from feedframe.detector.inference.postprocessing import ImagePredictions, PostprocessConfig
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.nms import Floats, non_max_suppression
from feedframe.ops.runtime.lazy_imports import TorchDevice

UNUSED_NAME = "N/A"
PLACEHOLDER_NAMES = (UNUSED_NAME, "__background__")


class Runner(Protocol):
    """Thread-safe."""

    name: str
    names: tuple[str, ...]
    files: tuple[Path, ...]
    input_spec: InputSpec

    @property
    def backend(self) -> str: ...

    @property
    def gpu(self) -> TorchDevice | None:
        """The GPU on which the model runs, or None for the CPU."""

    @property
    def pinned_gpu(self) -> TorchDevice | None:
        """If set, a frame's batches are passed as tensors in pinned memory for this GPU. Otherwise they are arrays."""

    @property
    def batch_size(self) -> int: ...

    def compute_predictions(
        self, images: Any, source_transforms: NDArray[np.void] | None, config: PostprocessConfig
    ) -> list[ImagePredictions]:
        """Return the predictions that `config` selects in each image, in the pixels of the model's input."""


class ModelRunner:
    """Runs a `DetectionModel`. Its optional attributes `name`, `files`, `backend` and `gpu` are passed on."""

    pinned_gpu = None

    def __init__(self, model: DetectionModel) -> None:
        if not isinstance(model, DetectionModel) or not isinstance(model.input_spec, InputSpec):
            raise InputError(
                f"model must have names, an InputSpec as input_spec, and predict_batch, but is {model!r:.60}. "
                "Use Detector.load for a file, and Detector.from_torch for a torchvision or Hugging Face module"
            )
        self._model, self.input_spec, self.batch_size = model, model.input_spec, model.input_spec.batch_size
        self.name = str(getattr(model, "name", type(model).__name__))
        self.files = tuple(getattr(model, "files", ()))
        self.backend = str(getattr(model, "backend", "custom"))
        model_names = list(map(str, model.names))
        self._model_class_count = len(model_names)
        self._model_labels = np.flatnonzero([name not in PLACEHOLDER_NAMES for name in model_names])
        """The model's label of each of `names`."""
        self.names = tuple(model_names[label] for label in self._model_labels)

    @property
    def gpu(self) -> TorchDevice | None:
        return getattr(self._model, "gpu", None)

    def compute_predictions(
        self, images: Any, source_transforms: NDArray[np.void] | None, config: PostprocessConfig
    ) -> list[ImagePredictions]:
        results = self._model.predict_batch(images, config.threshold)
        is_valid = isinstance(results, Sequence) and all(isinstance(result, Predictions) for result in results)
        if not is_valid or len(results) != len(images):
            expected = f"a list of {len(images)} Predictions, one per image"
            raise InputError(f"{self.name}: predict_batch must return {expected}, not {results!r:.80}")
        return [self._select_predictions(result, config) for result in results]

    def _select_predictions(self, predictions: Predictions, config: PostprocessConfig) -> ImagePredictions:
        boxes, scores, model_labels = self._validate_predictions(predictions)
        labels = np.arange(len(self.names)) if config.labels is None else config.labels
        if model_labels is not None:
            # NMS takes one column per class. Only the classes that occur get one, which bounds the memory.
            labels = labels[np.isin(self._model_labels[labels], model_labels)]
            scores = np.where(model_labels[:, None] == self._model_labels[labels], scores[:, None], np.float32(0))
        elif len(labels) < self._model_class_count:
            scores = scores.take(self._model_labels[labels], axis=1)
        if predictions.needs_nms:
            limits: dict[str, Any] = {"iou": config.iou, "max_detections": config.max_detections}
            rows, columns = non_max_suppression(boxes, scores, threshold=config.threshold, **limits)
        else:
            rows, columns = np.nonzero(scores > config.threshold)
            order = np.argsort(-scores[rows, columns], kind="stable")[: config.max_detections]
            rows, columns = rows[order], columns[order]
        if not np.isfinite(boxes := boxes[rows]).all():
            raise InputError(f"{self.name} predicted a box that is NaN or infinite")
        return ImagePredictions(boxes, scores[rows, columns], labels[columns])

    def _validate_predictions(self, predictions: Predictions) -> tuple[Floats, Floats, NDArray[Any] | None]:
        boxes, scores = (np.asarray(as_numpy(values), np.float32) for values in predictions[:2])
        labels = None if predictions.labels is None else np.asarray(as_numpy(predictions.labels))
        class_count = self._model_class_count
        if boxes.size == scores.size == 0:
            return boxes.reshape(0, 4), scores.reshape(0, class_count), None
        shapes = [array.shape for array in (boxes, scores, labels) if array is not None]
        row_count = boxes.size // 4
        if shapes not in ([(row_count, 4), (row_count, class_count)], [(row_count, 4), (row_count,), (row_count,)]):
            raise InputError(
                f"{self.name} has {class_count} class names, so its boxes and scores must have the shapes (n, 4) and "
                f"(n, {class_count}), or (n, 4) and (n,) with labels (n,), but the shapes are {shapes}"
            )
        if labels is not None and len(invalid := labels[(labels < 0) | (labels >= class_count) | (labels % 1 != 0)]):
            raise InputError(f"{self.name} predicted the label {invalid[0]:g}, but has {class_count} class names")
        return boxes, scores, labels
