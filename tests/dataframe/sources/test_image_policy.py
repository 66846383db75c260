"""Declared image sizes and EXIF conventions. Each image is black with one white rectangle, its object."""

import json
import pickle

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats import image_sizes
from feedframe.dataframe.formats.inspection import inspect_dataset
from feedframe.detector import Evaluator
from feedframe.detector.evaluation.html import gallery
from feedframe.detector.training.data_pipeline import open_splits
from feedframe.ops import InputError
from tests.support.dataset_files import format_voc_annotation, write_files, write_yolo_dataset

load_dataset = DataFrame.from_annotations
STORED_BOX = (8, 8, 40, 24)


def write_image(path, orientation=1, mode="RGB"):
    """The stored pixels are 96 wide and 64 high."""
    image, exif = Image.new(mode, (96, 64)), Image.Exif()
    image.paste("white", STORED_BOX)
    exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif)
    return path


def find_white_box(pixels):
    return list(Image.fromarray(np.atleast_3d(pixels)[..., 0] > 127).getbbox())


def write_coco(path, orientations, exif, scale=1):
    """Annotate as a tool with the convention `exif` would, on images `scale` times as large as the files."""
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "white"}]}
    conventions = [exif] * len(orientations) if isinstance(exif, str) else exif
    for index, (orientation, convention) in enumerate(zip(orientations, conventions, strict=True)):
        file = write_image(path.with_name(f"{path.stem}_{index}.jpg"), orientation)
        with Image.open(file) as image:
            pixels = np.asarray(ImageOps.exif_transpose(image) if convention == "apply" else image)
        x1, y1, x2, y2 = (scale * value for value in find_white_box(pixels))
        height, width = (scale * side for side in pixels.shape[:2])
        content["images"].append({"id": index, "file_name": file.name, "height": height, "width": width})
        content["annotations"].append({"image_id": index, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    path.write_text(json.dumps(content))
    return path


def assert_boxes_match_pixels(frame):
    rows = list(frame if "image" in frame.columns else frame.read_image("path"))
    assert rows
    for row in rows:
        np.testing.assert_allclose(row["boxes"], [find_white_box(row["image"])], atol=1e-3)


@pytest.mark.parametrize("exif", ["apply", "ignore"])
def test_one_90_degree_orientation_determines_dataset_convention(tmp_path, exif):
    frame = DataFrame.from_coco(write_coco(tmp_path / "a.json", [3, 2, 4, 1, 6, 5], exif))
    for variant in (frame, frame.take(3), pickle.loads(pickle.dumps(frame)), frame.read_image("path", mode="L")):
        assert_boxes_match_pixels(variant)


def test_convention_is_inferred_from_another_split(tmp_path):
    write_coco(tmp_path / "train.json", [6], "ignore")
    write_coco(tmp_path / "val.json", [3], "ignore")
    assert_boxes_match_pixels(pickle.loads(pickle.dumps(load_dataset(tmp_path, "val"))))


def test_opening_and_reading_unoriented_images_scans_no_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(image_sizes, "read_header", pytest.fail)
    assert_boxes_match_pixels(load_dataset(write_coco(tmp_path / "a.json", [1, 1], "apply")))


def test_conflicting_conventions_require_exif_argument(tmp_path):
    path = write_coco(tmp_path / "a.json", [6, 8], ["apply", "ignore"])
    with pytest.raises(InputError, match=r"a_0\.jpg follows.*a_1\.jpg ignores.*exif="):
        list(load_dataset(path).read_image("path"))
    assert [diagnostic.kind for diagnostic in inspect_dataset(path).problems] == ["mixed-exif"]
    assert_boxes_match_pixels(load_dataset(path, exif="per_image"))
    load_dataset(path, exif="per_image").to_coco(tmp_path / "out/b.json")
    assert_boxes_match_pixels(load_dataset(tmp_path / "out/b.json"))


def test_explicit_convention_has_separate_cache_entries(tmp_path):
    path = write_coco(tmp_path / "a.json", [3], "ignore")
    for exif, expected in [(None, [56, 40, 88, 56]), ("ignore", list(STORED_BOX))] * 2:
        [row] = load_dataset(path, exif=exif).read_image("path").cache("image", tmp_path / "cache")
        assert find_white_box(row["image"]) == expected


def test_concat_preserves_convention_of_each_dataset(tmp_path):
    parts = [load_dataset(write_coco(tmp_path / f"{exif}.json", [3, 6], exif)) for exif in ("apply", "ignore")]
    concatenated = parts[0].concat(parts[1]).drop("image_id")
    assert_boxes_match_pixels(concatenated.shuffle().read_image("path").cache("image"))
    concatenated.to_yolo(tmp_path / "yolo")
    assert_boxes_match_pixels(load_dataset(tmp_path / "yolo"))
    with pytest.raises(InputError, match="different EXIF conventions"):
        concatenated.to_coco(tmp_path / "joined.json")


@pytest.mark.parametrize("is_edited", [False, True])
def test_export_of_subset_preserves_convention(tmp_path, is_edited):
    frame = load_dataset(write_coco(tmp_path / "set/a.json", [3, 6], "ignore")).take(1)
    frame = frame.map(lambda labels: labels, "labels") if is_edited else frame
    frame.to_coco(tmp_path / "b.json")
    frame.to_yolo(tmp_path / "yolo", images="link")
    assert_boxes_match_pixels(load_dataset(tmp_path / "b.json"))
    assert_boxes_match_pixels(load_dataset(tmp_path / "yolo"))


def test_convention_applies_to_images_without_declared_size(tmp_path):
    write_yolo_dataset(tmp_path / "yolo", "0 0.25 0.25 0.33333333 0.25")
    write_image(tmp_path / "yolo/images/a.jpg", 6)
    assert_boxes_match_pixels(load_dataset(tmp_path / "yolo", exif="ignore"))
    for name, size in [("a", (96, 64)), ("b", (0, 0)), ("c", (96, 0))]:
        write_files(
            tmp_path,
            {f"voc/{name}.xml": format_voc_annotation(("white", STORED_BOX), size=size, filename=f"{name}.jpg")},
        )
        write_image(tmp_path / f"voc/{name}.jpg", 8)
    assert_boxes_match_pixels(load_dataset(tmp_path / "voc"))


@pytest.mark.parametrize("mask_orientation", [1, 3])
def test_masks_use_convention_of_their_image(tmp_path, mask_orientation):
    dataset = load_dataset(write_coco(tmp_path / "a.json", [3, 6], "ignore")).take(1)
    mask = str(write_image(tmp_path / "mask.png", mask_orientation, "L"))
    table = DataFrame({"path": dataset.column("path")})
    for frame in dataset.read_image("path"), table.read_image("path", exif="ignore"):
        frame = frame.map(lambda path: mask, "path", into="mask_path").cache("image")
        [row] = frame.read_mask("mask_path")
        assert find_white_box(row["image"]) == find_white_box(row["mask"]) == list(STORED_BOX)
    with pytest.raises(InputError, match="pass exif= where it is opened"):
        dataset.read_image("path", exif="ignore")


@pytest.mark.parametrize(
    "consume_dataset",
    [
        lambda path: list(load_dataset(path).read_image("path")),
        lambda path: list(load_dataset(path).read_image("path").cache("image", max_side=32)),
        lambda path: load_dataset(path).to_coco(path.with_name("b.json")),
        lambda path: load_dataset(path).to_yolo(path.with_name("yolo")),
        lambda path: Evaluator(load_dataset(path)),
        lambda path: open_splits(path, load_dataset(write_coco(path.with_name("b.json"), [2], "apply")), None, None, 0),
    ],
    ids=["read_image", "cache", "to_coco", "to_yolo", "scoring", "training"],
)
def test_size_mismatch_is_an_error(tmp_path, consume_dataset):
    with pytest.raises(InputError, match=r'a_0\.jpg.*96 x 64.*192 x 128.*"rescale".*"ignore"'):
        consume_dataset(write_coco(tmp_path / "set/a.json", [1], "apply", scale=2))


@pytest.mark.parametrize("exif", ["apply", "ignore"])
def test_rescale_scales_boxes_and_areas(tmp_path, exif):
    path = write_coco(tmp_path / "a.json", [1, 3, 6], exif, scale=3)
    frame = DataFrame.from_coco(path, size_mismatch="rescale")
    assert_boxes_match_pixels(frame)
    np.testing.assert_allclose(frame.annotations.area, 32 * 16)
    evaluator = Evaluator(frame)
    for row in frame.read_image("path"):
        evaluator.update([row["image_id"]], [[find_white_box(row["image"])]], [[1.0]], [[0]])
    assert evaluator.compute().ap == pytest.approx(1)
    frame.to_coco(tmp_path / "b.json")
    assert_boxes_match_pixels(load_dataset(tmp_path / "b.json"))
    assert [diagnostic.kind for diagnostic in inspect_dataset(path).problems] == ["wrong-size"] * 3
    assert inspect_dataset(path, size_mismatch="rescale").problems == []


def test_ignore_does_not_clip_to_the_declared_size(tmp_path):
    write_image(write_files(tmp_path, {"a.xml": format_voc_annotation(("white", STORED_BOX), size=(20, 20))}) / "a.jpg")
    assert_boxes_match_pixels(load_dataset(tmp_path, size_mismatch="ignore"))


def test_rescale_rejects_swapped_sides(tmp_path):
    write_image(write_files(tmp_path, {"a.xml": format_voc_annotation(("white", STORED_BOX), size=(64, 96))}) / "a.jpg")
    with pytest.raises(InputError, match="rotated"):
        load_dataset(tmp_path, size_mismatch="rescale")


def test_gallery_applies_convention(tmp_path, monkeypatch):
    boxes = []
    monkeypatch.setattr(
        gallery, "encode_data_url", lambda image, *_, **__: boxes.append(find_white_box(np.asarray(image))) or ""
    )
    frame = load_dataset(write_coco(tmp_path / "a.json", [3, 6], "ignore"))
    Evaluator(frame).compute().save_html(tmp_path / "report.html")
    assert boxes == [list(STORED_BOX)] * 2


def test_training_run_records_explicit_convention(tmp_path):
    path = write_coco(tmp_path / "set/a.json", [1, 2, 3], "ignore")
    explicit, default = (open_splits(path, None, None, None, 0, **options) for options in ({"exif": "ignore"}, {}))
    assert_boxes_match_pixels(explicit.train.concat(explicit.validation))
    assert explicit.describe() != default.describe()
    with pytest.raises(InputError, match="exif: pass this to from_annotations"):
        open_splits(load_dataset(path), None, None, None, 0, exif="ignore")
