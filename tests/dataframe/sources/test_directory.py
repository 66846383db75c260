"""`from_folder` and `from_parquet` on directories with splits, partitions and unrelated files."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError
from tests.support.dataset_files import write_files


def write_images(root, *names):
    return write_files(root, dict.fromkeys(names))


def get_labels(frame):
    return {Path(row["path"]).stem: frame.classes[row["label"]] for row in frame}


def write_parquet_files(root, *names):
    """File `i` holds one row, with `id` equal to `i`."""
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"id": [index]}), root / name)
    return root


def read_ids(*arguments, **options):
    return DataFrame.from_parquet(*arguments, **options).column("id").tolist()


def test_unlabeled_root_image_is_skipped(tmp_path, caplog):
    write_images(tmp_path, "cat/a.jpg", "dog/b.jpg", "predictions.jpg")
    assert get_labels(DataFrame.from_folder(tmp_path)) == {"a": "cat", "b": "dog"}
    assert "predictions.jpg" in caplog.text


@pytest.mark.parametrize("other_split", ["dev", "eval", "extra"])
def test_sibling_of_train_directory_is_a_split(tmp_path, other_split):
    write_images(tmp_path, "train/cat/a.jpg", "train/dog/b.jpg", f"{other_split}/dog/c.jpg")
    with pytest.raises(InputError, match="pass split="):
        DataFrame.from_folder(tmp_path)
    assert DataFrame.from_folder(tmp_path, split=other_split).column("label").tolist() == [1]


def test_repeated_split_directory_is_not_a_class(tmp_path):
    write_images(tmp_path, "seg_train/seg_train/cat/a.jpg", "seg_train/seg_train/dog/b.jpg")
    write_images(tmp_path, "seg_test/seg_test/dog/c.jpg")
    assert get_labels(DataFrame.from_folder(tmp_path, split="train")) == {"a": "cat", "b": "dog"}
    assert DataFrame.from_folder(tmp_path, split="test").column("label").tolist() == [1]


def test_many_root_images_require_labels_or_classes_argument(tmp_path):
    write_images(tmp_path, "cat/a.jpg", "dog/b.jpg", "c.jpg", "d.jpg")
    with pytest.raises(InputError, match=r"2 of 4 images.*labels=False.*classes="):
        DataFrame.from_folder(tmp_path)
    unlabeled = DataFrame.from_folder(tmp_path, labels=False)
    assert (unlabeled.columns, len(unlabeled)) == (["path"], 4)
    assert DataFrame.from_folder(tmp_path, ["dog", "cat"]).column("label").tolist() == [1, 0]


def test_root_images_with_one_subdirectory_are_unlabeled(tmp_path):
    frame = DataFrame.from_folder(write_images(tmp_path, "a.jpg", "more/b.jpg"))
    assert (frame.columns, len(frame)) == (["path"], 2)


@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("Training", "valid"), ("seg_train", "seg_val")])
def test_split_directories_share_the_training_labels(tmp_path, train, val):
    write_images(tmp_path, f"{train}/cat/a.jpg", f"{train}/dog/b.jpg", f"{val}/dog/c.jpg", "test/d.jpg")
    with pytest.raises(InputError, match=rf"{train}.*split="):
        DataFrame.from_folder(tmp_path)
    assert get_labels(DataFrame.from_folder(tmp_path, split="train")) == {"a": "cat", "b": "dog"}
    validation = DataFrame.from_folder(tmp_path, split="validation")
    assert (validation.classes, validation.column("label").tolist()) == (["cat", "dog"], [1])
    assert DataFrame.from_folder(tmp_path, split="test").columns == ["path"]
    with pytest.raises(InputError, match=r"split must be one of .*'dev'"):
        DataFrame.from_folder(tmp_path, split="dev")


def test_classes_may_have_the_names_of_splits(tmp_path):
    vehicles = write_images(tmp_path / "vehicles", "car/a.jpg", "train/b.jpg")
    assert DataFrame.from_folder(vehicles).classes == ["car", "train"]
    domains = write_images(tmp_path / "domains", "test/a.jpg", "train/b.jpg")
    assert get_labels(DataFrame.from_folder(domains, ["train", "test"])) == {"a": "test", "b": "train"}


def test_hive_partitions_match_pyarrow(tmp_path):
    table = pa.table({"id": [1, 2, 3], "split": ["train", "train", "test"], "year": [2024, 2025, 2024]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["split", "year"])
    shutil.copytree(tmp_path / "split=train", tmp_path / "_temporary/0/split=train")
    expected = pq.read_table(tmp_path).to_pylist()
    (tmp_path / "README.md").write_text("A dataset card.")
    (tmp_path / "LICENSE").write_text("MIT")
    assert [dict(row) for row in DataFrame.from_parquet(tmp_path)] == expected
    assert read_ids(tmp_path, split="train") == [1, 2]
    assert DataFrame.from_parquet(tmp_path, "year").column("year").tolist() == [2024, 2024, 2025]


def test_partition_values_keep_zeros_escapes_and_nulls(tmp_path):
    table = pa.table({"id": [1, 2], "code": ["007", "012"], "vehicle": ["train/tram", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["code", "vehicle"])
    assert [dict(row) for row in DataFrame.from_parquet(tmp_path)] == table.to_pylist()


@pytest.mark.parametrize(
    "pattern", ["{}.parquet", "data/{}-00000-of-00001.parquet", "{}/0000.parquet", "{}/000000_0", "cats_{}.pq"]
)
def test_parquet_splits_are_not_merged_by_default(tmp_path, pattern):
    write_parquet_files(tmp_path, pattern.format("train"), pattern.format("validation"))
    with pytest.raises(InputError, match="train, validation: pass split="):
        DataFrame.from_parquet(tmp_path)
    assert [read_ids(tmp_path, split=split) for split in ("train", "val", "all")] == [[0], [1], [0, 1]]
    assert read_ids([tmp_path / pattern.format(split) for split in ("validation", "train")]) == [1, 0]
    with pytest.raises(InputError, match="one of train, validation, but is 'test'"):
        DataFrame.from_parquet(tmp_path, split="test")


def test_hugging_face_splits_may_have_any_name(tmp_path):
    write_parquet_files(tmp_path, *(f"{name}-00000-of-00001.parquet" for name in ("train", "extra")))
    with pytest.raises(InputError, match="extra, train"):
        DataFrame.from_parquet(tmp_path)
    assert read_ids(tmp_path, split="extra") == [1]


def test_shards_of_one_split_are_merged(tmp_path):
    write_parquet_files(tmp_path, "train1.parquet", "train2.parquet")
    assert read_ids(tmp_path) == read_ids(tmp_path, split="train") == [0, 1]


def test_corrupt_parquet_file_and_delta_table_are_rejected(tmp_path):
    (write_parquet_files(tmp_path, "a.parquet") / "b.parquet").write_bytes(b"")
    with pytest.raises(InputError, match=r"b\.parquet: not a Parquet file"):
        DataFrame.from_parquet(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta table"):
        DataFrame.from_parquet(tmp_path)
