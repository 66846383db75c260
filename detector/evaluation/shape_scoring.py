"""Converts masks and keypoints, of objects and of detections, to the COCO fields by which they are scored.

As in pycocotools, a detection's area is that of its box if it has one, and otherwise that of its mask or keypoints.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import msgspec
import numpy as np
from hotcoco import mask as coco_mask
from numpy.typing import NDArray

from feedframe.dataframe.formats.coco_shapes import CocoSegmentation, Rle, format_segmentation, parse_segmentation
from feedframe.dataframe.values.annotations import MAX_COORDINATE, Annotations
from feedframe.dataframe.values.column_values import as_numpy
from feedframe.ops.errors import InputError
from feedframe.ops.validation import require_choice

IouType = Literal["bbox", "segm", "keypoints"]

type ShapeFields = dict[str, Any]
"""The "segmentation" or "keypoints" of a detection, with the "area" and xywh "bbox" of that shape."""
type DetectionShapes = NDArray[np.object_]
"""One `ShapeFields` per detection. It has no "area" and "bbox" if the detection has its own box."""

KEYPOINT_DETECTIONS = 20
_COCO_SIGMAS = (0.026, *np.repeat([0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089], 2).tolist())


class ShapeRecord(msgspec.Struct, gc=False):
    """A record of a results file, in which the box is optional."""

    image_id: int | str
    category_id: int | str
    score: float
    bbox: tuple[float, ...] = ()
    file_name: str | None = None
    segmentation: CocoSegmentation = None
    keypoints: list[float] | None = None


@dataclass(frozen=True)
class ShapeMetric:
    """Scores by mask IoU, or by object keypoint similarity (OKS)."""

    iou_type: IouType
    sigmas: tuple[float, ...] = ()

    @classmethod
    def create(cls, iou_type: IouType, annotations: Annotations, sigmas: Sequence[float] | None) -> Self | None:
        """Return None for boxes."""
        require_choice("iou_type", iou_type, get_args(IouType))
        if sigmas is not None and iou_type != "keypoints":
            raise InputError('keypoint_sigmas (--keypoint-sigmas) requires iou_type="keypoints" (--iou-type)')
        if iou_type == "bbox":
            return None
        metric = cls(iou_type)
        if getattr(annotations, metric.column) is None:
            raise InputError(f"iou_type={iou_type!r} needs a frame that was opened with {metric.column}=True")
        if annotations.keypoints is None or iou_type == "segm":
            return metric
        point_count = annotations.keypoints.shape[1]
        values = np.asarray(_COCO_SIGMAS if sigmas is None else sigmas)
        if values.shape != (point_count,) or values.dtype.kind not in "iuf" or not (values > 0).all():
            raise InputError(
                f"keypoint_sigmas (--keypoint-sigmas) must have a positive number for each of the {point_count} "
                "keypoints. The default is for COCO's 17, whose values range from 0.025 to 0.107"
            )
        return cls(iou_type, tuple(values.tolist()))

    @property
    def column(self) -> str:
        return "masks" if self.iou_type == "segm" else "keypoints"

    def format_objects(self, annotations: Annotations, objects: NDArray[np.int64]) -> list[dict[str, Any]]:
        """Return the fields of the ground-truth `objects`."""
        if self.iou_type == "keypoints":
            assert annotations.keypoints is not None
            counts = annotations.count_keypoints()[objects]
            return [
                {"keypoints": points.ravel().tolist(), "num_keypoints": int(count)}
                for points, count in zip(annotations.keypoints[objects], counts, strict=True)
            ]
        assert annotations.masks is not None
        sizes = annotations.sizes[annotations.image_indices[objects]].tolist()
        segmentations = (format_segmentation(annotations.masks, *item) for item in zip(objects, sizes, strict=True))
        return [
            {"segmentation": segmentation or {"size": size, "counts": [size[0] * size[1]]}}
            for segmentation, size in zip(segmentations, sizes, strict=True)
        ]

    def convert_arrays(self, values: Any, image_size: list[int]) -> list[ShapeFields]:
        """Convert the predicted masks or keypoints of one image, or raise `ValueError`."""
        array = np.asarray(as_numpy(values))
        if not array.size:
            return []
        if self.iou_type == "keypoints":
            return list(map(self._convert_keypoints, array))
        masks = array[:, 0] if array.ndim == 4 and array.shape[1] == 1 else array  # torchvision adds an axis.
        if list(masks.shape[1:]) != image_size:
            raise ValueError(
                f"masks must have the shape (n, {image_size[0]}, {image_size[1]}) of the image file, "
                f"not {array.shape}; to_source maps them back"
            )
        if masks.dtype.kind == "f" and ((masks != 0) & (masks != 1)).any():
            raise ValueError("masks must be binary; apply a threshold, as in masks > 0.5")
        return [_describe_rle(coco_mask.encode(mask)) for mask in masks.astype(bool, copy=False)]

    def convert_record(self, record: ShapeRecord) -> ShapeFields:
        """Convert the shape of one record, or raise `ValueError`. `resolve_mask` completes a mask."""
        key = "segmentation" if self.iou_type == "segm" else "keypoints"
        if not (value := getattr(record, key)):
            raise ValueError(f'iou_type={self.iou_type!r} needs its "{key}"')
        if self.iou_type == "keypoints":
            if len(value) != 3 * len(self.sigmas):
                raise ValueError(f"it has {len(value)} keypoint values instead of 3 x {len(self.sigmas)}")
            return self._convert_keypoints(np.reshape(value, (-1, 3)))
        if isinstance(value, Rle):
            return _describe_rle({"size": list(value.size), "counts": value.counts})
        polygons = parse_segmentation(value)[0]
        points = np.concatenate(polygons or [[0, 0]]).reshape(-1, 2)
        return {"segmentation": polygons, "bbox": _compute_xywh(points), "area": None}

    def resolve_mask(self, fields: ShapeFields, image_size: list[int]) -> None:
        """Rasterize the polygons of `fields`, or raise `ValueError` unless its RLE has `image_size`."""
        segmentation = fields.get("segmentation")
        if isinstance(segmentation, list):
            rles = [coco_mask.fr_poly(polygon, *image_size) for polygon in segmentation or [[0] * 6]]
            rle_fields = _describe_rle(coco_mask.merge(rles))
            fields.update({key: value for key, value in rle_fields.items() if key in fields})
        elif segmentation and segmentation["size"] != image_size:
            raise ValueError(f"its mask has the size {segmentation['size']}, but its image has {image_size}")

    def _convert_keypoints(self, points: NDArray[Any]) -> ShapeFields:
        if points.shape not in [(len(self.sigmas), 2), (len(self.sigmas), 3)]:
            raise ValueError(
                f"each detection needs keypoints of shape ({len(self.sigmas)}, 2 or 3), not {points.shape}"
            )
        if not (np.abs(points) <= MAX_COORDINATE).all():
            raise ValueError("keypoints must be finite")
        values = np.ones((len(points), 3))
        values[:, : points.shape[1]] = points
        box = _compute_xywh(values[:, :2])
        return {"keypoints": values.ravel().tolist(), "bbox": box, "area": box[2] * box[3]}


def _describe_rle(rle: dict[str, Any]) -> ShapeFields:
    counts = rle["counts"]
    segmentation = {"size": list(rle["size"]), "counts": counts.decode() if isinstance(counts, bytes) else counts}
    return {"segmentation": segmentation, "bbox": coco_mask.to_bbox(rle).tolist(), "area": float(coco_mask.area(rle))}


def _compute_xywh(points: NDArray[Any]) -> list[float]:
    return [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]


def remove_derived_box(fields: ShapeFields) -> None:
    """Leave only the shape in `fields`, for a detection that has its own box."""
    del fields["bbox"], fields["area"]


def pack_shapes(shapes: Sequence[ShapeFields]) -> DetectionShapes:
    return np.fromiter(shapes, object, len(shapes))
