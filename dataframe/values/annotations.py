"""The in-memory representation of a detection dataset, for every file format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedframe.dataframe.values.column_values import Ragged, compute_offsets
from feedframe.dataframe.values.image_policy import Exif, ImagePolicy
from feedframe.dataframe.values.keypoints import KeypointSchema
from feedframe.dataframe.values.segmentations import Segmentations
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger

MAX_COORDINATE = 2**31 - 1
"""In pixels. A larger coordinate indicates a corrupt file, and box areas could overflow."""


_PER_OBJECT_FIELDS = ("boxes", "labels", "area", "crowd", "difficult")


class SourceLocations(NamedTuple):
    """The file and line of each record, for diagnostics. Line 0 means unknown."""

    files: Sequence[str]
    """The annotation file of each image."""
    image_lines: Sequence[int]
    object_lines: Sequence[int]


class FormerClass(NamedTuple):
    """A class as it was before `map_classes`."""

    name: str
    category_id: int | str
    new_name: str | None
    """None if the class was dropped."""


@dataclass(frozen=True, eq=False)
class Annotations:
    """Images and their objects as flat arrays, with the values that the annotation files declare.

    The objects of image `i` are rows `offsets[i]:offsets[i + 1]` of the per-object arrays.
    """

    origin: Path
    """The file or directory that was read, for error messages."""
    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    """The id of each class in the annotation file."""

    paths: pa.Array
    """The resolved image paths, as strings."""
    image_ids: NDArray[np.int64] | pa.Array
    """The ids in the annotation file: int64 if all of them fit, or else an Arrow array of uint64 or strings."""
    sizes: NDArray[np.int64]
    """The declared (height, width) of each image, or zeros."""
    offsets: NDArray[np.int64]

    boxes: NDArray[np.float64]
    """xyxy in pixels."""
    labels: NDArray[np.int64]
    """Indices into `classes`."""
    area: NDArray[np.float64]
    crowd: NDArray[np.bool_]
    """True for crowd or difficult objects, which evaluation ignores."""
    difficult: NDArray[np.bool_]
    """The subset of `crowd` that is single objects with VOC's `difficult` flag, not COCO crowd regions."""
    masks: Segmentations | None = None
    keypoints: NDArray[np.float64] | None = None
    """(objects, points, 3): x and y in pixels, and the visibility, which is 0 for an unlabeled point."""
    keypoint_schema: KeypointSchema | None = None
    keypoint_counts: NDArray[np.int64] | None = None
    """COCO's "num_keypoints". Evaluation ignores an object for which it is 0, and CrowdPose omits occluded points."""

    former_classes: tuple[FormerClass, ...] = ()
    """Evaluation maps the detections of these classes like their objects."""
    image_directory: Path | None = None
    """The directory to which the file names in a COCO file are relative."""
    locations: SourceLocations | None = None

    policies: NDArray[np.object_] | None = None
    """Each image's `ImagePolicy`. `attach_image_policy` derives it from the three fields below."""
    declared_exif: Exif | None = None
    """The EXIF convention that the annotation file declares."""
    is_size_measured: NDArray[np.bool_] | None = None
    """True where `sizes` was read from the image with its EXIF orientation applied, because none was declared."""
    is_normalized: bool = False
    """Whether the annotation files give boxes as fractions of `sizes`."""

    def __len__(self) -> int:
        return len(self.paths)

    def get_policies(self) -> NDArray[np.object_]:
        return np.full(len(self), ImagePolicy(), object) if self.policies is None else self.policies

    def list_image_ids(self) -> list[int] | list[str]:
        """Return `image_ids` as Python values."""
        return self.image_ids.tolist()  # type: ignore[no-any-return]

    @property
    def image_indices(self) -> NDArray[np.int64]:
        """The image index of each object."""
        return Ragged(self.labels, self.offsets).row_indices

    def count_keypoints(self) -> NDArray[np.int64]:
        """Return the declared number of keypoints of each object, or else the number of its labeled points."""
        assert self.keypoints is not None
        return (self.keypoints[..., 2] > 0).sum(axis=1) if self.keypoint_counts is None else self.keypoint_counts

    def clip_boxes(self) -> NDArray[np.float64]:
        """Return `boxes` clipped to the image sizes, where those are known."""
        limits = np.where(self.sizes > 0, self.sizes, np.inf)[:, [1, 0, 1, 0]][self.image_indices]
        return np.asarray(np.clip(self.boxes, 0, limits, out=limits))

    def take(self, images: NDArray[np.int64]) -> Self:
        """Return the images at the indices `images`, with their objects."""
        objects = Ragged(np.arange(len(self.labels)), self.offsets).take(images)
        return replace(
            self,
            paths=self.paths.take(images),
            image_ids=self.image_ids.take(images),
            sizes=self.sizes[images],
            offsets=objects.offsets,
            locations=None,
            policies=self.get_policies()[images],
            is_size_measured=None,
            **self.select_objects(objects.items),
        )

    def select_objects(self, objects: NDArray[Any]) -> dict[str, Any]:
        """Return the per-object fields at the indices or boolean mask `objects`, as arguments for `replace`."""
        fields = {name: getattr(self, name) for name in (*_PER_OBJECT_FIELDS, "masks", "keypoints", "keypoint_counts")}
        return {name: values[objects] for name, values in fields.items() if values is not None}

    def scale_objects(self, factors: NDArray[np.float64]) -> Self:
        """Return a copy in which the coordinates of each object are multiplied by its x and y `factors`."""
        keypoints = self.keypoints
        if keypoints is not None:
            keypoints = keypoints * np.column_stack([factors, np.ones(len(factors))])[:, None]
        masks = None if self.masks is None else self.masks.scale(factors)
        boxes, area = self.boxes * np.tile(factors, 2), self.area * factors.prod(axis=1)
        return replace(self, boxes=boxes, area=area, masks=masks, keypoints=keypoints)

    def get_unused_category_id(self) -> int:
        """Return an id that is greater than every integer category id."""
        ids = (*self.category_ids, *(former.category_id for former in self.former_classes))
        return max((int(id_) for id_ in ids if is_integer_id(id_)), default=0) + 1

    def renumber_classes(self, classes: Sequence[str]) -> Self:
        """Return a copy whose labels index `classes`. A class that the file lacks receives a new category id."""
        if tuple(classes) == self.classes:
            return self
        index_by_name = {name: index for index, name in enumerate(classes)}
        if len(index_by_name) < len(classes):
            raise InputError(f"classes must be unique, but is {list(classes)}")
        if unknown_classes := sorted({self.classes[label] for label in np.unique(self.labels)} - set(index_by_name)):
            raise InputError(f"{self.origin}: the classes {unknown_classes} are not among classes={list(classes)}")
        id_by_name = dict(zip(self.classes, self.category_ids, strict=True))
        new_classes = sorted(set(index_by_name) - set(id_by_name))
        id_by_name |= {name: category_id for category_id, name in enumerate(new_classes, self.get_unused_category_id())}
        labels = np.array([index_by_name.get(name, -1) for name in self.classes], np.int64)[self.labels]
        category_ids = tuple(id_by_name[name] for name in classes)
        return replace(self, classes=tuple(classes), category_ids=category_ids, labels=labels)


def validate_shapes(annotations: Annotations) -> None:
    masks, origin = annotations.masks, annotations.origin
    if annotations.keypoint_schema and not annotations.keypoint_schema.names:
        raise InputError(f"keypoints=True, but {origin} has no keypoints; COCO stores them in person_keypoints_*.json")
    if masks is None or not (missing_count := np.count_nonzero(~masks.is_present)):
        return
    if missing_count == len(masks):
        raise InputError(f"masks=True, but {origin} has only boxes, and no polygon or run-length encoding")
    logger.warning("%s: objects without a mask are left out (%d of %d)", origin, missing_count, len(masks))


def is_integer_id(id_: int | str) -> bool:
    """Whether `id_` is a non-negative integer of at most 20 digits, as a number or a string."""
    return str(id_).isdecimal() and len(str(id_)) <= 20


def concatenate_annotations(parts: Sequence[Annotations | None]) -> Annotations | None:
    """Merge `parts` into one dataset. Return None unless their categories are equal and their image ids distinct."""
    unique_parts = [part for part in dict.fromkeys(parts) if part is not None]
    if None in parts or len({(part.classes, part.category_ids) for part in unique_parts}) > 1:
        return None
    if len(unique_parts) == 1:
        return unique_parts[0]
    ids = [pa.array(part.image_ids) for part in unique_parts]
    if len({part_ids.type for part_ids in ids}) > 1 or len(pa.concat_arrays(ids).unique()) < sum(map(len, ids)):
        return None
    names = ("sizes", *_PER_OBJECT_FIELDS)
    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in unique_parts]) for name in names}
    masks = [part.masks for part in unique_parts if part.masks is not None]
    arrays["masks"] = Segmentations.concatenate(masks) if len(masks) == len(unique_parts) else None
    keypoints = [part.keypoints for part in unique_parts if part.keypoints is not None]
    if keypoints and len({part.keypoint_schema for part in unique_parts}) == 1:
        arrays["keypoints"] = np.concatenate(keypoints)
        arrays["keypoint_counts"] = np.concatenate([part.count_keypoints() for part in unique_parts])
    else:
        arrays |= {"keypoints": None, "keypoint_counts": None, "keypoint_schema": None}
    return replace(
        unique_parts[0],
        paths=pa.concat_arrays([part.paths.cast(pa.large_string()) for part in unique_parts]),
        image_ids=np.concatenate(ids) if ids[0].type == pa.int64() else pa.concat_arrays(ids),
        offsets=compute_offsets(np.concatenate([np.diff(part.offsets) for part in unique_parts])),
        image_directory=None,
        locations=None,
        policies=np.concatenate([part.get_policies() for part in unique_parts]),
        is_size_measured=None,
        **arrays,
    )


def compute_box_areas(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the areas of xyxy `boxes`. An inverted box has area 0."""
    return np.maximum(boxes[:, 2] - boxes[:, 0], 0) * np.maximum(boxes[:, 3] - boxes[:, 1], 0)
