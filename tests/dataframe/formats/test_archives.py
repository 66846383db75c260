"""Datasets inside .zip files."""

import shutil
import stat
import zipfile
from pathlib import Path

import pytest

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats import archives, list_splits
from feedframe.ops.errors import InputError
from tests.support.dataset_files import (
    BOX,
    build_coco_dataset,
    format_voc_annotation,
    get_boxes,
    read_directory_contents,
    write_files,
    write_yolo_dataset,
    write_zip,
)

load_dataset = DataFrame.from_annotations


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDFRAME_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("name", ["roboflow_yolo_rubiks", "roboflow_coco_chess", "csv_raccoon"])
@pytest.mark.parametrize("has_wrapper", [False, True])
def test_zip_rows_equal_directory_rows(data, tmp_path, name, has_wrapper):
    directory = data / "datasets" / name
    location = (directory.parent, name) if has_wrapper else (directory,)
    archive = Path(shutil.make_archive(tmp_path / "downloads/export", "zip", *location))
    initial_contents = read_directory_contents(archive.parent)
    assert list_splits(archive) == list_splits(directory)
    actual, expected = load_dataset(archive, "test"), load_dataset(directory, "test")
    assert (actual.classes, get_boxes(actual)) == (expected.classes, get_boxes(expected))
    assert Path(actual[0]["path"]).read_bytes() == Path(expected[0]["path"]).read_bytes()
    assert read_directory_contents(archive.parent) == initial_contents


def test_zip_is_extracted_once_per_content(tmp_path, cache_directory):
    archive = write_zip(tmp_path / "a.zip", {"a.xml": format_voc_annotation(("cat", BOX))})
    assert load_dataset(archive).classes == ["cat"]
    initial_contents = read_directory_contents(cache_directory)
    assert load_dataset(archive).classes == ["cat"]
    assert read_directory_contents(cache_directory) == initial_contents
    assert load_dataset(write_zip(archive, {"a.xml": format_voc_annotation(("dog", BOX))})).classes == ["dog"]


@pytest.mark.parametrize("open_file", [load_dataset, DataFrame.from_coco])
def test_path_into_a_zip_with_images_in_another_zip(tmp_path, open_file):
    write_files(
        tmp_path, {"first/labels/a.json": build_coco_dataset({1: "cat"}, {"category_id": 1}), "second/val/a.jpg": None}
    )
    for name in ("first", "second"):
        shutil.make_archive(tmp_path / name, "zip", tmp_path / name)
    frame = open_file(tmp_path / "first.zip/labels/a.json", images=tmp_path / "second.zip/val")
    assert frame.read_image("path")[0]["image"].shape == (50, 100, 3)


def test_yaml_in_a_zip_reads_the_zipped_images(tmp_path, cache_directory):
    root = write_yolo_dataset(tmp_path / "source", **{"data.yaml": f"path: {tmp_path}/source\ntrain: images\nnc: 2"})
    assert Path(load_dataset(shutil.make_archive(root, "zip", root))[0]["path"]).is_relative_to(cache_directory)


def test_windows_separators_and_macos_metadata_are_handled(tmp_path):
    image = (write_files(tmp_path, {"a.jpg": None}) / "a.jpg").read_bytes()
    members = {
        "labels\\a.xml": format_voc_annotation(("cat", BOX)),
        "images\\a.jpg": image,
        "__MACOSX/labels/._a.xml": b"\0",
    }
    assert Path(load_dataset(write_zip(tmp_path / "a.zip", members))[0]["path"]).read_bytes() == image


@pytest.mark.parametrize("name", ["../a.xml", "x/../../a.xml", "..\\a.xml", "{}/a.xml", "C:a.xml"])
def test_member_outside_the_archive_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match=r"a\.zip: .*outside the archive"):
        load_dataset(write_zip(tmp_path / "a.zip", {name.format(tmp_path): format_voc_annotation()}))
    assert not list(tmp_path.rglob("*.xml"))


def test_symbolic_link_member_is_rejected(tmp_path):
    link = zipfile.ZipInfo("images")
    link.external_attr = stat.S_IFLNK << 16
    with pytest.raises(InputError, match="symbolic link"):
        load_dataset(write_zip(tmp_path / "a.zip", {link: str(tmp_path)}))


@pytest.mark.parametrize(
    ("constant", "cause"), [("_RATIO_EXEMPT_BYTES", "limit of 100 times"), ("MAX_MEMBER_COUNT", "2 members")]
)
def test_oversized_archive_is_rejected_before_extraction(tmp_path, monkeypatch, constant, cause):
    monkeypatch.setattr(archives, constant, 1)
    with pytest.raises(InputError, match=cause):
        load_dataset(write_zip(tmp_path / "a.zip", {"a.xml": format_voc_annotation(), "b.xml": bytes(1 << 20)}))
    assert not list(tmp_path.rglob("*.xml"))


def test_corrupt_archive_leaves_no_partial_copy(tmp_path, cache_directory):
    members = {"a.xml": format_voc_annotation(("cat", BOX)), "b.xml": format_voc_annotation(("dog", BOX))}
    archive = write_zip(tmp_path / "a.zip", members, zipfile.ZIP_STORED)
    for content in (archive.read_bytes().replace(b"dog", b"cow"), archive.read_bytes()[:-30]):
        archive.write_bytes(content)
        with pytest.raises(InputError, match=r"a\.zip: not a valid zip"):
            load_dataset(archive)
        assert not list(cache_directory.glob("datasets/*"))
