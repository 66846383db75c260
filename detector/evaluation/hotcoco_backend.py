"""Fork-safe wrappers of hotcoco that take plain arrays.

hotcoco receives renumbered arrays instead of a file, because it rejects string ids and misreads very large ones.

Its global thread pool has no threads in a forked child, where a call would block forever. In such a child, this file
runs as a script in a new interpreter, so it must not import Feedframe.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import hotcoco
import numpy as np
from numpy.typing import NDArray

type GroundTruth = dict[str, Any]
"""The keyword arguments of `hotcoco.COCO.from_arrays`. See `_create_shape_evaluation` for the optional "shapes"."""
type DetectionTable = NDArray[np.float64]
"""(n, 7): renumbered image id, x, y, width, height, score and class index. With shapes, then the shape's index."""

_IMPORTING_PID = os.getpid()


def _make_fork_safe[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if os.getpid() == _IMPORTING_PID:
            return function(*args, **kwargs)
        # Use subprocess, because multiprocessing forbids children of daemonic processes such as DataLoader workers.
        process = subprocess.run(
            [sys.executable, "-P", __file__, function.__name__],
            input=pickle.dumps((args, kwargs)),
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            check=True,
        )
        result: Result = pickle.loads(process.stdout)
        return result

    return wrapper


@_make_fork_safe
def compute_curves(
    truth: GroundTruth,
    detections: DetectionTable,
    passes: Sequence[tuple[list[float], NDArray[np.bool_]]],
    limits: list[int],
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Precision (IoU, recall, class, area) at `limits[-1]`, and recall (IoU, class, area, limit).

    Each of `passes` has IoU thresholds and the mask of the `detections` that are scored at them.
    An entry is -1 where the class has no object in the area range.
    """
    precision, recall = [], []
    for iou_thresholds, mask in passes:
        evaluation = _evaluate(truth, detections if mask.all() else detections[mask], iou_thresholds, limits)
        evaluation.accumulate()
        curves = evaluation.eval
        assert curves is not None
        precision.append(curves["precision"][..., -1].copy())
        recall.append(curves["recall"])
    return np.concatenate(precision), np.concatenate(recall)


@_make_fork_safe
def match_detections(truth: GroundTruth, detections: DetectionTable, iou: float, limit: int) -> list[NDArray[np.int64]]:
    """Return the sorted indices of the matched objects, missed objects, true positives and false positives."""
    diagnostics = _evaluate(truth, detections, [iou], [limit]).image_diagnostics(iou, score_thr=np.inf)
    groups = (("gt_status", "matched"), ("gt_status", "fn"), ("dt_status", "tp"), ("dt_status", "fp"))
    ids_by_group = ([id_ for id_, value in diagnostics[key].items() if value == status] for key, status in groups)
    return [np.sort(np.array(ids, np.int64)) - 1 for ids in ids_by_group]


@_make_fork_safe
def classify_detections(
    truth: GroundTruth, detections: DetectionTable, iou_thresholds: list[float], limit: int
) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the (IoU, detection) masks of true positives and of false positives, and the mask of counted objects."""
    is_true, is_false = np.zeros((2, len(iou_thresholds), len(detections)), bool)
    is_counted = np.zeros(len(truth["image_ids"]), bool)
    evaluation = _evaluate(truth, detections, iou_thresholds, [limit], has_area_ranges=False)
    for record in filter(None, evaluation.eval_imgs):
        is_counted[np.array(record["gtIds"], np.int64) - 1] = np.logical_not(record["gtIgnore"])
        if record["dtIds"]:
            indices = np.array(record["dtIds"]) - 1
            is_matched, is_scored = np.array(record["dtMatched"]), np.logical_not(record["dtIgnore"])
            is_true[:, indices], is_false[:, indices] = is_scored & is_matched, is_scored & ~is_matched
    return is_true, is_false, is_counted


@_make_fork_safe
def compute_tide_errors(truth: GroundTruth, detections: DetectionTable, iou: float, limit: int) -> dict[str, Any]:
    return _evaluate(truth, detections, [iou], [limit]).tide_errors(iou)


@_make_fork_safe
def compute_confusion_matrix(
    truth: GroundTruth, detections: DetectionTable, iou: float, limit: int
) -> NDArray[np.int64]:
    return np.asarray(_evaluate(truth, detections, [iou], [limit]).confusion_matrix(iou)["matrix"], np.int64)


def _evaluate(
    truth: GroundTruth,
    detections: DetectionTable,
    iou_thresholds: list[float],
    limits: list[int],
    *,
    has_area_ranges: bool = True,
) -> hotcoco.COCOeval:
    if "shapes" in truth:
        evaluation = _create_shape_evaluation(truth, detections, **truth["shapes"])
    else:
        dataset = hotcoco.COCO.from_arrays(**truth)
        evaluation = hotcoco.COCOeval(dataset, dataset.load_res(detections), "bbox")
    evaluation.params.iou_thrs = iou_thresholds
    evaluation.params.max_dets = limits
    if not has_area_ranges:  # The first range is objects of any area.
        params = evaluation.params
        params.area_rng, params.area_rng_lbl = params.area_rng[:1], params.area_rng_lbl[:1]
    evaluation.evaluate()
    return evaluation


def _create_shape_evaluation(
    truth: GroundTruth,
    detections: DetectionTable,
    iou_type: str,
    sigmas: Sequence[float],
    object_fields: Sequence[dict[str, Any]],
    detection_fields: Sequence[dict[str, Any]],
) -> hotcoco.COCOeval:
    """Evaluate masks or keypoints. The fields complete the COCO record of each object and each detection."""
    keys = ("image_id", "category_id", "bbox", "area", "iscrowd")
    columns = (truth[key].tolist() for key in ("image_ids", "category_ids", "boxes", "area", "iscrowd"))
    rows = zip(*columns, strict=True)
    objects = [dict(zip(keys, row, strict=True)) | fields for row, fields in zip(rows, object_fields, strict=True)]
    results = [
        {"image_id": int(image), "category_id": int(label), "score": score, "bbox": box, "area": box[2] * box[3]}
        | detection_fields[int(index)]
        for image, *box, score, label, index in detections.tolist()
    ]
    for records in (objects, results):
        for id_, record in enumerate(records, 1):
            record["id"] = id_
    header = {key: truth[key] for key in ("images", "categories")}
    datasets = [hotcoco.COCO(header | {"annotations": records}) for records in (objects, results)]
    evaluation = hotcoco.COCOeval(datasets[0], datasets[1], iou_type)
    if sigmas:
        # The default for keypoints omits the small range, which would shift the area axis of the curves.
        params, box_params = evaluation.params, hotcoco.Params("bbox")
        params.area_rng, params.area_rng_lbl = box_params.area_rng, box_params.area_rng_lbl
        params.kpt_oks_sigmas = list(sigmas)
    return evaluation


if __name__ == "__main__":
    args, kwargs = pickle.load(sys.stdin.buffer)
    pickle.dump(globals()[sys.argv[1]](*args, **kwargs), sys.stdout.buffer)
