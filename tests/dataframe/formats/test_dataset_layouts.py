"""Directory layouts and file names of datasets, and cleanup after a failed export."""

import sys

import pytest

from feedframe.dataframe import DataFrame
from feedframe.ops.errors import InputError
from tests.support.dataset_files import BOX, build_coco_dataset, format_voc_annotation, write_files, write_yolo_dataset

load_dataset = DataFrame.from_annotations
HEADER = "file,class,xmin,ymin,xmax,ymax\n"


def test_csv_without_box_columns_is_not_a_split(tmp_path):
    files = {"train.csv": f"{HEADER}a.jpg,cat,40,15,60,35", "test.csv": "file\nb.jpg", "a.jpg": None}
    assert load_dataset(write_files(tmp_path, files) / "train.csv")[0]["boxes"].tolist() == [BOX]


@pytest.mark.parametrize(("rows", "cause"), [("", "no rows"), ("a.jpg,cat,1,,3,4", "line 2: .* empty")])
def test_incomplete_csv_is_rejected(tmp_path, rows, cause):
    with pytest.raises(InputError, match=rf"boxes\.csv.*{cause}"):
        load_dataset(write_files(tmp_path, {"boxes.csv": HEADER + rows}))


def test_nfc_file_name_resolves_to_nfd_image(tmp_path):
    files = {"boxes.csv": f"{HEADER}caf\u00e9.jpg,cat,40,15,60,35", "cafe\u0301.jpg": None}
    assert load_dataset(write_files(tmp_path, files)).read_image("path")[0]["image"].shape == (50, 100, 3)


def test_duplicate_frame_names_resolve_per_video_directory(tmp_path):
    for video in ("one", "two"):
        write_files(
            tmp_path,
            {f"Annotations/{video}/a.xml": format_voc_annotation(("cat", BOX)), f"JPEGImages/{video}/a.jpg": None},
        )
    assert load_dataset(tmp_path).column("image_id") == ["one/a.jpg", "two/a.jpg"]


def test_file_name_with_nul_raises_input_error(tmp_path):
    content = build_coco_dataset({1: "cat"}) | {"images": [{"id": 1, "file_name": "a\0.jpg"}]}
    with pytest.raises(InputError, match="NUL"):
        load_dataset(write_files(tmp_path, {"set.json": content})).read_image("path")[0]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows non-UTF-8 file names")
def test_non_utf8_path_is_reported(tmp_path):
    with pytest.raises(InputError, match=r"caf.udce9\.jpg.*rename"):
        load_dataset(write_yolo_dataset(tmp_path, **{"images/caf\udce9.jpg": None}))


def test_failed_yolo_export_can_be_retried(tmp_path, monkeypatch):
    frame = load_dataset(write_files(tmp_path / "set", {"a.xml": format_voc_annotation(("cat", BOX)), "a.jpg": None}))

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("shutil.copyfileobj", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            frame.to_yolo(tmp_path / "out")
    frame.to_yolo(tmp_path / "out")
    assert load_dataset(tmp_path / "out")[0]["boxes"].round(3).tolist() == [BOX]
