"""`to_webdataset` and `to_parquet`, read back by Feedframe and by the `webdataset` and `datasets` packages."""

import gzip
import io
import json
import os
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats import tar_fields
from feedframe.dataframe.output import parquet_export
from feedframe.ops import InputError, StorageError
from tests.support.dataset_files import build_coco_dataset, save_rotated_image, write_files
from tests.support.shape_datasets import KEYPOINT_NAMES, write_shape_dataset

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"

BOXES = [[[10, 5, 30, 25], [40.5, 15, 60, 35]], [], [[1, 2, 4, 6]]]
LABELS = [[1, 0], [], [1]]
FILE_NAMES = ["a.jpg", "b.png", "c.jpg"]


@pytest.fixture
def detection_frame(tmp_path):
    images = [{"id": index, "file_name": name, "width": 100, "height": 50} for index, name in enumerate(FILE_NAMES)]
    objects = [
        {"image_id": index, "category_id": label + 7, "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for index in range(3)
        for (x0, y0, x1, y1), label in zip(BOXES[index], LABELS[index], strict=True)
    ]
    dataset = build_coco_dataset({7: "cat", 8: "bär"}, *objects) | {"images": images}
    write_files(tmp_path / "coco", dict.fromkeys(FILE_NAMES) | {"instances.json": dataset})
    return DataFrame.from_coco(tmp_path / "coco/instances.json")


@pytest.fixture
def class_frame(tmp_path):
    write_files(tmp_path / "pets", {f"{name}/{index}.jpg": None for name in ("cat", "dog") for index in range(5)})
    return DataFrame.from_folder(tmp_path / "pets")


def read_files(frame):
    return [Path(path).read_bytes() for path in frame.column("path")]


def export_and_open(frame, file_format, directory, storage_options=None):
    """Return the frame of the written data, with the encoded image in the column `image`."""
    if file_format == "parquet":
        frame.to_parquet(f"{directory}/data.parquet", storage_options=storage_options)
        return DataFrame.from_parquet(f"{directory}/data.parquet", storage_options=storage_options)
    shards = frame.to_webdataset(f"{directory}/shards", shard_bytes=16384, storage_options=storage_options)
    result = DataFrame.from_webdataset(shards, storage_options=storage_options)
    return result.rename({"jpg": "image"}) if "jpg" in result.columns else result


@pytest.fixture(params=["tar", "parquet"])
def file_format(request):
    return request.param


@pytest.mark.parametrize("is_remote", [False, True])
def test_detection_dataset_is_read_back_whole(detection_frame, file_format, is_remote, tmp_path, s3_server, bucket):
    result = export_and_open(detection_frame, file_format, bucket if is_remote else tmp_path, s3_server.storage_options)
    assert result.classes == ["cat", "bär"]
    assert result.column("image") == read_files(detection_frame)
    assert [boxes.tolist() for boxes in result.column("boxes")] == BOXES
    assert [labels.tolist() for labels in result.column("labels")] == LABELS
    expected = detection_frame.read_image("path").center_crop("image", 40)
    for row, expected_row in zip(result.read_image("image").center_crop("image", 40), expected, strict=True):
        for name, value in expected_row.items():
            np.testing.assert_array_equal(row[name], value, strict=True)


def test_other_columns_are_read_back_whole(class_frame, file_format, tmp_path):
    columns = {
        "path": class_frame.column("path")[:2],
        "Caption": ["größer", ""],
        "score": [0.25, float("nan")],
        "flag": [True, False],
        "embedding": np.arange(6, dtype=np.float16).reshape(2, 3),
        "keypoints": [np.float32([[[10, 20, 2], [30, 40, 2]]]), np.float32([[[1, 2, 2], [3, 4, 0]]] * 2)],
        "masks": [np.eye(50, 100, dtype=np.uint8)[None], np.ones((2, 50, 100), np.uint8)],
        "blob": [b"\x00\xff", b"a"],
        "extra": [{"tags": ["a"]}, {"tags": []}],
        "mask_path": [tmp_path / "mask.png"] * 2,
    }
    Image.new("L", (100, 50), 3).save(tmp_path / "mask.png")
    frame = DataFrame(columns).read_image("path").with_keypoints("image", flip_pairs=[(0, 1)]).with_masks("image")
    frame = frame.read_mask("mask_path")
    result = export_and_open(frame, file_format, tmp_path).read_image("image").read_mask("mask")
    for row, expected_row in zip(result.random_flip("image", 1), frame.random_flip("image", 1), strict=True):
        for name, value in expected_row.items():
            np.testing.assert_array_equal(row[name], value, err_msg=name)


def test_polygon_masks_are_read_back_as_pixels(file_format, tmp_path):
    polygon = {"category_id": 1, "segmentation": [[40, 15, 60, 15, 60, 35, 40, 35]]}
    write_files(tmp_path, {"instances.json": build_coco_dataset({1: "cat"}, polygon), "a.jpg": None})
    result = export_and_open(DataFrame.from_coco(tmp_path / "instances.json", masks=True), file_format, tmp_path)
    expected = np.zeros((1, 50, 100), bool)
    expected[0, 15:35, 40:60] = True
    np.testing.assert_array_equal(result.read_image("image")[0]["masks"], expected, strict=True)


def test_masks_of_different_sizes_are_stored_compressed(file_format, tmp_path):
    masks = [np.zeros(shape, bool) for shape in ((2, 300, 400), (0, 200, 300), (1, 400, 200))]
    masks[0][1, 10:50, 20:90] = masks[2][0, 300:, 150:] = True
    for index, mask in enumerate(masks):
        Image.new("RGB", mask.shape[:0:-1]).save(tmp_path / f"{index}.png")
    frame = DataFrame({"path": [tmp_path / f"{index}.png" for index in range(3)], "masks": masks})
    (directory := tmp_path / "output").mkdir()
    result = export_and_open(frame.read_image("path").with_masks("image"), file_format, directory)
    for actual, expected in zip(result.column("masks"), masks, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert sum(path.stat().st_size for path in directory.rglob("*.*")) < 30_000


def test_each_keypoint_column_keeps_its_pairs(class_frame, file_format, tmp_path):
    points = np.float32([[[[10, 20], [30, 40], [5, 5]]]])
    frame = DataFrame({"path": class_frame.column("path")[:1], "body": points, "face": points}).read_image("path")
    frame = frame.with_keypoints("image", "body", flip_pairs=[(0, 1)], skeleton=[(0, 2)])
    frame = frame.with_keypoints("image", "face", flip_pairs=[(1, 2)])
    result = export_and_open(frame, file_format, tmp_path).read_image("image")
    row = result.random_flip("image", 1)[0]
    assert row["body"].tolist() == [[[70, 40], [90, 20], [95, 5]]]
    assert row["face"].tolist() == [[[90, 20], [95, 5], [70, 40]]]
    assert [result.plan.columns[name].skeleton for name in ("body", "face")] == [((0, 2),), ()]


def test_keypoints_keep_their_shape_in_rows_without_objects(class_frame, file_format, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_export, "ROW_GROUP_BYTES", 1)
    keypoints = [np.ones((count, 5, 3), np.float32) for count in (0, 2, 0)]
    frame = DataFrame({"path": class_frame.column("path")[:3], "keypoints": keypoints}).read_image("path")
    result = export_and_open(frame.with_keypoints("image"), file_format, tmp_path)
    assert [result[row]["keypoints"].shape for row in range(3)] == [(0, 5, 3), (2, 5, 3), (0, 5, 3)]


@pytest.mark.parametrize("corrupt_rows", [[0, 4, 9], range(9)])
def test_skipped_rows_are_omitted(class_frame, file_format, corrupt_rows, tmp_path, caplog):
    paths = class_frame.column("path")
    for row in corrupt_rows:
        Path(paths[row]).write_bytes(b"corrupt")
    frame = class_frame.options(on_error="skip")
    result = export_and_open(frame, file_format, tmp_path)
    assert result.column("path") == [path for row, path in enumerate(paths) if row not in corrupt_rows]
    assert caplog.text.count("was omitted") == len(corrupt_rows)
    with pytest.raises(InputError, match="all 1 rows failed"):
        export_and_open(frame.take(1), file_format, tmp_path / "empty")


def test_exif_convention_is_preserved(file_format, tmp_path):
    write_files(tmp_path, {"instances.json": build_coco_dataset({1: "cat"}, {"category_id": 1})})
    save_rotated_image(tmp_path / "a.jpg")  # The declared size ignores the orientation.
    result = export_and_open(DataFrame.from_coco(tmp_path / "instances.json"), file_format, tmp_path)
    assert result.read_image("image")[0]["image"].shape == (50, 100, 3)
    upright = DataFrame({"path": [tmp_path / "a.jpg"]})
    mixed = upright.concat(DataFrame.from_coco(tmp_path / "instances.json").select("path"))
    with pytest.raises(InputError, match=r"a\.jpg.*one EXIF convention"):
        export_and_open(mixed, file_format, tmp_path / "mixed")


def test_formats_convert_into_each_other(class_frame, tmp_path):
    shards = DataFrame.from_webdataset(class_frame.shuffle().to_webdataset(tmp_path / "first"))
    shards.to_parquet(tmp_path / "data.parquet")
    result = DataFrame.from_webdataset(DataFrame.from_parquet(tmp_path / "data.parquet").to_webdataset(tmp_path / "b"))
    assert (sorted(result.columns), result.classes) == (["cls", "jpg", "key", "path"], ["cat", "dog"])
    assert result.column("jpg") == read_files(result)
    assert [result.classes[label] for label in result.column("cls")] == [
        Path(row["path"]).parent.name for row in result
    ]


def test_remote_images_are_written_without_credentials(class_frame, file_format, s3_server, bucket, tmp_path):
    s3_server.put_object(f"{bucket}/a.jpg", content := read_files(class_frame)[0])
    frame = DataFrame({"url": [url := s3_server.get_http_url(f"{bucket}/a.jpg?signature=dummy")]})
    row = export_and_open(frame.read_image("url", allow_urls=s3_server.endpoint), file_format, tmp_path)[0]
    assert (row["image"], row["url"]) == (content, url.partition("?")[0])
    listed = DataFrame.from_folder(bucket, storage_options=s3_server.storage_options)
    assert export_and_open(listed, file_format, tmp_path / "listed").column("image") == [content]


def test_webdataset_package_reads_shards(class_frame, detection_frame, tmp_path):
    import webdataset

    shards = class_frame.to_webdataset(tmp_path / "classes", shard_bytes=10_000)
    assert len(shards) > 2
    assert all(Path(shard).stat().st_size <= 10_000 for shard in shards)
    samples = list(webdataset.WebDataset(shards, shardshuffle=False))
    assert [sample["jpg"] for sample in samples] == read_files(class_frame)
    assert [sample["cls"] for sample in samples] == [b"0"] * 5 + [b"1"] * 5
    shards = detection_frame.to_webdataset(tmp_path / "boxes")
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("pil"))
    assert [(sample["jpg"].size, sample["boxes.npy"].tolist()) for sample in samples] == [((100, 50), b) for b in BOXES]
    with tarfile.open(shards[0]) as archive:
        assert json.load(archive.extractfile("__feedframe__"))["version"] == 1


def test_other_packages_read_compressed_masks(class_frame, tmp_path):
    import datasets
    import webdataset

    masks = np.eye(50, 100, dtype=bool)[None]
    frame = DataFrame({"path": class_frame.column("path")[:1], "masks": [masks]}).read_image("path").with_masks("image")
    shards = frame.to_webdataset(tmp_path / "shards")
    (sample,) = webdataset.WebDataset(shards, shardshuffle=False).decode("pil")
    np.testing.assert_array_equal(sample["masks.npy.gz"], masks, strict=True)
    dataset = datasets.load_dataset("webdataset", data_files=shards, split="train", cache_dir=str(tmp_path / "cache"))
    assert dataset[0]["masks.npy.gz"] == masks.tolist()
    frame.to_parquet(tmp_path / "data.parquet")
    content = pq.read_table(tmp_path / "data.parquet")["masks"][0].as_py()
    np.testing.assert_array_equal(np.load(io.BytesIO(gzip.decompress(content))), masks, strict=True)


def test_invalid_compressed_array_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_fields, "MAX_MEMBER_BYTES", 1000)
    content = tar_fields.encode_compressed_array(np.zeros(10))
    contents = [b"invalid", content[:-4], tar_fields.encode_compressed_array(np.zeros(1000))]
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for index, content in enumerate(contents):
            member = tarfile.TarInfo(f"{index}.npy.gz")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    frame = DataFrame.from_webdataset(tmp_path / "a.tar")
    for index, cause in enumerate(["header", "truncated", "limit"]):
        with pytest.raises(InputError, match=rf"a\.tar: the sample '{index}' has an invalid field 'npy\.gz'.*{cause}"):
            frame[index]


def test_datasets_package_reads_both_formats(class_frame, detection_frame, tmp_path):
    import datasets

    def load_dataset(builder, files):
        return datasets.load_dataset(builder, data_files=files, split="train", cache_dir=str(tmp_path / "cache"))

    detection_frame.to_parquet(path := str(tmp_path / "boxes.parquet"))
    dataset = load_dataset("parquet", path)
    assert dataset.features["labels"].feature.names == ["cat", "bär"]
    assert [(row["image"].format, row["image"].size) for row in dataset][:2] == [
        ("JPEG", (100, 50)),
        ("PNG", (100, 50)),
    ]
    assert (list(dataset["boxes"]), list(dataset["labels"])) == (BOXES, LABELS)
    assert json.loads(pq.read_schema(path).metadata[b"feedframe"])["version"] == 1
    class_frame.to_parquet(path := str(tmp_path / "classes.parquet"))
    assert load_dataset("parquet", path).features["label"].names == ["cat", "dog"]
    dataset = load_dataset("webdataset", detection_frame.to_webdataset(tmp_path / "shards"))
    assert [(row["jpg"].size, row["boxes.npy"]) for row in dataset] == [((100, 50), boxes) for boxes in BOXES]


@pytest.mark.parametrize("is_remote", [False, True])
def test_existing_output_is_not_overwritten(class_frame, file_format, is_remote, tmp_path, s3_server, bucket):
    arguments = file_format, bucket if is_remote else tmp_path, s3_server.storage_options
    result = export_and_open(class_frame, *arguments)
    with pytest.raises(InputError, match=r"(not empty|exists); delete it"):
        export_and_open(class_frame.take(1), *arguments)
    assert result.column("image") == read_files(class_frame)


def test_failed_export_leaves_no_files(class_frame, file_format, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_export, "ROW_GROUP_BYTES", 1)
    Path(class_frame.column("path")[-1]).write_text("corrupt")
    with pytest.raises(InputError, match=r"dog/4\.jpg.*not an image"):
        export_and_open(class_frame, file_format, tmp_path / "output")
    assert [path for path in (tmp_path / "output").rglob("*") if path.is_file()] == []


def test_failed_upload_is_removed_or_marked_incomplete(class_frame, s3_server, bucket):
    options = s3_server.storage_options | {"max_retries": 1}
    s3_server.inject_fault("unavailable", path="shard-000001", method="PUT")
    with pytest.raises(StorageError, match=r"shard-000001\.tar: the request failed"):
        export_and_open(class_frame, "tar", bucket, options)
    assert s3_server.list_keys(bucket) == []
    for method in ("POST", "DELETE"):
        s3_server.inject_fault("deny", method=method)
    with pytest.raises(StorageError, match=r"shard-000001\.tar: the request failed"):
        export_and_open(class_frame, "tar", bucket, options)
    with pytest.raises(InputError, match="not finished"):
        DataFrame.from_webdataset(f"{bucket}/shards/*.tar", storage_options=options)


@pytest.mark.parametrize(
    ("change_frame", "message"),
    [
        (lambda frame: frame.batch(2), "before batch"),
        (lambda frame: frame.take(0), "the frame is empty"),
        (lambda frame: frame.read_image("path").resize("image", 8), "changed or produced 'image'"),
        (lambda frame: frame.map(lambda _: object(), "path", into="other"), "'other'"),
        (lambda frame: frame.map(lambda label: label or "text", "label", into="other"), "'other'"),
    ],
)
def test_unsupported_frame_is_rejected(class_frame, file_format, tmp_path, monkeypatch, change_frame, message):
    monkeypatch.setattr(parquet_export, "ROW_GROUP_BYTES", 1)
    with pytest.raises(InputError, match=message):
        export_and_open(change_frame(class_frame), file_format, tmp_path)


@pytest.mark.parametrize("keys", [["a.b"], ["../a"], ["/a"], ["a", "a"], [1]])
def test_invalid_key_is_rejected(keys, tmp_path):
    with pytest.raises(InputError, match="rename or drop the column 'key'"):
        DataFrame({"key": keys, "txt": ["text"] * len(keys)}).to_webdataset(tmp_path)


def test_memory_does_not_grow_with_row_count(file_format, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_export, "ROW_GROUP_BYTES", 1 << 20)
    Image.new("RGB", (256, 256)).save(buffer := io.BytesIO(), "BMP")
    (tmp_path / "a.bmp").write_bytes(buffer.getvalue())
    frame = DataFrame({"path": [tmp_path / "a.bmp"] * 320}).options(workers=0)  # 63 MB
    tracemalloc.start()
    try:
        frame.to_parquet(tmp_path / "data") if file_format == "parquet" else frame.to_webdataset(tmp_path / "data")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_keypoint_names_are_preserved(file_format, tmp_path):
    write_shape_dataset(tmp_path / "coco")
    frame = DataFrame.from_annotations(tmp_path / "coco", keypoints=True)
    result = export_and_open(frame, file_format, tmp_path)
    assert result.keypoint_schema == frame.keypoint_schema
    result.to_coco(tmp_path / "exported.json")
    categories = json.loads((tmp_path / "exported.json").read_text())["categories"]
    assert [category["keypoints"] for category in categories] == [KEYPOINT_NAMES] * 2
