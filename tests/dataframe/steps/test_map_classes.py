import json

import numpy as np
import pytest

from feedframe.dataframe import DataFrame
from feedframe.detector import Evaluator
from feedframe.ops.errors import InputError
from tests.detector.evaluation.test_evaluator import COCO_PAIR, evaluate_with_pycocotools
from tests.support.dataset_files import write_files

MAPPING = {"car": "vehicle", "bus": "vehicle", "chair": "couch", "person": None}
NEW_IDS = {6: 3, 62: 63, 1: None}
"""`MAPPING` in COCO's category ids."""


def map_records(records):
    mapped = [record | {"category_id": NEW_IDS.get(record["category_id"], record["category_id"])} for record in records]
    return [record for record in mapped if record["category_id"]]


def score_results(frame, path):
    evaluator = Evaluator(frame)
    evaluator.load_results(path)
    return evaluator.compute()


def test_scoring_matches_pycocotools_on_edited_files(data, tmp_path):
    truth, results = (json.loads((data / name).read_text()) for name in COCO_PAIR)
    (tmp_path / "truth.json").write_text(json.dumps(truth | {"annotations": map_records(truth["annotations"])}))
    (tmp_path / "results.json").write_text(json.dumps(map_records(results)))
    expected = evaluate_with_pycocotools(tmp_path / "truth.json", tmp_path / "results.json").stats[0]
    frame = DataFrame.from_coco(data / COCO_PAIR[0])
    variants = [
        frame.map_classes(MAPPING),
        frame.map_classes({"car": "bus", "person": None}).map_classes({"bus": "vehicle", "chair": "couch"}),
        frame.map(np.copy, "boxes").map_classes(MAPPING),
        frame.map_classes(MAPPING).map(np.copy, "boxes"),
    ]
    for variant in variants:
        assert score_results(variant, data / COCO_PAIR[1]).ap == pytest.approx(expected, abs=1e-9)


def test_detector_names_follow_mapping(data):
    frame = DataFrame.from_coco(data / COCO_PAIR[0])
    evaluator = Evaluator(frame.map_classes(MAPPING), names=frame.classes)
    for row in frame:
        evaluator.update([row["image_id"]], [row["boxes"]], [np.ones(len(row["labels"]))], [row["labels"]])
    report = evaluator.compute()
    assert (report.ap50, report.ap_by_class["vehicle"]) == (1, 1)
    assert not {"car", "person"} & report.ap_by_class.keys()


def test_export_preserves_ids_areas_crowds_and_polygons(data, tmp_path):
    source = data / "coco/instances_val2017.json"
    DataFrame.from_coco(source, masks=True).map_classes(MAPPING).to_coco(tmp_path / "out.json")

    def summarize_records(records):
        keys = ("image_id", "category_id", "area", "iscrowd")
        return sorted((*map(record.get, keys), len(record["segmentation"])) for record in records)

    content = json.loads((tmp_path / "out.json").read_text())
    expected = map_records(json.loads(source.read_text())["annotations"])
    assert summarize_records(content["annotations"]) == summarize_records(expected)
    assert content["categories"][1] == {"id": 3, "name": "vehicle"}


@pytest.mark.parametrize("position", ["before", "between", "after"])
def test_columns_stay_aligned_around_geometric_steps(data, position):
    source = DataFrame.from_coco(data / "coco/instances_val2017.json", masks=True).take(6).read_image("path")

    def build_frame(position):
        frame = source.map_classes(MAPPING) if position == "before" else source
        frame = frame.center_crop("image", 200)
        frame = (frame.map_classes(MAPPING) if position == "between" else frame).letterbox("image", 64)
        return frame.map_classes(MAPPING) if position == "after" else frame

    frame, dropped_count = build_frame(position), 0
    for actual, row in zip(frame, build_frame(None), strict=True):
        names = [MAPPING.get(source.classes[label], source.classes[label]) for label in row["labels"]]
        assert [frame.classes[label] for label in actual["labels"]] == list(filter(None, names))
        dropped_count += names.count(None)
        for name in ("boxes", "masks", "area"):
            np.testing.assert_array_equal(actual[name], row[name][np.array(list(map(bool, names)), bool)])
    assert dropped_count


@pytest.fixture
def animals(tmp_path):
    return DataFrame.from_folder(write_files(tmp_path, {f"{name}/0.png": None for name in ("ant", "cat", "dog")}))


def test_rows_with_one_label_are_dropped_and_reordered(animals):
    frame = animals.shuffle().batch(4).map_classes({"ant": None, "dog": "wolf"}, classes=["wolf", "fox", "cat"])
    (batch,) = frame
    actual = {path.split("/")[-2]: label for path, label in zip(batch["path"], batch["label"].tolist(), strict=True)}
    assert (actual, frame.classes) == ({"cat": 2, "dog": 0}, ["wolf", "fox", "cat"])


@pytest.mark.parametrize(
    ("mapping", "classes", "message"),
    [
        ({"Cat": "dog"}, None, "no class 'Cat'; the classes are ant, cat, dog"),
        ({"cat": 1}, None, "must map to a class name"),
        (["cat"], None, "must be a dict"),
        (dict.fromkeys(["ant", "cat", "dog"]), None, "at least one class"),
        ({"ant": None}, ["cat"], r"include \['cat', 'dog'\]"),
    ],
)
def test_invalid_mapping_is_rejected(animals, mapping, classes, message):
    with pytest.raises(InputError, match=message):
        animals.map_classes(mapping, classes=classes)
