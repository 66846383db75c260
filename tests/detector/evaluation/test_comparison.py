import json

import numpy as np
import pytest

from feedframe.dataframe import DataFrame
from feedframe.detector import Evaluator, compare
from feedframe.detector.evaluation.bootstrap import WeightedScorer, summarize_aps
from feedframe.ops.errors import InputError
from tests.detector.evaluation.test_evaluator import COCO_PAIR, VOC_PAIR, evaluate_with_pycocotools
from tests.detector.evaluation.test_report import NAMES, ParsedPage
from tests.support.dataset_files import format_voc_annotation, write_files


def score_boxes(frame, shift, **options):
    """Score the frame's own boxes, each moved by `shift` times a random fraction of its size."""
    evaluator, rng = Evaluator(frame), np.random.default_rng(0)
    for row in frame:
        offsets = shift * rng.random((len(row["boxes"]), 1)) * np.tile(row["boxes"][:, 2:] - row["boxes"][:, :2], 2)
        evaluator.update([row["image_id"]], [row["boxes"] + offsets], [rng.random(len(offsets))], [row["labels"]])
    return evaluator.compute(**options)


@pytest.fixture
def voc_frame(data):
    return DataFrame.from_coco(data / VOC_PAIR[0])


@pytest.mark.parametrize("pair", [COCO_PAIR, VOC_PAIR])
def test_resample_matches_pycocotools_on_duplicated_images(data, tmp_path, pair):
    evaluator = Evaluator(DataFrame.from_coco(data / pair[0]))
    truth, results = (json.loads((data / name).read_text()) for name in pair)
    # Weights keep the copies of a detection adjacent, whereas pycocotools interleaves those of equal scores.
    results = [record | {"score": record["score"] - 1e-9 * index} for index, record in enumerate(results)]
    (tmp_path / "results.json").write_text(json.dumps(results))
    evaluator.load_results(tmp_path / "results.json")
    scorer = evaluator.compute().scorer
    images = np.sort(np.random.default_rng(0).integers(100, size=100))
    ids = scorer.annotations.image_ids[scorer.images][images].tolist()

    def duplicate_records(records):
        copies = [(index, record) for index, id_ in enumerate(ids) for record in records if record["image_id"] == id_]
        return [record | {"image_id": index, "id": number} for number, (index, record) in enumerate(copies, 1)]

    truth |= {"images": [{"id": index} for index in range(100)], "annotations": duplicate_records(truth["annotations"])}
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (tmp_path / "results.json").write_text(json.dumps(duplicate_records(results)))
    oracle = evaluate_with_pycocotools(tmp_path / "truth.json", tmp_path / "results.json")
    by_class = oracle.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    aps = WeightedScorer(scorer.compute_outcomes(), scorer.classes).compute_aps(np.bincount(images, minlength=100))
    expected = [*oracle.stats[:3], *np.where(by_class < 0, np.nan, by_class)]
    np.testing.assert_allclose(summarize_aps(aps), expected, atol=1e-12)


def test_estimates_equal_reports_and_swapping_negates_interval(data, voc_frame):
    report = score_boxes(voc_frame, 0.05)
    forward = compare(voc_frame, data / VOC_PAIR[1], report, resamples=200)
    assert (forward.a.model, forward.ap.a, forward.ap.b) == (
        "voc100_detector_results.json",
        pytest.approx(forward.a.ap),
        pytest.approx(report.ap),
    )
    assert {name: metric.a for name, metric in forward.ap_by_class.items()} == pytest.approx(forward.a.ap_by_class)
    assert 0 < forward.ap.low < forward.ap.difference < forward.ap.high
    assert "B has the higher AP at 95% confidence" in str(forward)
    backward = compare(voc_frame, report, forward.a, resamples=200)
    assert (backward.ap.low, backward.ap.high) == pytest.approx((-forward.ap.high, -forward.ap.low))
    assert forward.ap_by_class["person"].is_significant
    assert forward.ap_by_class["cow"].low is None


def test_pairing_cancels_shared_variation(voc_frame):
    report = score_boxes(voc_frame, 0.3)
    comparison = compare(voc_frame, report, report, resamples=100)
    assert (comparison.ap.low, comparison.ap.high, comparison.ap.is_significant) == (0, 0, False)


def test_difficult_objects_are_ignored_as_in_reports(tmp_path):
    objects = [("cat", (x, 0, x + 10, 40), f"<difficult>{x // 10 % 2}</difficult>") for x in range(0, 100, 10)]
    root = write_files(tmp_path, {"a.jpg": None, "a.xml": format_voc_annotation(*objects)})
    frame = DataFrame.from_annotations(root, crowd=True)
    comparison = compare(frame, score_boxes(frame, 0.1), score_boxes(frame, 0.3), resamples=100)
    assert (comparison.ap.a, comparison.ap.b) == pytest.approx((comparison.a.ap, comparison.b.ap))


def test_page_shows_changed_images_and_escapes_text(tmp_path):
    files = {"a&b.jpg": None, "a&b.xml": format_voc_annotation(("cat", (10, 10, 30, 30)), filename="a&amp;b.jpg")}
    frame = DataFrame.from_annotations(write_files(tmp_path / "set", files))
    frame = frame.map_classes({frame.classes[0]: NAMES[1]})
    a, b = score_boxes(frame, 0, model=NAMES[0], settings={"<b>": "</p>"}), score_boxes(frame, 2)
    compare(frame, a, b, resamples=100).save_html(tmp_path / "page.html")
    page = ParsedPage(tmp_path / "page.html")
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert {f"{NAMES[0]} (<b>=</p>)", NAMES[1], "A · a&b.jpg: 0 FP, 0 FN"} <= set(page.texts)
    assert any("more errors than A in 1 of 1 images" in text for text in page.texts)
    a.save_html(tmp_path / "page.html")
    assert f"{NAMES[0]} (<b>=</p>)" in ParsedPage(tmp_path / "page.html").texts


def test_mismatched_reports_and_invalid_options_are_rejected(voc_frame):
    report = score_boxes(voc_frame, 0)
    with pytest.raises(InputError, match="different images or annotations"):
        compare(voc_frame, report, score_boxes(voc_frame.take(50), 0))
    with pytest.raises(InputError, match="only one detector is scored on"):
        compare(voc_frame, report, Evaluator(voc_frame, ["human"], {"human": "person"}).compute())
    with pytest.raises(InputError, match="confidence must be between 0 and 1"):
        compare(voc_frame, report, report, confidence=95)
    with pytest.raises(InputError, match="b must be a Detector"):
        compare(voc_frame, report, None)
