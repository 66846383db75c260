"""An input with more than one interpretation is read correctly or rejected."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedframe.dataframe import DataFrame
from feedframe.ops.errors import InputError
from tests.support.dataset_files import ROW, build_coco_dataset, get_class_names, write_files


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


@pytest.mark.parametrize(
    "cells",
    [
        ["Smith, J"],
        ["Smith, J", "Doe, A", "Roe, B"],
        ["Cher", "Smith, J", "Doe, A", "Roe, B"],
        ["Main St, 12", "Oak St, 5"],
        ["red;small", "blue;large"],
    ],
)
def test_csv_header_of_a_single_column_is_not_skipped_as_a_title(tmp_path, cells):
    path = write_files(tmp_path, {"a.csv": "\n".join(["name", *cells])}) / "a.csv"
    with pytest.raises(InputError, match=r"line \d may be a header.*delimiter="):
        DataFrame.from_csv(path)
    assert DataFrame.from_csv(path, delimiter="\t").column("name") == cells


@pytest.mark.parametrize(("title", "value"), [("Pets\n\n", "gray"), ("Pets,\n", "gray"), ("Pets\n", "a.jpg")])
def test_csv_title_above_string_columns_is_skipped_if_unambiguous(tmp_path, title, value):
    path = write_files(tmp_path, {"a.csv": f"{title}name,value\ncat,{value}\n"}) / "a.csv"
    assert [dict(row) for row in DataFrame.from_csv(path)] == [{"name": "cat", "value": value}]


@pytest.mark.parametrize(("text", "line"), [("cat\n\ndog\nbird", 2), ("\ncat\ndog", 1)])
@pytest.mark.parametrize("config", [{}, {"obj.data": "train = a.jpg\nnames = classes.txt"}])
def test_blank_line_before_a_class_name_is_rejected(tmp_path, text, line, config):
    write_files(tmp_path, config | {"classes.txt": text, "a.jpg": None, "a.txt": ROW})
    with pytest.raises(InputError, match=rf"classes\.txt, line {line}: a blank line"):
        DataFrame.from_annotations(tmp_path)


def test_trailing_blank_lines_of_a_class_list_are_ignored(tmp_path):
    write_files(tmp_path, {"classes.txt": "cat\ndog\n\n \n", "a.jpg": None, "a.txt": ROW})
    assert get_class_names(DataFrame.from_annotations(tmp_path)) == [["dog"]]


def test_parquet_column_missing_from_the_first_file_is_rejected(tmp_path):
    write_parquet(tmp_path / "0.parquet", id=[0])
    write_parquet(tmp_path / "1.parquet", id=[1], weight=[0.5])
    with pytest.raises(InputError, match=r"0\.parquet: .*\['weight'\].*columns="):
        DataFrame.from_parquet(tmp_path)
    assert DataFrame.from_parquet(tmp_path, columns=["id"]).column("id").tolist() == [0, 1]


@pytest.mark.parametrize("pattern", ["{}.parquet", "data/{}_0.parquet", "data/{}/0.parquet", "year=1/{}.parquet"])
def test_parquet_split_with_a_nonstandard_name_keeps_that_name(tmp_path, pattern):
    for index, split in enumerate(("train", "dev", "extra")):
        write_parquet(tmp_path / pattern.format(split), id=[index])
    with pytest.raises(InputError, match="dev, extra, train"):
        DataFrame.from_parquet(tmp_path)
    assert DataFrame.from_parquet(tmp_path, split="dev").column("id").tolist() == [1]


@pytest.mark.parametrize(("split", "other_split"), [("val", "train"), ("train", "val")])
def test_coco_file_that_names_two_splits_must_match_one_directory(tmp_path, split, other_split):
    write_files(tmp_path, {"val_from_train.json": build_coco_dataset({1: "cat"}), f"{split}/a.jpg": None})
    expected = [str(tmp_path / split / "a.jpg")]
    assert DataFrame.from_annotations(tmp_path).column("path") == expected
    write_files(tmp_path, {f"{other_split}/a.jpg": None})
    with pytest.raises(InputError, match=r"may be in .*train or .*val; .*images="):
        DataFrame.from_annotations(tmp_path)
    assert DataFrame.from_annotations(tmp_path, images=tmp_path / split).column("path") == expected
