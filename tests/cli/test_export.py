from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from torchvision.datasets import VOCDetection

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats import list_splits
from tests.support.dataset_files import (
    ROW,
    format_voc_annotation,
    read_directory_contents,
    save_rotated_image,
    write_files,
    write_yolo_dataset,
)


def read_objects(path, split):
    frame = DataFrame.from_annotations(path, split)
    rows = sorted(frame, key=lambda row: Path(row["path"]).name)
    names = [frame.classes[label] for row in rows for label in row["labels"]]
    return [Path(row["path"]).read_bytes() for row in rows], names, np.concatenate([row["boxes"] for row in rows])


@pytest.mark.parametrize("output_format", ["coco", "yolo", "voc"])
@pytest.mark.parametrize("name", ["roboflow_yolo_rubiks", "roboflow_coco_chess", "csv_raccoon"])
def test_export_preserves_all_splits_and_can_be_moved(run_cli, data, name, output_format):
    source = data / "datasets" / name
    assert run_cli("export", source, "out", "--format", output_format).status == 0
    output = Path("out").rename("moved")
    for split, output_split in zip(list_splits(source), list_splits(output), strict=True):
        expected, actual = read_objects(source, split), read_objects(output, output_split)
        assert actual[:2] == expected[:2]
        np.testing.assert_allclose(actual[2], expected[2], atol=1e-3)


def test_export_states_whether_it_omits_masks(run_cli, tmp_path):
    source = write_yolo_dataset(tmp_path / "set", "0 0.1 0.1 0.5 0.1 0.3 0.6\n")
    assert "boxes only" in run_cli("export", source, "boxes", "--format", "coco").stdout
    status, stdout, _ = run_cli("export", source, "masks", "--format", "coco", "--masks")
    assert status == 0 and "boxes only" not in stdout


def test_voc_export_is_read_by_torchvision(run_cli, tmp_path):
    files = {"data.yaml": "train: images\nval: val\nnames: [a, b<]", "val/a.jpg": None, "val/a.txt": ROW * 2}
    source = write_yolo_dataset(tmp_path / "set", "1 0.5 0.5 0.2 0.2\n", **files)
    assert run_cli("export", source, "VOCdevkit/VOC2012", "--format", "voc", "--link-images").status == 0
    (image, target), (_, val_target) = (VOCDetection(tmp_path, image_set=split)[0] for split in ("train", "val"))
    (actual,) = target["annotation"]["object"]
    assert (image.size, actual["name"], len(val_target["annotation"]["object"])) == ((100, 50), "b<", 2)
    assert actual["bndbox"] == {"xmin": "40", "ymin": "20", "xmax": "60", "ymax": "30"}
    assert Path("VOCdevkit/VOC2012/JPEGImages/val_a.jpg").is_symlink()


def test_coco_export_maps_classes_and_preserves_masks(run_cli, data):
    source = data / "coco/instances_val2017.json"
    options = "--masks", "--link-images", "--rename-class", "bus=car", "--drop-class", "person"
    assert "val2017 (310 images)" in run_cli("export", source, "out", "--format", "coco", *options).stdout
    expected, actual = COCO(source), COCO("out/annotations/instances_val2017.json")
    assert len(actual.anns) == len(expected.anns) - len(expected.getAnnIds(catIds=1))

    def count_pixels(dataset, ids):
        return sum(int(dataset.annToMask(record).sum()) for record in dataset.loadAnns(dataset.getAnnIds(catIds=ids)))

    assert count_pixels(actual, [3]) == count_pixels(expected, [3, 6])


@pytest.mark.parametrize("output_format", ["coco", "voc"])
def test_ignored_orientation_is_removed_from_images(run_cli, tmp_path, output_format):
    source = write_files(
        tmp_path / "set", {"a.xml": format_voc_annotation(("cat", (1, 2, 30, 20), "<difficult>1</difficult>"))}
    )
    save_rotated_image(source / "a.jpg")
    run_cli("export", source, "out", "--format", output_format, "--exif", "ignore", "--size-mismatch", "ignore")
    expected = DataFrame.from_annotations(source, exif="ignore", size_mismatch="ignore").read_image("path")[0]
    actual = DataFrame.from_annotations("out", crowd=True).read_image("path")[0]
    np.testing.assert_array_equal(actual["image"], expected["image"])
    assert (actual["boxes"].tolist(), actual["crowd"].tolist()) == ([[1, 2, 30, 20]], [True])


@pytest.mark.parametrize("output_format", ["coco", "yolo", "voc"])
def test_failed_export_removes_its_files(get_cli_error, tmp_path, output_format):
    files = {"data.yaml": "train: images\nval: val.txt\nnames: [a, b]", "val.txt": "val/b.jpg"}
    source = write_yolo_dataset(tmp_path / "set", **files)
    Path("empty").mkdir()
    for output in ("new", "empty"):
        assert "b.jpg" in get_cli_error("export", source, output, "--format", output_format)
    assert not Path("new").exists() and not any(Path("empty").iterdir())


def test_invalid_export_changes_nothing(get_cli_error, tmp_path):
    source = write_yolo_dataset(tmp_path / "set")
    contents = read_directory_contents(tmp_path)
    assert "new or empty directory" in get_cli_error("export", source, ".", "--format", "coco")
    assert "choose a directory outside" in get_cli_error("export", source, source / "out", "--format", "coco")
    assert "stores only boxes" in get_cli_error("export", source, "out", "--format", "voc", "--masks")
    assert "has only boxes" in get_cli_error("export", source, "out", "--format", "coco", "--masks")
    assert "no class 'x'" in get_cli_error("export", source, "out", "--format", "coco", "--drop-class", "x")
    assert read_directory_contents(tmp_path) == contents
