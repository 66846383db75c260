"""Mask and keypoint metrics, against pycocotools."""

import json
import re

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from feedframe.cli.entry_point import main
from feedframe.dataframe import DataFrame
from feedframe.detector import Evaluator
from feedframe.ops import InputError
from tests.support.shape_datasets import HEIGHT, WIDTH, decode_segmentation, encode_mask, write_shape_dataset

METRICS = {
    "segm": "ap ap50 ap75 ap_small ap_medium ap_large ar1 ar10 ar100 ar_small ar_medium ar_large",
    "keypoints": "ap ap50 ap75 ap_medium ap_large ar100 - - ar_medium ar_large",
}
PUBLIC_FILES = {
    "segm": ("instances_val2014_100.json", "instances_val2014_fakesegm100_results.json"),
    "keypoints": ("keypoints_gt.json", "keypoints_results.json"),
}
COLUMNS = {"segm": "masks", "keypoints": "keypoints"}
SIGMAS = [0.05, 0.1, 0.2]


def assert_equals_pycocotools(metrics, truth_path, results_path, iou_type, sigmas=None):
    truth = COCO(truth_path)
    truth.dataset.setdefault("info", {})
    evaluation = COCOeval(truth, truth.loadRes(str(results_path)), iou_type)
    if sigmas:
        evaluation.params.kpt_oks_sigmas = np.array(sigmas)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert 0.1 < evaluation.stats[0] < 0.95
    for name, expected in zip(METRICS[iou_type].split(), evaluation.stats, strict=True):
        if name != "-":
            assert metrics[name] == (None if expected == -1 else pytest.approx(expected, abs=1e-12)), name


def create_evaluator(root, iou_type, edit=lambda frame: frame):
    frame = DataFrame.from_coco(root / "a.json", masks=True, keypoints=True)
    return Evaluator(edit(frame), iou_type=iou_type, keypoint_sigmas=SIGMAS if iou_type == "keypoints" else None)


def write_results(root, records):
    (root / "results.json").write_text(json.dumps(records))
    return root / "results.json"


@pytest.mark.parametrize("iou_type", METRICS)
def test_eval_command_equals_pycocotools_on_public_results(data, tmp_path, capsys, iou_type):
    truth, results = (data / "cocoeval" / name for name in PUBLIC_FILES[iou_type])
    outputs = ["--save-results", tmp_path / "saved.json", "--report", tmp_path / "report.html"]
    arguments = ["eval", truth, "--images", tmp_path, "--results", results, "--iou-type", iou_type, "--json", *outputs]
    assert not main(list(map(str, arguments)))
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["iou_type"] == iou_type
    for path in (results, tmp_path / "saved.json"):
        assert_equals_pycocotools(metrics, truth, path, iou_type)
    assert f"COCO's {COLUMNS[iou_type][:-1]} metrics" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("iou_type", METRICS)
@pytest.mark.parametrize("has_boxes", [False, True])
def test_update_equals_pycocotools(tmp_path, iou_type, has_boxes):
    rng, dataset = np.random.default_rng(0), write_shape_dataset(tmp_path, 10)
    evaluator, records = create_evaluator(tmp_path, iou_type), []
    for image in dataset["images"]:
        objects = [item for item in dataset["annotations"] if item["image_id"] == image["id"]] * 2
        masks = [np.roll(decode_segmentation(item["segmentation"]), rng.integers(5), 1) for item in objects]
        points = [np.reshape(item["keypoints"], (3, 3)) + rng.normal(0, 2, (3, 3)) for item in objects]
        scores, labels = rng.random(len(objects)), [item["category_id"] - 1 for item in objects]
        boxes = np.tile([0.0, 0, 90, 40], (len(objects), 1))
        values = torch.tensor(np.array(masks)).unsqueeze(1) if iou_type == "segm" else points
        evaluator.update(
            [image["id"]], [boxes] if has_boxes else None, [scores], [labels], **{COLUMNS[iou_type]: [values]}
        )
        for item, mask, keypoints, score in zip(objects, masks, points, scores, strict=True):
            shape = {"segmentation": encode_mask(mask)} if iou_type == "segm" else {"keypoints": list(keypoints.flat)}
            box = {"bbox": [0, 0, 90, 40]} if has_boxes else {}
            records.append({"image_id": image["id"], "category_id": item["category_id"], "score": score} | shape | box)
    report = evaluator.compute()
    assert_equals_pycocotools(report.to_dict(), tmp_path / "a.json", write_results(tmp_path, records), iou_type, SIGMAS)
    report.save_results(tmp_path / "saved.json")
    evaluator.load_results(tmp_path / "saved.json")
    assert evaluator.compute() == report
    assert f"IoU type: {iou_type}" in str(report)


@pytest.mark.parametrize("iou_type", METRICS)
def test_exported_ground_truth_is_a_perfect_result_for_edited_labels(tmp_path, iou_type):
    write_shape_dataset(tmp_path)
    frame = DataFrame.from_coco(tmp_path / "a.json", masks=True, keypoints=True).map(
        lambda labels: 1 - labels, "labels"
    )
    frame.map(np.ones_like, "area", into="scores").to_coco(tmp_path / "results.json")
    evaluator = create_evaluator(tmp_path, iou_type, lambda _: frame)
    evaluator.load_results(tmp_path / "results.json")
    assert evaluator.compute().ap == pytest.approx(1)


def test_declared_keypoint_counts_select_the_ignored_objects(tmp_path):
    dataset = write_shape_dataset(tmp_path)
    objects = dataset["annotations"]
    results = write_results(tmp_path, [item | {"score": item["id"] / 100} for item in objects[::2]])
    objects[0]["num_keypoints"] = objects[1]["num_keypoints"] = objects[3]["num_keypoints"] = 0
    objects[5]["keypoints"] = [0] * 9
    (tmp_path / "a.json").write_text(json.dumps(dataset))
    evaluator = create_evaluator(tmp_path, "keypoints")
    evaluator.load_results(results)
    DataFrame.from_coco(tmp_path / "a.json", keypoints=True).to_coco(tmp_path / "exported.json")
    for name in ("a.json", "exported.json"):
        assert_equals_pycocotools(evaluator.compute().to_dict(), tmp_path / name, results, "keypoints", SIGMAS)


@pytest.mark.parametrize("iou_type", METRICS)
def test_gallery_draws_the_scored_shapes(tmp_path, iou_type):
    objects = write_shape_dataset(tmp_path, 2)["annotations"]
    evaluator = create_evaluator(tmp_path, iou_type)
    # The first record is below the best-F1 threshold, so that the indices of the drawn detections start at 1.
    records = [objects[0] | {"score": 0.1, "category_id": 2}, objects[2] | {"score": 0.9}]
    evaluator.load_results(write_results(tmp_path, records))
    evaluator.compute().save_html(tmp_path / "report.html")
    paths = re.findall(r'<g class="([\w-]+)[^>]*><path d="([^"]+)"', (tmp_path / "report.html").read_text())
    assert [style for style, _ in paths] == ["false-negative", "false-negative", "true-positive"]
    for (_, path), item in zip(paths, objects, strict=True):
        if iou_type == "segm":
            rings = [list(map(float, ring.split())) for ring in re.findall("M([^Z]+)Z", path)]
            actual = np.logical_xor.reduce([decode_segmentation([ring]) for ring in rings])
            assert np.array_equal(actual, decode_segmentation(item["segmentation"]))
        else:
            segments = np.reshape(list(map(float, re.findall(r"[\d.]+", path))), (-1, 2, 2))
            points = np.reshape(item["keypoints"], (3, 3))[:, :2]
            np.testing.assert_allclose(segments, points[[[0, 1], [0, 2], [0, 0], [1, 1], [2, 2]]], atol=0.06)


@pytest.mark.parametrize(
    ("iou_type", "arguments", "message"),
    [
        ("segm", {}, "masks="),
        ("bbox", {"masks": [np.ones((1, HEIGHT, WIDTH))]}, "iou_type"),
        ("segm", {"masks": [np.ones((1, 64, 64))]}, "to_source"),
        ("segm", {"masks": [np.full((1, HEIGHT, WIDTH), 0.7)]}, "threshold"),
        ("segm", {"masks": [np.ones((2, HEIGHT, WIDTH))]}, "2 masks"),
        ("keypoints", {"keypoints": [np.ones((1, 4, 3))]}, r"\(3, 2 or 3\)"),
        ("keypoints", {"keypoints": [np.full((1, 3, 2), np.nan)]}, "finite"),
    ],
)
def test_update_rejects_invalid_shapes(tmp_path, iou_type, arguments, message):
    write_shape_dataset(tmp_path)
    with pytest.raises(InputError, match=message):
        create_evaluator(tmp_path, iou_type).update([1], [[[0, 0, 5, 5]]], [[1]], [[0]], **arguments)


@pytest.mark.parametrize(
    ("iou_type", "fields", "message"),
    [
        ("segm", {"bbox": [0, 0, 5, 5]}, 'record 0: .*"segmentation"'),
        ("segm", {"segmentation": {"size": [100, 50], "counts": [10, 4990]}}, r"size \[100, 50\]"),
        ("segm", {"segmentation": {"size": [50, 100], "counts": "o" * 30}}, "invalid RLE"),
        ("keypoints", {"keypoints": [1, 2, 3]}, "3 keypoint values"),
        ("keypoints", {"keypoints": [1] * 9, "bbox": [1, 2]}, "bbox"),
    ],
)
def test_load_results_rejects_invalid_shapes(tmp_path, iou_type, fields, message):
    write_shape_dataset(tmp_path)
    path = write_results(tmp_path, [{"image_id": 1, "category_id": 1, "score": 1} | fields])
    with pytest.raises(InputError, match=message):
        create_evaluator(tmp_path, iou_type).load_results(path)


def test_evaluator_rejects_missing_or_edited_ground_truth(tmp_path):
    write_shape_dataset(tmp_path)
    with pytest.raises(InputError, match="masks=True"):
        Evaluator(DataFrame.from_coco(tmp_path / "a.json"), iou_type="segm")
    with pytest.raises(InputError, match="keypoint_sigmas"):
        Evaluator(DataFrame.from_coco(tmp_path / "a.json", keypoints=True), iou_type="keypoints")
    for column in ("masks", "boxes"):
        with pytest.raises(InputError, match="from before map"):
            create_evaluator(
                tmp_path, "segm", lambda frame, column=column: frame.map(lambda values: values + 1, column)
            )
