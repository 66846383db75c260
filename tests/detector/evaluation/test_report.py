import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.detector import Evaluator
from feedframe.ops.errors import InputError
from tests.detector.evaluation.test_evaluator import COCO_PAIR, VOC_PAIR, evaluate_with_pycocotools, get_coco_metrics

NAMES = ["<script>alert(1)</script>", '"><img src=x>&amp;']
CAT, DOG, BACKGROUND = [10, 10, 20, 20], [50, 10, 20, 20], [10, 50, 20, 20]


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def make_record(category, box, score, image=1):
    return {"image_id": image, "category_id": category, "bbox": box, "score": score}


@pytest.fixture
def score_records(tmp_path):
    """A function that scores records against two images: one with an object of each class, and one without a file."""
    objects = [make_record(3, CAT, 1), make_record(5, DOG, 1), make_record(5, DOG, 1, image=2)]
    content = {
        "images": [{"id": 1, "file_name": "a&b.png"}, {"id": 2, "file_name": "missing.png"}],
        "categories": [{"id": 3, "name": NAMES[0]}, {"id": 5, "name": NAMES[1]}],
        "annotations": objects,
    }
    (tmp_path / "truth.json").write_text(json.dumps(content))
    Image.new("RGB", (100, 80)).save(tmp_path / "a&b.png")

    def compute_report(records):
        (tmp_path / "results.json").write_text(json.dumps(records), encoding="utf-8-sig")
        evaluator = Evaluator(DataFrame.from_coco(tmp_path / "truth.json", images=tmp_path))
        evaluator.load_results(tmp_path / "results.json")
        return evaluator.compute()

    return compute_report


@pytest.mark.parametrize("pair", [COCO_PAIR, VOC_PAIR])
def test_results_file_metrics_and_best_f1_match_pycocotools(data, pair):
    truth, results = (data / name for name in pair)
    evaluator = Evaluator(DataFrame.from_coco(truth))
    evaluator.load_results(results)
    report, oracle = evaluator.compute(), evaluate_with_pycocotools(truth, results)
    assert list(oracle.stats) == get_coco_metrics(report.to_dict())
    cells = [cell for cell in oracle.evalImgs if cell and cell["aRng"] == oracle.params.areaRng[0]]
    is_scored = ~np.concatenate([cell["dtIgnore"][0] for cell in cells]).astype(bool)
    scores = np.concatenate([cell["dtScores"] for cell in cells])[is_scored]
    is_true_positive = np.concatenate([cell["dtMatches"][0] for cell in cells])[is_scored] > 0
    object_count = sum(np.count_nonzero(cell["gtIgnore"] == 0) for cell in cells)

    def compute_f1(is_selected):
        return 2 * is_true_positive[is_selected].sum() / (is_selected.sum() + object_count)

    assert report.best_f1.f1 == pytest.approx(max(compute_f1(scores >= min_score) for min_score in scores))
    assert report.best_f1.f1 == pytest.approx(compute_f1(scores > report.best_f1.threshold))


def test_page_reports_errors_and_escapes_class_names(score_records, tmp_path, caplog):
    report = score_records([make_record(3, DOG, 0.9), make_record(3, CAT, 0.8), make_record(5, BACKGROUND, 0.2)])
    assert report.best_f1 == pytest.approx((0.5, 0.4, 1 / 2, 1 / 3))
    report.save_html(tmp_path / "report.html")
    page = ParsedPage(tmp_path / "report.html")
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert {*NAMES, "a&b.png: 1 FP, 1 FN", "missing.png: 0 FP, 1 FN"} <= set(page.texts)
    links = [attributes["href"] for _, attributes in page.tags if "href" in attributes]
    assert [link[:15] for link in links] == ["data:image/jpeg"] and "missing.png" in caplog.text
    cells = {attributes.get("title") for _, attributes in page.tags}
    assert {f"{NAMES[1]} detected as {NAMES[0]}: 1", f"{NAMES[0]} detected as {NAMES[1]}: 0"} <= cells
    assert page.texts[page.texts.index("Classification") + 2] == "1"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("records", "expected_text"),
    [
        ([], "There is no true positive."),
        ([make_record(3, CAT, 1), make_record(5, DOG, 1), make_record(5, DOG, 1, "2")], "No image has an error."),
    ],
)
def test_page_renders_for_empty_and_perfect_detections(score_records, tmp_path, records, expected_text):
    report = score_records(records)
    report.save_html(tmp_path / "report.html")
    assert report.ap == pytest.approx(1 if records else 0)
    assert expected_text in ParsedPage(tmp_path / "report.html").texts
    assert not re.search(r"\bnan\b", (tmp_path / "report.html").read_text())


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ({"images": []}, "not a COCO results file"),
        ([{"image_id": 1, "category_id": 3, "bbox": CAT}], "score"),
        ([make_record(0, CAT, 1)], "category_id 0, .* such as 3, 5"),
        ([make_record(3, CAT, 1, image=9)], "image_id 9"),
        ([make_record(3, [5, 5, -1, 2], 1)], "record 0 .* no negative size"),
    ],
)
def test_invalid_results_file_is_rejected(score_records, records, cause):
    with pytest.raises(InputError, match=f"results.json.*{cause}"):
        score_records(records)
