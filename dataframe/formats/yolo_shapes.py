"""Converts between `Annotations` and the polygons and keypoints of YOLO's segment and pose rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from feedframe.dataframe.formats.annotation_builder import LabeledImage, build_annotations, remove_duplicates
from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.options import DatasetOptions
from feedframe.dataframe.formats.outlines import create_outline
from feedframe.dataframe.values.annotations import Annotations
from feedframe.dataframe.values.keypoints import (
    MAX_KEYPOINT_COUNT,
    VISIBLE,
    KeypointSchema,
    find_flip_pairs,
    get_standard_skeleton,
)
from feedframe.dataframe.values.segmentations import NO_RLE, Segmentations
from feedframe.ops.errors import InputError

_MAX_NORMALIZED_KEYPOINT = 2
"""A labeled point may be outside the image. Larger values are assumed to be pixels."""


class _PoseConfig(msgspec.Struct):
    kpt_shape: tuple[
        Annotated[int, msgspec.Meta(ge=1, le=MAX_KEYPOINT_COUNT)], Annotated[int, msgspec.Meta(ge=2, le=3)]
    ]
    flip_idx: list[int] = []
    kpt_names: dict[str, list[str]] | list[str] = []
    """Ultralytics maps each class index to its names."""
    skeleton: list[tuple[int, int]] = []
    """Feedframe writes this key, with indices from 0."""


class KeypointLayout(NamedTuple):
    schema: KeypointSchema
    dimension_count: int


def parse_keypoint_layout(file: Path, config: Mapping[str, Any], options: DatasetOptions) -> KeypointLayout | None:
    """Return the layout that the data.yaml `config` declares, or None if `options` request no keypoints."""
    if not options.get("keypoints"):
        return None
    if options.get("masks"):
        raise InputError(f"{file}: a YOLO row has either a polygon or keypoints; pass masks=True or keypoints=True")
    try:
        pose = msgspec.convert(config, _PoseConfig, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{file}: keypoints=True needs a data.yaml with a kpt_shape such as [17, 3]: {error}"
        ) from None
    point_count, dimension_count = pose.kpt_shape
    indices = list(range(point_count))
    name_lists = set(map(tuple, pose.kpt_names.values() if isinstance(pose.kpt_names, dict) else [pose.kpt_names]))
    names = name_lists.pop() if len(name_lists) == 1 else ()
    names = names if len(names) == point_count else tuple(map(str, indices))
    opposites = pose.flip_idx
    if opposites and (sorted(opposites) != indices or [opposites[index] for index in opposites] != indices):
        raise InputError(f"{file}: flip_idx must swap pairs of the indices 0 to {point_count - 1}, but is {opposites}")
    if not all(0 <= index < point_count for pair in pose.skeleton for index in pair):
        raise InputError(f"{file}: skeleton must contain pairs of the indices 0 to {point_count - 1}")
    pairs = tuple((index, opposite) for index, opposite in enumerate(opposites) if index < opposite)
    schema = KeypointSchema(
        names, tuple(pose.skeleton) or get_standard_skeleton(names), pairs if opposites else find_flip_pairs(names)
    )
    return KeypointLayout(schema, dimension_count)


def build_yolo_annotations(
    origin: Path,
    images: Sequence[LabeledImage],
    classes: Mapping[int, str],
    collector: DiagnosticCollector,
    options: DatasetOptions,
    layout: KeypointLayout | None,
) -> Annotations:
    """Like `build_annotations`, with the shapes that `options` request."""
    images = remove_duplicates(images, collector)
    annotations = build_annotations(origin, images, classes, collector, is_normalized=True)
    if not (layout or options.get("masks")):
        return annotations
    shapes = [item.shape for image in images for item in image.objects]
    sides = annotations.sizes[annotations.image_indices, ::-1].astype(np.float64)
    if layout is None:
        masks = Segmentations.from_objects(([shape] if shape else [], NO_RLE) for shape in shapes).scale(sides)
        return replace(
            annotations, masks=masks, area=np.where(masks.is_present, masks.compute_areas(), annotations.area)
        )
    keypoints = np.full((len(shapes), len(layout.schema.names), 3), float(VISIBLE))
    keypoints[..., : layout.dimension_count] = np.reshape(shapes, (*keypoints.shape[:2], layout.dimension_count))
    if layout.dimension_count == 2:  # Ultralytics marks an unlabeled point with a negative coordinate.
        keypoints[(keypoints < 0).any(axis=2)] = 0
    is_invalid = (np.abs(keypoints[..., :2]).max(axis=2) > _MAX_NORMALIZED_KEYPOINT) & (keypoints[..., 2] > 0)
    for index in np.flatnonzero(is_invalid.any(axis=1)).tolist():
        image_index = annotations.offsets.searchsorted(index, side="right") - 1
        image, message = images[image_index], "the keypoints look like pixels, not fractions of the image's size"
        collector.report_error(
            "bad-row", image.file, message, image.objects[index - annotations.offsets[image_index]].line
        )
    keypoints[..., :2] *= sides[:, None]
    return replace(annotations, keypoints=keypoints, keypoint_schema=layout.schema)


def format_shapes(annotations: Annotations, box_texts: list[str]) -> list[str]:
    """Return the text after the class index in each object's row. An empty text omits the object."""
    if annotations.masks is None and annotations.keypoints is None:
        return box_texts
    sizes = annotations.sizes[annotations.image_indices]

    def format_object(index: int) -> str:
        if annotations.masks is not None:
            outline = create_outline(annotations.masks, index, sizes[index].tolist()) / sizes[index, ::-1]
            return " ".join(map("{:.7f}".format, outline.clip(0, 1).ravel().tolist()))
        assert annotations.keypoints is not None
        points = annotations.keypoints[index] / (*sizes[index, ::-1], 1)
        # YOLO trainers reject coordinates outside the image.
        points[(points[:, 2] <= 0) | (np.abs(points[:, :2] - 0.5) > 0.5).any(axis=1)] = 0
        return " ".join([box_texts[index], *("{:.7f} {:.7f} {:g}".format(*point) for point in points.tolist())])

    return [text and format_object(index) for index, text in enumerate(box_texts)]


def format_keypoint_config(annotations: Annotations) -> dict[str, Any]:
    """Return the keys of data.yaml that describe the keypoints, if there are any."""
    if not (schema := annotations.keypoint_schema):
        return {}
    opposites = {first: second for pair in schema.flip_pairs for first, second in (pair, pair[::-1])}
    config = {
        "kpt_shape": [len(schema.names), 3],
        # Without flip_idx, Ultralytics disables flips, which is correct if the pairs are unknown.
        "flip_idx": [opposites.get(index, index) for index in range(len(schema.names))] if opposites else None,
        "kpt_names": {label: list(schema.names) for label in range(len(annotations.classes))},
        "skeleton": list(map(list, schema.skeleton)),
    }
    return {key: value for key, value in config.items() if value}
