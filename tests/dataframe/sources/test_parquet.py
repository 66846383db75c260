"""The lazy `from_parquet`, on files that `datasets` and Arrow write."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats.parquet_index import build_index
from feedframe.ops.errors import InputError
from feedframe.ops.io.storage import Storage
from tests.support.shard_files import create_payload, encode_image, index_directory  # noqa: F401

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"


@pytest.fixture
def read_ranges(monkeypatch):
    ranges, read_buffer = [], Storage.read_buffer

    def record_range(storage, info, start, stop):
        ranges.append(range(start, stop))
        return read_buffer(storage, info, start, stop)

    monkeypatch.setattr(Storage, "read_buffer", record_range)
    return ranges


def test_images_and_class_names_match_the_datasets_package(tmp_path):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])})
    rows = [{"image": {"bytes": encode_image(10 * row), "path": f"{row}.png"}, "label": row % 2} for row in range(10)]
    dataset = datasets.Dataset.from_list(rows, features)
    for index in range(2):
        dataset.shard(2, index).to_parquet(tmp_path / f"train-{index:05}-of-00002.parquet", batch_size=2)
    frame = DataFrame.from_parquet(tmp_path / "train-*.parquet").read_image("image")
    assert frame.classes == ["cat", "dog"]
    for row, expected in zip(frame, dataset, strict=True):
        np.testing.assert_equal(dict(row), {"image": np.asarray(expected["image"]), "label": expected["label"]})


@pytest.mark.parametrize("is_list_of_structs", [False, True])
def test_detection_objects_become_boxes_that_follow_the_image(tmp_path, is_list_of_structs):
    import datasets

    fields = {
        "id": datasets.Value("int64"),
        "bbox": datasets.List(datasets.Value("float32"), length=4),
        "category": datasets.ClassLabel(names=["mask", "glove"]),
    }
    objects = [[{"id": 7, "bbox": [1, 2, 3, 4], "category": 1}, {"id": 8, "bbox": [0, 0, 12, 8], "category": 0}], []]
    feature = datasets.List(fields)
    if not is_list_of_structs:
        feature = {name: datasets.List(field) for name, field in fields.items()}
        objects = [{name: [item[name] for item in items] for name in fields} for items in objects]
    features = datasets.Features({"id": datasets.Value("int64"), "image": datasets.Image(), "objects": feature})
    columns = {"id": [0, 1], "image": [{"bytes": encode_image(0), "path": None}] * 2, "objects": objects}
    datasets.Dataset.from_dict(columns, features).to_parquet(path := tmp_path / "a.parquet", batch_size=1)
    assert DataFrame.from_parquet(path).column("objects") == objects

    frame = DataFrame.from_parquet(path, box_format="xywh")
    assert (frame.classes, frame.columns) == (["mask", "glove"], ["id", "image", "objects.id", "boxes", "labels"])
    (batch,) = frame.read_image("image").resize("image", (16, 24)).batch(2)
    assert batch["boxes"][0].tolist() == [[2, 4, 8, 12], [0, 0, 24, 16]] and batch["boxes"][1].shape == (0, 4)
    assert (batch["labels"][0].tolist(), batch["objects.id"][0].tolist()) == ([1, 0], [7, 8])
    assert DataFrame.from_parquet(path, box_format="xyxy")[0]["boxes"][0].tolist() == [1, 2, 3, 4]
    with pytest.raises(InputError, match="box_format= needs a column 'objects'"):
        DataFrame.from_parquet(path, "image", box_format="xywh")


def test_only_the_required_row_groups_and_columns_are_read(tmp_path, read_ranges):
    payloads = [create_payload(row, 10_000) for row in range(100)]
    pq.write_table(pa.table({"id": range(100), "data": payloads}), path := tmp_path / "a.parquet", row_group_size=10)
    frame = DataFrame.from_parquet(path)
    assert sum(map(len, read_ranges)) < 70_000
    read_ranges.clear()
    assert frame.column("id").tolist() == list(range(100))
    assert sum(map(len, read_ranges)) < 2_000
    read_ranges.clear()
    assert [frame[row]["data"] for row in (41, 45, 42)] == [payloads[41], payloads[45], payloads[42]]
    assert len(read_ranges) == 1 and 100_000 < len(read_ranges[0]) < 101_000


def test_values_match_those_of_the_whole_table(tmp_path):
    columns = {
        "count": [1, None, 3, 4, 5],
        "score": [0.5, None, 1.5, 2.0, None],
        "name": pa.array(["a", "b", None, "a", "é"]).dictionary_encode(),
        "tokens": [[1, 2], [], None, [3], [4, 5, 6]],
        "vector": pa.array([[row, 1.0] for row in range(5)], pa.list_(pa.float32(), 2)),
        "a.b": [{"c": row} for row in range(5)],
        "a": [{"b": -row} for row in range(5)],
    }
    pq.write_table(table := pa.table(columns), path := tmp_path / "a.parquet", row_group_size=2)
    actual, expected = DataFrame.from_parquet(path).shuffle(), DataFrame.from_arrow(table).shuffle()
    np.testing.assert_equal(list(map(dict, actual)), list(map(dict, expected)))


def test_column_types_are_promoted_across_files_and_empty_files_are_allowed(tmp_path):
    for index, values in enumerate([pa.array([1], pa.int32()), pa.array([], pa.int32()), pa.array([2.5])]):
        pq.write_table(pa.table({"x": values}), tmp_path / f"{index}.parquet")
    values = DataFrame.from_parquet(tmp_path / "{0..2}.parquet").column("x")
    assert (values.tolist(), values.dtype) == ([1, 2.5], np.float64)
    assert list(DataFrame.from_parquet(tmp_path / "1.parquet")) == []


def test_glob_keeps_partitions_and_does_not_merge_splits(tmp_path):
    for name in ("year=2024/train.parquet", "year=2025/train.parquet", "year=2025/test.parquet"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"x": [1]}), tmp_path / name)
    assert DataFrame.from_parquet(tmp_path / "*/train.parquet").column("year").tolist() == [2024, 2025]
    with pytest.raises(InputError, match="test, train: pass split="):
        DataFrame.from_parquet(tmp_path / "*/*.parquet")


def test_truncated_corrupt_and_changed_files_are_named(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": range(100)}), path, row_group_size=50, write_page_checksum=True)
    content, offset = path.read_bytes(), pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset + 60
    opened = DataFrame.from_parquet(path)
    path.write_bytes(content[:-100])
    with pytest.raises(InputError, match=r"a\.parquet: the Parquet file is truncated"):
        DataFrame.from_parquet(path)
    with pytest.raises(OSError, match=r"a\.parquet: the object was changed"):
        list(opened.options(on_error="skip"))
    path.write_bytes(content[:offset] + b"????" + content[offset + 4 :])
    frame = DataFrame.from_parquet(path)
    assert frame[49]["x"] == 49
    with pytest.raises(InputError, match=r"a\.parquet: column 'x' of row group 1 is corrupt"):
        list(frame)
    path.write_bytes(content[:-8] + (1 << 30).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(InputError, match="footer of 1,073,741,832 bytes exceeds"):
        DataFrame.from_parquet(path)


def test_no_corrupt_footer_byte_aborts_the_process(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"a": [1, None, 3], "b": [[1], [2, 3], []]}), path, store_schema=False)
    content = path.read_bytes()
    footer_start, messages = len(content) - 8 - int.from_bytes(content[-8:-4], "little"), []
    for offset in range(footer_start, len(content) - 8):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 2]) + content[offset + 1 :])
        try:
            build_index(Storage(), Storage().get_info(str(path)))
        except InputError as error:
            messages.append(str(error))
    assert any("histogram size mismatch" in message for message in messages)
    assert any("has two types" in message for message in messages)
