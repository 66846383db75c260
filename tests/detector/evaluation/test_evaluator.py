import json
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from feedframe.dataframe import DataFrame
from feedframe.detector.evaluation.evaluator import Evaluator
from feedframe.detector.models.coco_names import COCO_NAMES
from feedframe.ops.errors import InputError

COCO_PAIR = ("cocoeval/instances_val2014_100.json", "cocoeval/instances_val2014_fakebbox100_results.json")
VOC_PAIR = ("cocoeval/voc100_gt.json", "cocoeval/voc100_detector_results.json")
METRIC_NAMES = [
    *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
    *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
]
BOX = [10, 20, 50, 80]
DISJOINT_BOX = [200, 200, 250, 250]


def evaluate_with_pycocotools(truth, results):
    truth = COCO(truth)
    evaluation = COCOeval(truth, truth.loadRes(str(results)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


def get_coco_metrics(metrics):
    return pytest.approx([-1 if metrics[name] is None else metrics[name] for name in METRIC_NAMES], abs=1e-12)


def read_results(path, frame):
    """Return the arguments of `update` for all images of `frame`."""
    by_image = defaultdict(lambda: ([], [], []))
    for record in json.loads(path.read_text()):
        label, y, width, height = record["bbox"]
        boxes, scores, labels = by_image[record["image_id"]]
        boxes.append([label, y, label + width, y + height])
        scores.append(record["score"])
        labels.append(frame.annotations.category_ids.index(record["category_id"]))
    ids = list(frame.column("image_id"))
    return ids, *zip(*(by_image[id_] for id_ in ids), strict=True)


@pytest.fixture
def create_frame(tmp_path):
    """A factory of frames from {image id: the classes that have an object at BOX}."""

    def create_frame(objects, classes=("cat", "dog"), **fields_by_class):
        content = {
            "images": [{"id": id_, "file_name": f"{id_}.jpg"} for id_ in objects],
            "categories": [{"id": 10 * index, "name": name} for index, name in enumerate(classes)],
            "annotations": [
                {"id": 0, "image_id": id_, "category_id": 10 * classes.index(name), "bbox": [10, 20, 40, 60]}
                | fields_by_class.get(name, {})
                for id_, names in objects.items()
                for name in names
            ],
        }
        (tmp_path / "truth.json").write_text(json.dumps(content))
        return DataFrame.from_coco(tmp_path / "truth.json", images=tmp_path)

    return create_frame


@pytest.mark.parametrize(("pair", "published_aps"), [(COCO_PAIR, (0.5046, 0.6970)), (VOC_PAIR, (0.3470, 0.6100))])
def test_metrics_and_saved_results_match_pycocotools(data, tmp_path, pair, published_aps):
    truth, results = (data / name for name in pair)
    frame = DataFrame.from_coco(truth)
    evaluator = Evaluator(frame)
    evaluator.update(*read_results(results, frame))
    report = evaluator.compute()
    expected = evaluate_with_pycocotools(truth, results)

    assert (report.ap, report.ap50) == pytest.approx(published_aps, abs=5e-5)
    assert expected.stats.tolist() == get_coco_metrics(report.to_dict())
    assert report.images == 100
    by_class = expected.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
    names = [expected.cocoGt.cats[id_]["name"] for id_ in expected.params.catIds]
    assert report.ap_by_class == {
        name: None if ap < 0 else pytest.approx(ap) for name, ap in zip(names, by_class, strict=True)
    }

    report.save_results(tmp_path / "results.json")
    assert evaluate_with_pycocotools(truth, tmp_path / "results.json").stats.tolist() == get_coco_metrics(
        report.to_dict()
    )


def test_report_is_independent_of_update_order_and_grouping(data):
    frame = DataFrame.from_coco(data / COCO_PAIR[0])
    ids, boxes, scores, labels = read_results(data / COCO_PAIR[1], frame)
    scores = [np.round(image_scores, 1) for image_scores in scores]  # Only tied scores could depend on the order.
    batched, reversed_order = Evaluator(frame), Evaluator(frame)
    batched.update(ids, boxes, scores, labels)
    for entry in reversed(list(zip(ids, boxes, scores, labels, strict=True))):
        reversed_order.update(*([value] for value in entry))
    assert reversed_order.compute() == batched.compute()


RANK_PROGRAM = """
import datetime, json, pathlib, sys
import torch.distributed
from feedframe.dataframe import DataFrame
from feedframe.detector.evaluation.evaluator import Evaluator

rank, directory = int(sys.argv[1]), pathlib.Path(sys.argv[2])
torch.distributed.init_process_group(
    "gloo", (directory / "store").as_uri(), datetime.timedelta(seconds=100), world_size=3, rank=rank
)
ids = json.loads(sys.argv[3])
shard = DataFrame.from_coco(directory / "truth.json", images=directory)
shard.column = {"image_id": ids}.get
evaluator = Evaluator(shard)
for id_ in ids:
    evaluator.update([id_], [[[10, 20, 50, 80]]], [[1 / id_]], [[0]])
print(json.dumps(evaluator.compute().to_dict()))
torch.distributed.destroy_process_group()
"""


def test_compute_gathers_empty_and_overlapping_ranks(create_frame, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    create_frame({1: ["cat"], 2: [], 3: ["cat"], 4: ["cat"]})  # No rank has image 4, so it is not scored.
    processes = [
        subprocess.Popen([sys.executable, "-c", RANK_PROGRAM, str(rank), tmp_path, str(ids)], stdout=subprocess.PIPE)
        for rank, ids in enumerate([[1, 2], [], [2, 3]])
    ]
    reports = [json.loads(process.communicate()[0]) for process in processes]
    assert reports[0] == reports[1] == reports[2]
    assert (reports[0]["images"], reports[0]["detections"]) == (3, 3)
    # TP, FP, TP: precision is 1 at 51 of the 101 recall points, and 2/3 at the others.
    assert reports[0]["ap"] == pytest.approx((51 + 50 * 2 / 3) / 101)


@pytest.mark.parametrize("image_id", [0, "000123", 2**63 - 1, 2**64 - 1])
def test_one_perfect_box_gives_ap_1_and_its_ids_round_trip(create_frame, tmp_path, image_id):
    frame = create_frame({image_id: ["dog"]})
    evaluator = Evaluator(frame)
    evaluator.update(frame.column("image_id"), [[BOX]], [[0.5]], [[1]])
    report = evaluator.compute()
    report.save_results(tmp_path / "results.json")
    assert report.ap == pytest.approx(1)
    assert json.loads((tmp_path / "results.json").read_text()) == [
        {"image_id": image_id, "category_id": 10, "bbox": [10, 20, 40, 60], "score": 0.5}
    ]


def test_no_detections_give_ap_0_and_valid_json(create_frame, tmp_path, caplog):
    evaluator = Evaluator(create_frame({1: ["cat"], 2: ["cat"]}))
    evaluator.update([1], [[]], [[]], [[]])
    report = evaluator.compute()
    report.save_results(tmp_path / "results.json")
    metrics = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (metrics["ap"], metrics["ap50"], metrics["ap_small"], metrics["images"]) == (0, 0, None, 2)
    assert metrics["ap_by_class"] == {"cat": 0, "dog": None}
    assert json.loads((tmp_path / "results.json").read_text()) == []
    assert "1 of 2 images were not passed to update" in caplog.text


def test_detection_on_background_image_is_false_positive(create_frame):
    evaluator = Evaluator(create_frame({1: ["cat"], 2: []}))
    evaluator.update([1, 2], [[BOX], [BOX]], [[0.5], [0.9]], [[0], [0]])
    assert evaluator.compute().ap == pytest.approx(0.5)


def test_compute_without_objects_is_rejected(create_frame):
    with pytest.raises(InputError, match="AP is undefined"):
        Evaluator(create_frame({1: ["cat"], 2: []}, cat={"iscrowd": 1})).compute()


def test_unannotated_or_batched_frame_is_rejected(create_frame):
    with pytest.raises(InputError, match="frame with annotations"):
        Evaluator(DataFrame({"image_id": [1]}))
    with pytest.raises(InputError, match="before `batch`"):
        Evaluator(create_frame({1: ["cat"]}).batch(2))


def test_declared_area_selects_size_range(create_frame):
    evaluator = Evaluator(create_frame({1: ["cat"]}, cat={"area": 5}))
    evaluator.update([1], [[BOX]], [[1]], [[0]])
    report = evaluator.compute()
    assert (report.ap_small, report.ap_medium) == (pytest.approx(1), None)


def test_repeated_update_replaces_detections(create_frame):
    evaluator = Evaluator(create_frame({1: ["cat"]}))
    evaluator.update([1], [[DISJOINT_BOX]], [[0.9]], [[0]])
    assert evaluator.compute().ap == 0
    evaluator.update([1, 1], [[BOX], [BOX]], [[0.5], [0.5]], [[0], [0]])
    report = evaluator.compute()
    assert (report.ap, report.detections) == (pytest.approx(1), 1)


def test_update_accepts_and_copies_tensors(create_frame):
    evaluator = Evaluator(create_frame({1: ["cat"], 2: ["dog"]}))
    boxes = torch.tensor([[BOX], [BOX]], dtype=torch.float64)
    scores = torch.ones(2, 1, dtype=torch.bfloat16, requires_grad=True)
    evaluator.update(torch.tensor([1, 2]), boxes, scores, torch.tensor([[0], [1]]))
    boxes.zero_()
    assert evaluator.compute().ap == pytest.approx(1)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ((3, [BOX], [1], [0]), "No image in the frame has the id 3"),
        ((2, BOX, [1], [0]), r"image 2: .*not \(4,\), \(1,\) and \(1,\)"),
        ((2, [BOX], [1, 1], [0]), r"image 2: .*not \(1, 4\), \(2,\) and \(1,\)"),
        ((2, [BOX], [np.nan], [0]), "image 2: .*finite"),
        ((2, [[50, 50, 10, 10]], [1], [0]), r"image 2: boxes must be \(x1, y1, x2, y2\)"),
        ((2, [BOX], [1], [10]), "from 0 to 1, not category ids; found 10"),
        ((2, [BOX], [1], [-1]), "found -1"),
        ((2, [BOX], [1], [0.5]), r"found 0\.5"),
        ((2, [BOX], [1], ["cat"]), "image 2: .*'cat'"),
    ],
)
def test_invalid_entry_rejects_entire_update(create_frame, entry, cause):
    evaluator = Evaluator(create_frame({1: ["cat"], 2: []}))
    with pytest.raises(InputError, match=cause):
        evaluator.update(*zip((1, [BOX], [1], [0]), entry, strict=True))
    assert evaluator.compute().detections == 0


@pytest.mark.parametrize("arguments", [(1, [BOX], [1], [0]), ([1], [[BOX], [BOX]], [[1]], [[0]])])
def test_update_requires_one_entry_per_image(create_frame, arguments):
    with pytest.raises(InputError, match="an entry for each image"):
        Evaluator(create_frame({1: ["cat"]})).update(*arguments)


def test_darknet_class_names_match_coco_names(data):
    names = (data / "models/coco.names").read_text().splitlines()
    evaluator = Evaluator(DataFrame.from_coco(data / COCO_PAIR[0]), names)
    assert evaluator.scored_labels.tolist() == list(range(80))


def test_subset_of_detector_classes_is_matched_by_name(create_frame):
    classes = ("Traffic_Light", "TV/monitor", "airplane", "unlabeled")
    evaluator = Evaluator(create_frame({1: classes[:1], 2: classes[1:2], 3: classes[2:3]}, classes), COCO_NAMES)
    person, airplane, light, tv = 0, 4, 9, 62
    assert evaluator.scored_labels.tolist() == [airplane, light, tv]
    evaluator.update([1, 2, 3], [[BOX, BOX]] * 3, [[1, 0.5]] * 3, [[person, label] for label in (light, tv, airplane)])
    report = evaluator.compute()
    assert report.ap_by_class == pytest.approx(dict.fromkeys(classes[:3], 1))
    assert report.detections == 3


def test_missing_detector_class_error_lists_both_class_sets(create_frame):
    with pytest.raises(InputError, match=r"(?s)lacks: dog\..*classes: cat, cow\..*classes: cat, dog\..*class_map"):
        Evaluator(create_frame({1: ["cat", "dog"]}), ["cat", "cow"])


def test_class_map_merges_classes_and_logs_unscored_classes(create_frame, caplog):
    classes = ("vehicle", "person", "cone")
    frame = create_frame({1: ["vehicle"], 2: ["vehicle"], 3: ["person", "cone"]}, classes)
    evaluator = Evaluator(frame, ["person", "car", "bus", "cat"], {"car": "vehicle", "bus": "vehicle"})
    evaluator.update([1, 2, 3], [[BOX]] * 3, [[1]] * 3, [[1], [2], [0]])
    assert evaluator.compute().ap_by_class == pytest.approx({"vehicle": 1, "person": 1})
    assert "cone" in caplog.text


@pytest.mark.parametrize(
    ("class_map", "cause"),
    [({"dog": "puppy"}, "detector has no class 'dog'"), ({"puppy": "wolf"}, "dataset has no class 'wolf'")],
)
def test_unknown_name_in_class_map_is_rejected(create_frame, class_map, cause):
    with pytest.raises(InputError, match=cause):
        Evaluator(create_frame({1: ["dog"]}), ["puppy"], class_map)


def test_classes_with_equal_names_are_scored_separately(create_frame):
    evaluator = Evaluator(create_frame({1: ["crane"]}, ("crane", "crane")))
    evaluator.update([1], [[BOX]], [[1]], [[0]])
    assert evaluator.compute().ap_by_class == {"crane (id 0)": pytest.approx(1), "crane (id 10)": None}


def test_report_formats_as_table_and_scoring_prints_nothing(create_frame, capfd):
    evaluator = Evaluator(create_frame({1: ["cat", "dog"]}))
    evaluator.update([1], [[BOX]], [[1]], [[0]])
    lines = [line.split() for line in str(evaluator.compute()).splitlines()]
    assert ["AP", "0.5000", "AP50", "0.5000", "AP75", "0.5000"] in lines
    assert ["AP", "small", "-", "AP", "medium", "0.5000", "AP", "large", "-"] in lines
    assert lines[-1] == ["cat", "1.0000", "dog", "0.0000"]
    assert capfd.readouterr().out == ""
