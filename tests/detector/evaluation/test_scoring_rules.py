"""The detection limit, VOC's difficult objects, similar class names, edited ground truth, and forks."""

import json
import multiprocessing

import numpy as np
import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector, Evaluator
from feedframe.detector.evaluation import evaluator as evaluator_module
from feedframe.ops.errors import InputError
from tests.detector.evaluation.test_evaluator import (
    BOX,
    COCO_PAIR,
    DISJOINT_BOX,
    evaluate_with_pycocotools,
    get_coco_metrics,
)
from tests.support.darknet_files import write_small_model

OBJECT_COLUMNS = ("boxes", "labels", "area")


def write_coco(directory, objects, classes=("cat", "dog"), image_count=1):
    """`objects` are (image id, class index, xywh box, *iscrowd). Category ids are class indices plus 1."""
    content = {
        "images": [{"id": id_, "file_name": f"{id_}.jpg"} for id_ in range(1, image_count + 1)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes, 1)],
        "annotations": [
            {"id": index, "image_id": image_id, "category_id": label + 1, "bbox": box}
            | {"area": box[2] * box[3], "iscrowd": sum(crowd)}
            for index, (image_id, label, box, *crowd) in enumerate(objects, 1)
        ],
    }
    (directory / "truth.json").write_text(json.dumps(content))
    return DataFrame.from_coco(directory / "truth.json", images=directory)


def make_grid(object_count):
    return [(1, 0, [20 * (index % 20), 20 * (index // 20), 15, 15]) for index in range(object_count)]


def score_rows(evaluator, frame):
    """Score the boxes and labels of `frame` as detections."""
    for row in frame:
        evaluator.update([row["image_id"]], [row["boxes"]], [np.ones(len(row["boxes"]))], [row["labels"]])
    return evaluator.compute()


def score_file(frame, path):
    evaluator = Evaluator(frame)
    evaluator.load_results(path, id_scheme="dataset")
    return evaluator.compute()


@pytest.mark.parametrize(("object_count", "expected_limit"), [(3, 100), (300, 300)])
def test_exact_detections_score_1_at_any_density(tmp_path, object_count, expected_limit):
    frame = write_coco(tmp_path, make_grid(object_count))
    report = score_rows(Evaluator(frame), frame)
    assert (report.ap, report.ar_small, report.best_f1.f1) == pytest.approx((1, 1, 1))
    assert report.ar100 == pytest.approx(min(1, 100 / object_count))
    assert report.to_dict()["max_detections"] == expected_limit
    assert f"Max detections: {expected_limit}" in str(report)


@pytest.mark.parametrize(("max_detections", "limit"), [(None, 150), (5, 5), (100, 100), (1000, 1000)])
def test_detection_limit_agrees_with_pycocotools(tmp_path, max_detections, limit):
    rng = np.random.default_rng(0)
    frame = write_coco(tmp_path, make_grid(150))
    boxes = np.tile(frame[0]["boxes"], (2, 1)) + rng.uniform(-2, 2, (300, 4))
    evaluator = Evaluator(frame, max_detections=max_detections)
    evaluator.update([1], [boxes], [rng.random(300)], [np.zeros(300)])
    report = evaluator.compute()
    report.save_results(tmp_path / "results.json")
    oracle = evaluate_with_pycocotools(tmp_path / "truth.json", tmp_path / "results.json")
    oracle.params.maxDets = [min(limit, 100), limit]
    oracle.evaluate()
    oracle.accumulate()
    assert report.ap == pytest.approx(oracle.eval["precision"][:, :, 0, 0, 1].mean(), abs=1e-12)
    assert [report.ar100, report.ar_small] == pytest.approx(oracle.eval["recall"][:, 0, 0].mean(axis=0))


@pytest.mark.parametrize("max_detections", [0, 2.5, "all"])
def test_invalid_detection_limit_is_rejected(tmp_path, max_detections):
    with pytest.raises(InputError, match="max_detections"):
        Evaluator(write_coco(tmp_path, make_grid(1)), max_detections=max_detections)


def compute_iou(first, second):
    width, height = (max(0, min(first[axis + 2], second[axis + 2]) - max(first[axis], second[axis])) for axis in (0, 1))
    total_area = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return width * height / (total_area - width * height)


def compute_voc_ap(objects, detections, threshold):
    """The VOC devkit's matching for one class, with precision sampled at COCO's 101 recalls."""
    matched_indices, is_true_positive = set(), []
    for image_id, box, _ in sorted(detections, key=lambda detection: -detection[2]):
        ious = [compute_iou(box, item[1]) if item[0] == image_id else 0 for item in objects]
        best = int(np.argmax(ious))
        if ious[best] < threshold:
            is_true_positive.append(False)
        elif not objects[best][2]:
            is_true_positive.append(best not in matched_indices)
            matched_indices.add(best)
    true_positives = np.cumsum(is_true_positive)
    precision = true_positives / np.arange(1, len(is_true_positive) + 1)
    recall = true_positives / sum(not difficult for *_, difficult in objects)
    return np.mean([precision[recall >= level].max(initial=0) for level in np.linspace(0, 1, 101)])


def write_voc(directory, objects_by_class):
    """Each class has a list of (image id, xyxy box, difficult)."""
    elements = {}
    for name, objects in objects_by_class.items():
        for image_id, box, difficult in objects:
            corners = "".join(
                f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
            )
            elements.setdefault(image_id, []).append(
                f"<object><name>{name}</name><difficult>{difficult:d}</difficult><bndbox>{corners}</bndbox></object>"
            )
    for image_id, texts in elements.items():
        Image.new("RGB", (600, 300)).save(directory / f"{image_id}.jpg")
        (directory / f"{image_id}.xml").write_text(
            f"<annotation><filename>{image_id}.jpg</filename>{''.join(texts)}</annotation>"
        )
    return DataFrame.from_annotations(directory)


@pytest.mark.parametrize("variant", ["as read", "mapped", "mapped with crowd column"])
def test_difficult_objects_agree_with_the_voc_devkit(tmp_path, variant):
    rng, image_ids = np.random.default_rng(0), list("abcdef")
    objects, detections = {"cat": [], "dog": []}, {"cat": [], "dog": []}
    for name in objects:
        for image_id in image_ids:
            # Regular objects do not overlap each other, so that COCO's and VOC's assignments agree on them.
            for left in range(50, 500, 120):
                regular = np.array([left, 50, left + 80, 150])
                for box, difficult in ((regular, False), (regular + rng.integers(-25, 25, 4), True)):
                    objects[name].append((image_id, box.tolist(), difficult))
                    inner_box = np.tile(box[:2], 2) + np.array([2, 2, 12, 12])
                    for detected in (*(box + rng.uniform(-9, 9, (2, 4))), inner_box):
                        detections[name].append((image_id, detected.tolist(), rng.random()))
    frame = write_voc(tmp_path, objects)
    if variant != "as read":
        frame = DataFrame.from_annotations(tmp_path, crowd="crowd" in variant).map(np.copy, "labels")
    evaluator = Evaluator(frame)
    for image_id in image_ids:
        rows = [
            (box, score, label)
            for label, name in enumerate(objects)
            for id_, box, score in detections[name]
            if id_ == image_id
        ]
        evaluator.update([image_id], *([column] for column in zip(*rows, strict=True)))
    report = evaluator.compute()
    expected = np.array(
        [
            [compute_voc_ap(objects[name], detections[name], iou) for iou in np.linspace(0.5, 0.95, 10)]
            for name in objects
        ]
    )
    assert [report.ap50, report.ap75] == pytest.approx(expected.mean(axis=0)[[0, 5]])
    assert list(report.ap_by_class.values()) == pytest.approx(expected.mean(axis=1))


def test_best_f1_counts_box_inside_difficult_object_as_false_positive(tmp_path):
    evaluator = Evaluator(write_voc(tmp_path, {"cat": [("a", BOX, False), ("a", DISJOINT_BOX, True)]}))
    evaluator.update(["a"], [[DISJOINT_BOX, DISJOINT_BOX, [210, 210, 220, 220], BOX]], [[4, 3, 2, 1]], [[0] * 4])
    assert evaluator.compute().best_f1[1:] == pytest.approx((2 / 3, 1 / 2, 1))


@pytest.mark.parametrize("names", [("a", "A"), ("B", "B-"), ("12", "1/2"), ("-", "/"), ("couch", "sofa")])
def test_similar_detector_names_are_not_merged(tmp_path, names):
    frame = write_coco(tmp_path, [(1, 0, BOX)], names[:1])
    assert Evaluator(frame, names).scored_labels.tolist() == [0]
    assert Evaluator(frame, names[::-1]).scored_labels.tolist() == [1]


@pytest.mark.parametrize(
    ("dataset_names", "detector_names"), [(["cat", "Cat"], ["CAT"]), (["cat"], ["Cat", "CAT"]), (["-"], ["/"])]
)
def test_ambiguous_names_need_a_class_map(tmp_path, dataset_names, detector_names):
    frame = write_coco(tmp_path, [(1, len(dataset_names) - 1, BOX)], dataset_names)
    with pytest.raises(InputError, match="class_map"):
        Evaluator(frame, detector_names)
    assert Evaluator(frame, detector_names, {detector_names[0]: dataset_names[-1]}).scored_labels.tolist() == [0]


@pytest.mark.parametrize("crowd", [False, True])
def test_identity_map_does_not_change_metrics(data, crowd):
    truth, results = (data / name for name in COCO_PAIR)
    frame = DataFrame.from_coco(truth, crowd=crowd)
    mapped = frame.map(lambda *columns: columns, *OBJECT_COLUMNS, into=OBJECT_COLUMNS)
    assert score_file(mapped.shuffle().repeat(2), results) == score_file(frame, results)


@pytest.mark.parametrize("edit", ["merge classes", "drop small objects", "enlarge boxes"])
def test_edited_frame_scores_like_the_edited_file_in_pycocotools(data, tmp_path, edit):
    truth, results = (data / name for name in COCO_PAIR)
    frame, content = DataFrame.from_coco(truth), json.loads(truth.read_text())
    objects = content["annotations"]
    if edit == "merge classes":  # People, crowds included, become bicycles.
        frame = frame.map(lambda labels: np.maximum(labels, 1), "labels")
        for item in objects:
            item["category_id"] = max(item["category_id"], 2)
    elif edit == "drop small objects":
        frame = frame.map(
            lambda *columns: [column[columns[2] > 900] for column in columns], *OBJECT_COLUMNS, into=OBJECT_COLUMNS
        )
        objects[:] = [item for item in objects if item["area"] > 900 or item["iscrowd"]]
    else:
        frame = frame.map(lambda boxes: boxes + np.array([0, 0, 3.25, 3.25]), "boxes")
        edited_boxes = {row["image_id"]: iter(row["boxes"].tolist()) for row in frame}
        for item in (item for item in objects if not item["iscrowd"]):
            left, top, right, bottom = next(edited_boxes[item["image_id"]])
            item.update(bbox=[left, top, right - left, bottom - top], area=(right - left) * (bottom - top))
    (tmp_path / "edited.json").write_text(json.dumps(content))
    expected = evaluate_with_pycocotools(tmp_path / "edited.json", results).stats.tolist()
    assert expected == get_coco_metrics(score_file(frame, results).to_dict())
    assert expected[0] != pytest.approx(0.5046, abs=1e-3), "the AP against the unedited file"


@pytest.fixture
def frame(tmp_path):
    for image_id in (1, 2):
        Image.new("RGB", (300, 300)).save(tmp_path / f"{image_id}.jpg")
    return write_coco(tmp_path, [(1, 0, [10, 20, 40, 60]), (2, 1, [200, 200, 50, 50])], image_count=2)


def swap_labels(frame):
    return frame.map(lambda labels: 1 - labels, "labels")


@pytest.mark.parametrize("edit", [lambda frame: frame, swap_labels, lambda frame: frame.map(np.sqrt, "boxes")])
def test_geometric_steps_after_an_edit_leave_the_truth_in_file_pixels(frame, edit):
    edited = edit(frame)
    images = edited.read_image("path").map(np.copy, "image", keeps_geometry=True)
    transformed = images.random_crop("image", 100).letterbox("image", 32)
    assert score_rows(Evaluator(transformed), edited).ap == pytest.approx(1)


def test_edit_to_one_part_of_a_concatenation_is_scored(frame):
    concatenated = swap_labels(frame.shard(0, 2)).concat(frame.shard(1, 2))
    assert score_rows(Evaluator(concatenated, ["other", "dog"]), concatenated).ap_by_class == {"dog": pytest.approx(1)}


def test_edits_and_limits_of_all_ranks_are_combined(frame, monkeypatch):
    edited, states = swap_labels(frame), []
    shards = [edited.shard(0, 3), edited.shard(2, 3), edited]
    evaluators = [Evaluator(shard, max_detections=limit) for shard, limit in zip(shards, (100, 100, 120), strict=True)]
    monkeypatch.setattr(evaluator_module, "all_gather_object", lambda state: states.append(state) or states)
    report = [score_rows(*pair) for pair in zip(evaluators, shards, strict=True)][-1]
    assert (report.ap, report.images, report.max_detections) == (pytest.approx(1), 2, 120)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda frame: frame.map(lambda labels: labels + 1, "labels"), "0 to 1, but one is 2"),
        (lambda frame: frame.map(lambda labels: ["cat"], "labels"), "numeric array"),
        (lambda frame: frame.map(lambda boxes: -boxes, "boxes"), "finite xyxy"),
        (lambda frame: frame.map(lambda boxes: boxes[:, :3], "boxes"), r"shape \(4,\)"),
        (lambda frame: frame.map(lambda boxes, rng: boxes, "boxes", random=True), "a random step"),
        (lambda frame: swap_labels(frame.read_image("path").resize("image", 32)), "a geometric step"),
        (lambda frame: swap_labels(frame).drop("boxes"), "without both"),
    ],
)
def test_edit_that_cannot_be_ground_truth_is_rejected(frame, edit, cause):
    with pytest.raises(InputError, match=cause):
        Evaluator(edit(frame))


@pytest.mark.parametrize(("max_detections", "expected"), [("auto", 120), (7, 7), (130, 130)])
def test_evaluate_applies_one_limit_to_detection_and_scoring(tmp_path, max_detections, expected):
    write_small_model(tmp_path)
    detector = Detector.load(tmp_path / "small.weights", size=128, device="cpu")
    Image.new("RGB", (400, 400)).save(tmp_path / "1.jpg")
    frame = write_coco(tmp_path, make_grid(120), detector.names)
    report = detector.evaluate(frame, threshold=0, iou=1, max_detections=max_detections)
    assert (report.detections, report.max_detections) == (expected, expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_evaluate_works_in_forked_child_after_parent_evaluated(tmp_path, frame, backend):
    write_small_model(tmp_path)
    detector = Detector.load(tmp_path / "small.weights", names=frame.classes, backend=backend, device="cpu")
    frame = frame.options(workers=0)
    expected = detector.evaluate(frame).to_dict()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(detector.evaluate(frame).to_dict()), daemon=True)
    child.start()
    try:
        assert receiver.poll(60)
        assert receiver.recv() == expected
    finally:
        child.kill()
        child.join()
