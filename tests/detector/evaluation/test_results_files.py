"""Reading the results files of other tools."""

import json

import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.detector import Evaluator
from feedframe.ops.errors import InputError
from tests.detector.evaluation.test_evaluator import COCO_PAIR, evaluate_with_pycocotools, get_coco_metrics

BOXES = [[10, 10, 20, 20], [60, 60, 20, 20]]


def score_content(frame, path, content, **options):
    path.write_text(json.dumps(content))
    evaluator = Evaluator(frame)
    evaluator.load_results(path, **options)
    return evaluator.compute()


@pytest.fixture
def yolo_frame(tmp_path):
    """One image, 007.jpg, with a cat at BOXES[0] and a dog at BOXES[1]."""
    for directory in ("images/val", "labels/val"):
        (tmp_path / directory).mkdir(parents=True)
    Image.new("RGB", (100, 100)).save(tmp_path / "images/val/007.jpg")
    (tmp_path / "labels/val/007.txt").write_text("0 0.2 0.2 0.2 0.2\n1 0.7 0.7 0.2 0.2\n")
    (tmp_path / "data.yaml").write_text("val: images/val\nnames: [cat, dog, bird]\n")
    return DataFrame.from_annotations(tmp_path / "data.yaml")


def make_records(first_category_id, **fields):
    return [
        {"image_id": 7, "category_id": category_id, "bbox": box, "score": 0.9} | fields
        for category_id, box in enumerate(BOXES, first_category_id)
    ]


@pytest.mark.parametrize(
    "records",
    [make_records(1, file_name="007.jpg"), make_records(0), make_records(0, file_name="007.jpg")],
    ids=["Ultralytics", "YOLOv5", "zero-based with file names"],
)
def test_yolo_tool_results_are_scored_correctly(yolo_frame, tmp_path, records):
    assert score_content(yolo_frame, tmp_path / "r.json", records).ap == pytest.approx(1)


def test_offset_category_ids_require_id_scheme(yolo_frame, tmp_path):
    arguments = yolo_frame, tmp_path / "r.json", make_records(1)
    with pytest.raises(InputError, match=r"id_scheme=.*'one-based'.*'dataset'"):
        score_content(*arguments)
    assert score_content(*arguments, id_scheme="one-based").ap == pytest.approx(1)
    report = score_content(*arguments, id_scheme="dataset")
    assert report.ap == 0

    report.save_results(tmp_path / "saved.json")
    evaluator = Evaluator(yolo_frame)
    evaluator.load_results(tmp_path / "saved.json")
    assert evaluator.compute() == report


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "category_id 3, .*'one-based'"),
        ({"id_scheme": "yolo"}, "id_scheme"),
        ({"class_map": {"a": "cat"}}, "read by category id"),
    ],
)
def test_invalid_ids_or_options_are_rejected(yolo_frame, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        score_content(yolo_frame, tmp_path / "r.json", make_records(2), **options)


def test_coco_category_ids_score_on_a_renumbered_dataset(data, tmp_path):
    truth, results = (data / name for name in COCO_PAIR)
    content = json.loads(truth.read_text())
    index_by_id = {id_: index for index, id_ in enumerate(sorted(category["id"] for category in content["categories"]))}
    for entries, key in ((content["categories"], "id"), (content["annotations"], "category_id")):
        for entry in entries:
            entry[key] = index_by_id[entry[key]]
    (tmp_path / "truth.json").write_text(json.dumps(content))
    arguments = (DataFrame.from_coco(tmp_path / "truth.json"), tmp_path / "r.json", json.loads(results.read_text()))
    with pytest.raises(InputError, match="'coco' for"):
        score_content(*arguments)
    report = score_content(*arguments, id_scheme="coco")
    assert evaluate_with_pycocotools(truth, results).stats.tolist() == get_coco_metrics(report.to_dict())


def test_dataset_file_is_matched_by_name_and_matches_pycocotools(data, tmp_path):
    truth, results = (data / name for name in COCO_PAIR)
    content = json.loads(truth.read_text()) | {"annotations": json.loads(results.read_text())}
    for kind, key in (("images", "image_id"), ("categories", "category_id")):
        ids = [entry["id"] for entry in content[kind]]
        new_ids = dict(zip(ids, reversed(ids), strict=True))
        for entries, field in ((content[kind], "id"), (content["annotations"], key)):
            for entry in entries:
                entry[field] = new_ids[entry[field]]
    report = score_content(DataFrame.from_coco(truth), tmp_path / "r.json", content)
    assert evaluate_with_pycocotools(truth, results).stats.tolist() == get_coco_metrics(report.to_dict())


def make_dataset(file_name="007.jpg", names=("cat", "dog")):
    return {
        "images": [{"id": 7, "file_name": file_name}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "annotations": make_records(0)[: len(names)],
    }


def test_dataset_file_with_different_class_names_requires_class_map(yolo_frame, tmp_path):
    arguments = yolo_frame, tmp_path / "r.json", make_dataset("C:\\photos\\007.jpg", ("Cat", "puppy"))
    with pytest.raises(InputError, match=r"classes dog, but has puppy.*class_map"):
        score_content(*arguments)
    assert score_content(*arguments, class_map={"puppy": "dog"}).ap == pytest.approx(1)


def test_class_missing_from_dataset_file_scores_0(yolo_frame, tmp_path):
    report = score_content(yolo_frame, tmp_path / "r.json", make_dataset(names=["cat"]))
    assert report.ap_by_class == {"cat": pytest.approx(1), "dog": 0, "bird": None}


@pytest.mark.parametrize("file_name", ["other.jpg", "images/train/007.jpg"])
def test_dataset_file_with_different_images_is_rejected(yolo_frame, tmp_path, file_name):
    (tmp_path / "images/train").mkdir()
    Image.new("RGB", (300, 300)).save(tmp_path / "images/train/007.jpg")
    arguments = yolo_frame, tmp_path / "r.json", make_dataset(file_name)
    with pytest.raises(InputError, match=r"matches no image.*id_scheme='dataset'"):
        score_content(*arguments)
    assert score_content(*arguments, id_scheme="dataset").ap == pytest.approx(1)
