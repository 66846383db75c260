"""Reads and formats the "segmentation" and "keypoints" of COCO files.

They are decoded in a separate pass, one object at a time, so that reading only boxes allocates nothing for them.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.formats.files import decode_json
from feedframe.dataframe.values.annotations import MAX_COORDINATE
from feedframe.dataframe.values.keypoints import MAX_KEYPOINT_COUNT, KeypointSchema, find_flip_pairs
from feedframe.dataframe.values.segmentations import MAX_MASK_PIXELS, NO_RLE, Segmentation, Segmentations, encode_runs
from feedframe.ops.errors import InputError

_Coordinate = Annotated[float, msgspec.Meta(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_MASK_PIXELS)]
_NULL = msgspec.Raw(b"null")
_MIN_POLYGON_VALUES = 6
_MAX_CHARACTERS_PER_RUN = 7


class Rle(msgspec.Struct, gc=False):
    size: tuple[_Count, _Count]
    counts: str | list[_Count]


class _Object(msgspec.Struct, gc=False):
    segmentation: msgspec.Raw = _NULL
    keypoints: msgspec.Raw = _NULL
    num_keypoints: msgspec.Raw = _NULL


class _Objects(msgspec.Struct, gc=False):
    annotations: list[_Object] = []


class _Category(msgspec.Struct, gc=False):
    keypoints: list[str | int] | None = None
    skeleton: list[tuple[int, int]] | None = None
    flip_pairs: list[tuple[int, int]] | None = None
    """Feedframe writes this key, with indices from 0, if the names do not imply the pairs."""


class _Categories(msgspec.Struct, gc=False):
    categories: list[_Category] = []


CocoSegmentation = list[list[_Coordinate] | _Coordinate] | Rle | None
_SEGMENTATION_DECODER = msgspec.json.Decoder(CocoSegmentation, strict=False)
_KEYPOINTS_DECODER = msgspec.json.Decoder(list[_Coordinate] | None, strict=False)
_COUNT_DECODER = msgspec.json.Decoder(_Count | None, strict=False)


def read_segmentations(path: Path, content: bytes, image_sizes: NDArray[np.int64]) -> Segmentations:
    """Return the masks in file order. `image_sizes` has the declared size of each object's image, or zeros."""
    objects = _parse_objects(
        path, content, "segmentation", lambda text: parse_segmentation(_SEGMENTATION_DECODER.decode(text))
    )
    masks = Segmentations.from_objects(objects)
    has_sizes = masks.rle_sizes.all(axis=1) & image_sizes.all(axis=1)
    for index in np.flatnonzero(has_sizes & (masks.rle_sizes != image_sizes).any(axis=1))[:1]:
        raise InputError(
            f"{path}: the segmentation of annotations[{index}] has the size {masks.rle_sizes[index].tolist()}, "
            f"but its image has the [height, width] {image_sizes[index].tolist()}"
        )
    return masks


def parse_segmentation(segmentation: Any) -> Segmentation:
    """Validate a decoded `CocoSegmentation`, or raise `ValueError`. Points and lines are omitted."""
    if isinstance(segmentation, Rle):
        (height, width), counts = segmentation.size, segmentation.counts
        runs = _decompress_runs(counts) if isinstance(counts, str) else counts
        if not 0 < height * width <= MAX_MASK_PIXELS:
            raise ValueError(f"an RLE must have 1 to {MAX_MASK_PIXELS:,} pixels, but its size is {[height, width]}")
        if sum(runs) != height * width or min(runs) < 0:
            raise ValueError(f"the counts are not an RLE of size {[height, width]}: they total {sum(runs):,} pixels")
        return [runs], (height, width)
    polygons = segmentation or []
    if polygons and all(isinstance(value, float) for value in polygons):  # Some tools omit the outer list.
        polygons = [polygons]
    if any(isinstance(polygon, float) or len(polygon) % 2 for polygon in polygons):
        raise ValueError("each polygon must be a list of x, y pairs")
    if len(polygons) > 2 and all(len(polygon) == 2 for polygon in polygons):
        raise ValueError("each polygon must be a flat list [x1, y1, x2, y2, ...], but this is a list of points")
    return [polygon for polygon in polygons if len(polygon) >= _MIN_POLYGON_VALUES], NO_RLE


def _decompress_runs(text: str) -> list[int]:
    """Each run is a signed integer in 5-bit groups, lowest first. From index 3, it is relative to run i - 2."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    is_last = codes < 32
    ends = np.flatnonzero(is_last) + 1
    lengths = np.diff(ends, prepend=0)
    if not is_last[-1:].any() or codes.min() < 0 or codes.max() > 63 or lengths.max() > _MAX_CHARACTERS_PER_RUN:
        raise ValueError(f"the counts {text[:20]!r} are not a compressed RLE")
    groups = (codes & 31) - (is_last & (codes >= 16)) * 32
    runs = np.add.reduceat(groups << 5 * (np.arange(len(codes)) - np.repeat(ends - lengths, lengths)), ends - lengths)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs.tolist()  # type: ignore[no-any-return]


def read_keypoints(path: Path, content: bytes) -> tuple[NDArray[np.float64], NDArray[np.int64], KeypointSchema]:
    """Return the (objects, points, 3) keypoints in file order, and their counts. An object without them has zeros."""
    rows = list(
        _parse_objects(path, content, "keypoints", lambda text: np.array(_KEYPOINTS_DECODER.decode(text) or ()))
    )
    schema = _read_schema(path, content, next(filter(None, map(len, rows)), 0) // 3)
    point_count = len(schema.names)
    keypoints = np.zeros((len(rows), point_count, 3))
    for index, row in enumerate(rows):
        if len(row) not in (0, 3 * point_count):
            raise InputError(
                f"{path}: annotations[{index}] has {len(row)} keypoint values, "
                f"but needs x, y and visibility for each of {point_count} keypoints"
            )
        keypoints[index, : len(row)] = row.reshape(-1, 3)
    counts = (keypoints[..., 2] > 0).sum(axis=1)
    for index, count in enumerate(_parse_objects(path, content, "num_keypoints", _COUNT_DECODER.decode)):
        if count is not None and len(rows[index]):
            counts[index] = count
    return keypoints, counts, schema


def _read_schema(path: Path, content: bytes, default_point_count: int) -> KeypointSchema:
    try:
        categories = decode_json(path, content, _Categories).categories
    except msgspec.ValidationError as error:
        raise InputError(f"{path} has invalid keypoint categories: {error}") from None
    first, *remaining = [category for category in categories if category.keypoints] or [_Category()]
    if any(category.keypoints != first.keypoints for category in remaining):
        raise InputError(f"{path}: keypoints=True needs the same keypoint names in every category that has them")
    names = tuple(map(str, first.keypoints or range(default_point_count)))
    if len(names) > MAX_KEYPOINT_COUNT:
        raise InputError(f"{path} has {len(names):,} keypoints per object, but the limit is {MAX_KEYPOINT_COUNT:,}")
    first_index = 0 if any(0 in pair for pair in first.skeleton or ()) else 1  # COCO counts from 1, some tools from 0.
    skeleton = tuple((start - first_index, end - first_index) for start, end in first.skeleton or ())
    flip_pairs = find_flip_pairs(names) if first.flip_pairs is None else tuple(first.flip_pairs)
    if not all(0 <= index < len(names) for pair in skeleton + flip_pairs for index in pair):
        raise InputError(f"{path}: the skeleton or flip_pairs refer to a keypoint beyond the {len(names)} names")
    return KeypointSchema(names, skeleton, flip_pairs)


def _parse_objects[Value](
    path: Path, content: bytes, key: str, parse: Callable[[msgspec.Raw], Value]
) -> Iterator[Value]:
    for index, item in enumerate(decode_json(path, content, _Objects).annotations):
        try:
            yield parse(getattr(item, key))
        except ValueError as error:
            raise InputError(f'{path}: annotations[{index}] has an invalid "{key}": {error}') from None


def format_segmentation(masks: Segmentations, index: int, image_size: Sequence[int]) -> Any:
    """Return the "segmentation" of one object: a list of polygons, or an uncompressed RLE."""
    if not masks.rle_sizes[index, 0]:
        return [polygon.ravel().tolist() for polygon in masks.get_polygons(index)]
    is_unscaled = masks.rle_sizes[index].tolist() == list(image_size) and (masks.scales[index] == 1).all()
    runs = masks.get_parts(index)[0].astype(int).tolist() if is_unscaled else None
    return {"size": list(image_size), "counts": runs or encode_runs(masks.rasterize(index, image_size))}


def format_schema(schema: KeypointSchema) -> dict[str, Any]:
    """Return the keypoint fields of a category."""
    fields = {"keypoints": schema.names, "skeleton": [(start + 1, end + 1) for start, end in schema.skeleton]}
    return fields if schema.flip_pairs == find_flip_pairs(schema.names) else fields | {"flip_pairs": schema.flip_pairs}
