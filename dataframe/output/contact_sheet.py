"""A contact sheet of a frame's rows, with their annotations."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedframe.dataframe.execution.executor import iterate_rows
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.steps.images.annotations.masks import EMPTY_LABEL, get_fill
from feedframe.dataframe.steps.images.read import read_image
from feedframe.dataframe.values.column_values import as_numpy
from feedframe.ops.errors import InputError
from feedframe.ops.image import visualization
from feedframe.ops.io.drawing_files import save_drawing
from feedframe.ops.io.files import StrPath
from feedframe.ops.io.overwrite_protection import reject_input_overwrite
from feedframe.ops.io.urls import redact_url
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.validation import require_integer

_Row = Mapping[str, Any]

_SHEET_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_MAX_SHEET_PIXEL_COUNT = 1 << 27
_MAX_TINTED_LABEL_COUNT = 256
_DEPTH_BAND_COUNT = 12


def show(
    self: FrameBase,
    n: int = 16,
    path: StrPath | None = None,
    *,
    column: str | None = None,
    size: int = 320,
    per_row: int | None = None,
) -> Image.Image:
    """Render the first `n` images of the next epoch as a contact sheet, without advancing the epoch.

    Boxes, class names, keypoints with their skeleton, masks and label maps are drawn. Batches are split into rows,
    each view of `multi_view` is a tile, and normalization is reversed. If the frame has no image column, the images
    are read from `path`.

    Args:
        n: The maximum number of images.
        path: A .png, .jpg, .jpeg or .webp file to which the sheet is saved.
        column: The column of images or image paths. By default it is detected.
        size: The long side of each tile, in pixels.
        per_row: The number of tiles per row of the sheet. By default it depends on the number of images.

    Returns:
        The sheet as a Pillow image, which a notebook displays.

    Raises:
        InputError: If the frame is empty or has no images, the sheet would be too large, or saving it would
            overwrite an input file.

    Example:
        >>> frame.random_flip("image").show(8, "sheet.jpg")
    """
    n, size = require_integer("n", n), require_integer("size", size, minimum=16)
    per_row = None if per_row is None else require_integer("per_row", per_row)
    if path is not None and Path(path).suffix.lower() not in _SHEET_SUFFIXES:
        raise InputError(f"{path}: path must end in {', '.join(_SHEET_SUFFIXES)}")
    if not self.plan.order.length:
        raise InputError("show needs at least one row, but the frame is empty")
    has_one_tile_per_row = not (self.plan.is_batched or _get_view_names(self.plan))
    if (min(n, self.plan.order.length) if has_one_tile_per_row else n) * size**2 > _MAX_SHEET_PIXEL_COUNT:
        raise InputError(f"n={n} and size={size} exceed the limit of {_MAX_SHEET_PIXEL_COUNT:,} pixels per sheet")
    frame, name = _resolve_image_column(self, column)
    plan = frame.plan
    # Resize each row immediately, so that full-size images do not accumulate in memory.
    rows = _iterate_unbatched_rows(frame)
    if plan.columns[name].role == "views":
        rows = ({**row, name: view} for row in rows for view in row[name])
    tiles = [_Tile(plan, row, name, size) for row in islice(rows, n)]
    low, high = _compute_display_range([tile.pixels for tile in tiles], plan.columns[name])
    images = [tile.draw(low, high) for tile in tiles]
    sheet = visualization.build_contact_sheet(images, [tile.caption for tile in tiles], per_row)
    if path is not None:
        image_paths = [tile.path for tile in tiles] if plan.annotations is None else plan.annotations.paths.to_pylist()
        reject_input_overwrite(image_paths, [Path(path)])
        save_drawing(sheet, path, quality=92)
    return sheet


def draw_thumbnail(plan: Plan, row: _Row, name: str, size: int) -> Image.Image | None:
    """Draw the image `name` of an unbatched row with its annotations, or return None if it is not an image."""
    if plan.columns[name].role != "plain" or not _is_image(row[name]):
        return None
    tile = _Tile(plan, row, name, size)
    return tile.draw(*_compute_display_range([tile.pixels], plan.columns[name]), has_captions=False)


def _resolve_image_column[Frame: FrameBase](frame: Frame, column: str | None) -> tuple[Frame, str]:
    """Return a frame that has the images to draw, and the name of their column."""
    plan, first_row = frame.plan, next(_iterate_unbatched_rows(frame))
    candidate_names = [name for name, candidate in plan.columns.items() if candidate.role == "plain"]
    image_names = [name for name in candidate_names if _is_image(first_row[name])]
    if column is None and image_names:
        annotated_names = set(filter(plan.get_annotation_columns, image_names))
        return frame, max(
            image_names, key=lambda name: (name in annotated_names, first_row[name].ndim, name == "image")
        )
    view_names = [name for name in _get_view_names(plan) if all(map(_is_image, first_row[name]))]
    column = view_names[0] if column is None and view_names else column
    if column in image_names + view_names:
        return frame, str(column)
    if column is None and "path" not in plan.columns:
        raise InputError(f"show needs an image column or a 'path', but the frame has {', '.join(plan.columns)}")
    column = column or "path"
    if not isinstance(first_row.get(column), str | bytes | Path):
        plan.get_column(column)  # Raises if the column does not exist.
        raise InputError(f"show needs a column of images or paths, but {column!r} is neither")
    output_name = "image" + "_" * max(map(len, plan.columns))  # Longer than every existing name.
    return read_image(frame, column, output_name), output_name


def _get_view_names(plan: Plan) -> list[str]:
    return [name for name, column in plan.columns.items() if column.role == "views"]


def _is_image(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub" or not value.size:
        return False
    return (value.ndim == 3 and value.shape[2] <= 4) or (value.ndim == 2 and min(value.shape) > 4)


def _iterate_unbatched_rows(frame: FrameBase) -> Iterator[_Row]:
    plan = frame.plan
    for row_index in range(plan.order.length):
        (row,) = iterate_rows(plan, frame.next_epoch, range(row_index, row_index + 1))
        yield from split_into_rows(plan, row)


def split_into_rows(plan: Plan, row: _Row) -> Iterator[_Row]:
    """Yield rows of NumPy values with HWC images, whether `row` is a row or a batch."""
    if not plan.is_batched:
        yield {name: as_numpy(value) for name, value in row.items()}
        return
    is_grouped = all(isinstance(value, tuple) for value in row.values())
    groups = zip(*row.values(), strict=True) if is_grouped else [tuple(row.values())]
    for group in groups:
        batch = dict(zip(row, group, strict=True))
        for name in batch.keys() & _get_view_names(plan):  # List the views by row.
            layout, row_count = plan.columns[name].layout, _count_rows(batch[name][0])
            batch[name] = [[_get_batch_row(view, index, layout) for view in batch[name]] for index in range(row_count)]
        for index in range(max(map(_count_rows, batch.values()))):
            yield {name: _get_batch_row(value, index, plan.columns[name].layout) for name, value in batch.items()}


def _count_rows(value: Any) -> int:
    return len(value) if getattr(value, "ndim", isinstance(value, list)) else 0


def _get_batch_row(batch: Any, index: int, layout: str | None) -> Any:
    if index >= _count_rows(batch):
        return None  # The value is per batch, not per row.
    value = as_numpy(batch[index])
    return value.transpose(1, 2, 0) if layout == "NCHW" and getattr(value, "ndim", 0) == 3 else value


def _compute_display_range(images: Sequence[NDArray[np.float32]], column: Column) -> tuple[Any, Any]:
    """Return the values to display as black and white. For an unknown scale, use each channel's extremes."""
    if column.scaling:
        mean, std = (np.array(values if len(values) >= 3 else values[:1])[:3] for values in column.scaling)
        return -mean / std, (1 - mean) / std
    low = np.min([image.min(axis=(0, 1)) for image in images], axis=0)
    high = np.max([image.max(axis=(0, 1)) for image in images], axis=0)
    is_unit_range = not column.is_normalized and low.min() > -0.25 and high.max() < 1.25
    return (0, 1) if is_unit_range else (low, np.maximum(high, low + 1e-6))


def _resize_masks(
    name: str, column: Column, masks: Any, image_size: tuple[int, int], tile_size: tuple[int, int]
) -> NDArray[Any]:
    """Return object masks, or a map of color indices, resized to `tile_size`, which is (width, height)."""
    masks, is_map = np.asarray(masks), column.role == "label-map"
    mask_size = tuple(ceil_divide(side, column.mask_stride) for side in image_size)
    if (masks.size or is_map) and (masks.shape if is_map else masks.shape[1:]) != mask_size:
        expected_shape = "(H, W)" if is_map else "(objects, H, W)"
        raise InputError(f"{name!r} must be {expected_shape} like its {image_size} image, not {masks.shape}")
    values = visualization.resize_nearest(masks, tile_size).astype(np.float64)
    is_valid = np.isfinite(values) & (values != get_fill(column, masks.dtype))
    if not is_map:
        return np.where(is_valid, values, 0)
    labels = values[is_valid]
    if (labels % 1).any() or len(np.unique(labels)) > _MAX_TINTED_LABEL_COUNT:  # A depth map is drawn as bands.
        labels = np.digitize(labels, np.linspace(labels.min(), labels.max(), _DEPTH_BAND_COUNT, endpoint=False))
    indices = np.full(values.shape, EMPTY_LABEL)
    indices[is_valid] = np.where(labels == EMPTY_LABEL, -1, labels)
    return indices


class _Tile:
    """The image and annotations of one row, resized to fit `size`."""

    def __init__(self, plan: Plan, row: _Row, name: str, size: int) -> None:
        height, width = row[name].shape[:2]
        tile_size = tuple(max(1, round(side * size / max(height, width))) for side in (width, height))
        self._tile_size, self._scale = (tile_size[0], tile_size[1]), np.divide(tile_size, (width, height))
        self.pixels = visualization.resize_to_float_rgb(row[name], self._tile_size)
        self._object_classes = plan.get_classes("labels") or ()
        annotation_columns = plan.get_annotation_columns(name)
        self._annotations = [
            (column, _resize_masks(key, column, row[key], (height, width), self._tile_size))
            if column.role in ("masks", "label-map")
            else (column, row[key])
            for key, column in annotation_columns.items()
        ]
        self._labels = row["labels"] if "labels" in annotation_columns else None
        self._scores = row["scores"] if "scores" in annotation_columns else None
        self.path = row["path"] if isinstance(row.get("path"), str | Path) else None
        self.caption = _format_label(row.get("label"), plan.get_classes("label") or ()) or (
            Path(redact_url(str(self.path))).name if self.path else ""
        )

    def draw(self, low: Any, high: Any, *, has_captions: bool = True) -> Image.Image:
        image = Image.fromarray(np.rint(np.clip((self.pixels - low) / (high - low), 0, 1) * 255).astype(np.uint8))
        for column, value in sorted(self._annotations, key=lambda item: item[0].role in ("boxes", "keypoints")):
            role = column.role
            if role == "label-map":
                visualization.tint_label_map(image, value)
            elif role == "masks":
                color_indices = self._get_color_indices(len(value))
                visualization.tint_masks(image, value, color_indices)
                visualization.draw_mask_outlines(image, value, color_indices)
            elif role == "boxes":
                self._draw_boxes(image, np.reshape(value, (-1, 4)) * np.tile(self._scale, 2), has_captions)
            elif role == "keypoints" and len(value):
                points = np.array(value, np.float64)
                points[..., :2] *= self._scale
                visualization.draw_keypoints(
                    image, points, [pair for pair in column.skeleton if max(pair) < points.shape[1]]
                )
        return image

    def _draw_boxes(self, image: Image.Image, boxes: NDArray[np.float64], has_captions: bool) -> None:
        indices = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1)).tolist()  # Padding has no area.
        color_indices = self._get_color_indices(len(boxes))
        labels, classes = self._labels, self._object_classes
        captions = ["" if labels is None else _format_label(labels[index], classes) for index in indices]
        if self._scores is not None:
            captions = [f"{text} {self._scores[index]:.0%}" for text, index in zip(captions, indices, strict=True)]
        captions = captions if has_captions else [""] * len(indices)
        visualization.draw_boxes(image, boxes[indices].tolist(), [color_indices[index] for index in indices], captions)

    def _get_color_indices(self, object_count: int) -> list[int]:
        labels = np.asarray(self._labels)
        has_class_indices = labels.shape == (object_count,) and labels.dtype.kind in "iu"
        return list(labels.tolist() if has_class_indices else range(object_count))


def _format_label(label: Any, classes: Sequence[str]) -> str:
    """Return the class name. For a one-hot or mixed label, return up to two names with the highest weights."""
    if label is None:
        return ""
    values = np.asarray(label)
    if values.ndim == 1 and values.dtype.kind in "fiub" and values.size:
        top_indices = np.argsort(-values.astype(float))[:2]
        return " + ".join(_format_label(index, classes) for index in top_indices if values[index] > values.min())
    is_index = values.ndim == 0 and values.dtype.kind in "iu" and 0 <= label < len(classes)
    return classes[label] if is_index else str(label)
