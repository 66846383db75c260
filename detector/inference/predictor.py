"""Connects preprocessing, a model and postprocessing, for single images and for frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe import DataFrame, to_source
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.node import Node, NodeKind, SchedulingHints
from feedframe.dataframe.plan.step_recording import step
from feedframe.dataframe.steps.images.transform_nodes import get_image_column
from feedframe.dataframe.values.column_values import Values, as_recipe
from feedframe.dataframe.values.row import Row
from feedframe.detector.inference.detections import Detections
from feedframe.detector.inference.postprocessing import ImagePredictions, PostprocessConfig
from feedframe.detector.inference.preprocessing import (
    normalize_for_model,
    render_regions,
    require_rgb,
    resize_for_model,
)
from feedframe.detector.inference.runner import Runner
from feedframe.detector.inference.tiling import TileGrid, Tiling
from feedframe.ops.convolution.base import split_evenly
from feedframe.ops.errors import InputError
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.thread_pool import act_as_worker, get_default_thread_count, get_shared_thread_pool
from feedframe.ops.validation import require_integer

OUTPUT_COLUMN = "detections"
_INPUT_COLUMN = "_detector_input"

type SourceTransforms = NDArray[np.void]
type Pixels = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Predictor:
    """A model with the settings of one call."""

    runner: Runner
    names: Sequence[str]
    config: PostprocessConfig
    tiling: Tiling | None
    batch_size: int | None
    thread_count: int | None

    def detect_image(self, pixels: Pixels) -> Detections:
        """Detect the objects in an RGB HWC image."""
        predict = self._predict_image if self.tiling is None else self._predict_tiles
        return self._create_detections(predict(pixels), pixels.shape[:2])

    def add_detections(self, frame: DataFrame, column: str) -> DataFrame:
        """Return `frame` with the detections of the image `column` in `OUTPUT_COLUMN`."""
        spec, batch_size, pinned_gpu = self.runner.input_spec, self._get_batch_size(), self.runner.pinned_gpu
        if get_image_column(frame.plan, "predict", column).is_normalized:
            raise InputError(f"{column!r} is normalized, but a detector needs RGB uint8; remove the normalize step")
        if self.tiling is not None or spec.size is None:
            return map_images(frame, self._detect_unresized, column, size=1 if self.tiling else batch_size)
        frame = normalize_for_model(resize_for_model(frame, column, _INPUT_COLUMN, spec), _INPUT_COLUMN, spec)
        return frame.map_batches(
            self._detect_batch,
            _INPUT_COLUMN,
            into=OUTPUT_COLUMN,
            size=batch_size,
            layout=spec.layout,
            dtype=spec.dtype,
            pin_for=pinned_gpu,
            arrays=pinned_gpu is None,
        ).drop(_INPUT_COLUMN)

    def build_detections(self, predictions: Sequence[ImagePredictions], batch: Any, column: str) -> list[Detections]:
        """Map `predictions` from the images in `column` of `batch` to their source images."""
        source_predictions = _map_to_source(predictions, batch, column)
        sizes = map(tuple, batch.source_transforms[column]["source_size"].tolist())
        return list(map(self._create_detections, source_predictions, sizes, strict=True))

    def _get_batch_size(self) -> int:
        return self.runner.batch_size if self.batch_size is None else require_integer("batch_size", self.batch_size)

    def _create_detections(self, predictions: ImagePredictions, size: tuple[int, int]) -> Detections:
        return Detections(*predictions, [self.names[label] for label in predictions.labels.tolist()], size)

    def _detect_batch(self, batch: Row) -> list[Detections]:
        source_transforms = batch.source_transforms.get(_INPUT_COLUMN)
        predictions = self.runner.compute_predictions(batch[_INPUT_COLUMN], source_transforms, self.config)
        return self.build_detections(predictions, batch, _INPUT_COLUMN)

    def _detect_unresized(self, images: list[Pixels], source_transforms: SourceTransforms) -> list[Detections]:
        if self.tiling is None:
            predictions = self.runner.compute_predictions(images, source_transforms, self.config)
        else:
            predictions = list(map(self._predict_tiles, images))
        return self.build_detections(predictions, _create_batch(source_transforms), _INPUT_COLUMN)

    def _predict_image(self, pixels: Pixels) -> ImagePredictions:
        return self._predict_regions(pixels, None, pixels.shape[:2])[0]

    def _predict_regions(
        self, pixels: Pixels, corners: NDArray[np.int64] | None, size: tuple[int, int]
    ) -> list[ImagePredictions]:
        """Return the predictions of each region, in its own pixels. See `render_regions` for the parameters."""
        images, source_transforms = render_regions(pixels, corners, size, self.runner.input_spec)
        predictions = self.runner.compute_predictions(images, source_transforms, self.config)
        return _map_to_source(predictions, _create_batch(source_transforms), _INPUT_COLUMN)

    def _predict_tiles(self, pixels: Pixels) -> ImagePredictions:
        assert self.tiling is not None
        grid = TileGrid(self.tiling, pixels.shape[:2])
        if not (tile_count := len(grid.corners)):
            return self._predict_image(pixels)
        pixels = np.ascontiguousarray(pixels)  # Otherwise each batch would copy the image.
        thread_count = self.thread_count or get_default_thread_count()
        batch_count = ceil_divide(tile_count, thread_count * self._get_batch_size()) * thread_count

        def predict_batch(corners: NDArray[np.int64] | None) -> list[ImagePredictions]:
            return self._predict_regions(pixels, corners, pixels.shape[:2] if corners is None else grid.tile_size)

        batches = [grid.corners[start:end] for start, end in split_evenly(tile_count, batch_count)]
        with act_as_worker():
            results = get_shared_thread_pool(thread_count).map(predict_batch, [*batches, None])
        return grid.merge_predictions([predictions for batch in results for predictions in batch], self.config)


@step
def map_images(
    frame: DataFrame, fn: Callable[[list[Pixels], SourceTransforms], list[Detections]], column: str, size: int
) -> DataFrame:
    """Like `map_batches`, but for up to `size` images of any sizes, which `fn` receives with their transforms."""
    image = get_image_column(frame.plan, "predict", column)
    if image.source_transform is None:
        raise InputError(f"predict cannot map boxes back from {column!r}, because it mixes several source images")

    def compute(_: object, values: Values, source_transforms: SourceTransforms) -> Values:
        require_rgb(images := as_recipe(values))
        return fn(list(images.to_pixels()), source_transforms)

    hints = SchedulingHints(max_chunk_rows=size, calls_user_code=True, requires_main_process=True)
    node = Node(NodeKind.MAP, "predict", compute, (image.node, image.source_transform), hints=hints)
    return frame.with_plan(frame.plan.with_columns({OUTPUT_COLUMN: Column(node)}))


def _create_batch(source_transforms: SourceTransforms) -> Row:
    batch = Row()
    batch.source_transforms = {_INPUT_COLUMN: source_transforms}
    return batch


def _map_to_source(predictions: Sequence[ImagePredictions], batch: Any, column: str) -> list[ImagePredictions]:
    source_boxes = to_source([prediction.boxes for prediction in predictions], batch, column)
    return [prediction._replace(boxes=boxes) for prediction, boxes in zip(predictions, source_boxes, strict=True)]
