import io
import pickle
from collections import namedtuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from feedframe.dataframe import DataFrame, RowError
from feedframe.dataframe.formats import parquet
from feedframe.dataframe.formats.csv import read_csv_table
from feedframe.dataframe.values import string_array
from feedframe.ops import InputError

STANDARD_CSV = "id,name,score,count\n000123,café,0.5,3\n000124,dog,1234.25,7\n"
SEMICOLON_CSV = STANDARD_CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_csv(tmp_path):
    def read_csv(text, **options):
        (tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_csv_table(tmp_path / "a.csv", **options).to_pydict()

    return read_csv


def test_csv_rejects_row_of_units(read_csv):
    text = "name,weight\n,kg\ncat,4.5\ndog,21\n"
    with pytest.raises(InputError, match=r"line 2: 'kg' in column 'weight'.*units"):
        read_csv(text)
    assert read_csv(text, types={"weight": str})["weight"] == ["kg", "4.5", "21"]


def get_column_values(frame, name):
    return [row[name].tolist() if hasattr(row[name], "tolist") else row[name] for row in frame]


@pytest.mark.parametrize(
    "text",
    [
        STANDARD_CSV,
        SEMICOLON_CSV,
        SEMICOLON_CSV.replace("1234", "1.234"),
        SEMICOLON_CSV.replace("1234", "1\xa0234"),
        "sep=;\n" + SEMICOLON_CSV,
        "Pets, by id\n" + SEMICOLON_CSV,
        STANDARD_CSV.replace(",", "\t"),
        "\ufeff" + STANDARD_CSV.replace("\n", "\r\n"),
        STANDARD_CSV.replace("\n", "\r"),
        STANDARD_CSV.replace("\n", "\n,,,\n\n"),
        STANDARD_CSV.replace("\n", ",,\n"),
        STANDARD_CSV.replace("dog", '"dog"').replace(",", ", "),
        STANDARD_CSV.replace("1234.25", '"1,234.25"'),
        "Pets,,,\nExported,today,,\n,,,\n" + STANDARD_CSV,
        STANDARD_CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
        STANDARD_CSV.replace("\n", "\n  \n", 2),
        STANDARD_CSV.replace(",", "|"),
        "Pets\n" + STANDARD_CSV,
        "Pets, by id\nExported, today\n\n" + SEMICOLON_CSV,
        "```csv\n" + STANDARD_CSV + "```\n",
    ],
)
def test_csv_reads_spreadsheet_dialects(read_csv, text):
    expected = {"id": ["000123", "000124"], "name": ["café", "dog"], "score": [0.5, 1234.25], "count": [3, 7]}
    assert read_csv(text) == expected


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("x\n007\n8\n", {"types": {"x": int}}, [7, 8]),
        ("x\n7\n8\n", {"types": {"x": str}}, ["7", "8"]),
        ("x\n7\nNA\n", {}, [7, None]),
        ("x\n\N{MINUS SIGN}7\n#DIV/0!\n8\n", {}, [-7, None, 8]),
        ("x\n5E\N{MINUS SIGN}1\n#WERT!\nErr:502\n", {}, [0.5, None, None]),
        ("x\n" + "1.5\n" * 99 + "008.45\n", {}, ["1.5"] * 99 + ["008.45"]),
        ("x\n" + "1.5\n" * 99 + '"1,234.5"\n', {}, [1.5] * 99 + [1234.5]),
        ("x\nNA\nDE\n", {}, ["NA", "DE"]),
        ("x\nTRUE\nfalse\n", {}, [True, False]),
        ("x\n123456789012345678901\n", {}, ["123456789012345678901"]),
        ("x,y\na;b;c,1\nd;e,2\n", {}, ["a;b;c", "d;e"]),
        ('x,y\n"1,234",a\n', {"decimal": "."}, [1234]),
        ('x,y\n"1,234",a\n', {"decimal": ","}, [1.234]),
        ('x,y\n"a\nb",1\n', {}, ["a\nb"]),
        ("a.jpg,1\n", {"names": ["x", "y"]}, ["a.jpg"]),
        ("x,y\n", {}, []),
        ("x,y", {}, []),
        ("x\ty\n3,1\ta\n3,10\tb\n", {"types": {"x": str}}, ["3,1", "3,10"]),
        ("x\ty\n3,5\ta\n", {"decimal": ","}, [3.5]),
        ("x\ty\n3,5\ta\n", {"types": {"x": float}}, [3.5]),
        ("x;y\n1.234;a\n", {"decimal": ","}, [1234]),
        ("x,y\n1.234,a\n", {}, [1.234]),
        ("a.jpg\ttench, Tinca\n", {"names": ["x", "y"], "delimiter": "\t"}, ["a.jpg"]),
        ("a.jpg\t1\ttench, Tinca\n", {"names": ["x", "y", "z"]}, ["a.jpg"]),
        ('y z x\n1  "a b"\n', {"delimiter": " "}, ["a b"]),
        ("x\na;b.jpg\nc;d.jpg\n", {}, ["a;b.jpg", "c;d.jpg"]),
        ('x,y\n5" disk,1\n3" disk\n', {}, ['5" disk', '3" disk']),
        ('y, x\n1, "a, ""b"""\n2\n', {}, ['a, "b"', None]),
        ("x\n" + "1.5\n" * 99 + "-007.5\n", {}, ["1.5"] * 99 + ["-007.5"]),
        ("x\n" + "1\n" * 99 + "0x10\n", {}, ["1"] * 99 + ["0x10"]),
        ("x,y\na,1\nb,2\nTotal,3\n", {"types": {"x": str}}, ["a", "b", "Total"]),
        pytest.param("x,y\n" + "1 " * 100_000 + "a,b\n", {}, ["1 " * 100_000 + "a"], id="long cell"),
    ],
)
def test_csv_parses_cell_values(read_csv, text, options, expected):
    assert read_csv(text, **options)["x"] == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "empty"),
        (STANDARD_CSV.encode("cp1252"), {}, "line 2 is not UTF-8"),
        (STANDARD_CSV + "\n1,a,2,3,4\n", {}, "line 5 has 5 cells"),
        (STANDARD_CSV + '1,"a,2,3\n4,b,5,6\n', {}, "line 4: a quote"),
        ('x,y\n\n"1,2",a\n', {}, "line 3: '1,2'.*more than one way"),
        ("a.jpg,1\nb.jpg,2\n", {}, "line 1 holds data"),
        ("x,x\n1,2\n", {}, "two columns are named 'x'"),
        ("x\n1\n\n2\nmany\n", {"types": {"x": int}}, "line 5: 'many'"),
        (STANDARD_CSV, {"types": {"ID": str}}, "'ID'"),
        (STANDARD_CSV, {"decimal": ","}, r"line 2: '0\.5' in column 'score' does not fit decimal"),
        (STANDARD_CSV, {"delimiter": "::"}, "one ASCII character"),
        (STANDARD_CSV.encode("utf-16"), {}, "line 1 is not UTF-8"),
        ("Details,,Values,\n" + STANDARD_CSV, {}, "line 2: 'score' .* stands above numbers"),
        (STANDARD_CSV + "Total,,1234.75,10\n", {}, "line 4: 'Total' .* totals"),
        ('x,y\n1,"a\n2,"b\n3,c\n', {}, "line 2: a quote"),
        ("x\ty\n3,1\ta\n3,10\tb\n", {}, "line 2: '3,1'.*decimal="),
        ("x;y\n3,1;a\n3,10;b\n", {}, "line 2: '3,1'.*decimal="),
        ("x;y\n1.234;a\n", {}, r"line 2: '1\.234'.*decimal="),
        ("x;y\n1,234;a\n", {}, "line 2: '1,234'.*decimal="),
        ("a.jpg\ttench, Tinca\n", {"names": ["x", "y"]}, "delimiter="),
        ('Pets\r\n\r\nx,y\r\n1,"a\r\nb"\r\n\r\n2\r\nmany,c\r\n', {"types": {"x": int}}, "line 8: 'many'"),
    ],
)
def test_csv_errors_name_the_cause(read_csv, text, options, message):
    with pytest.raises(InputError, match=message):
        read_csv(text, **options)


TABLE = {
    "number": [1, 2, 3],
    "name": ["a", None, "c"],
    "tokens": [[1, 2], [], [3]],
    "boxes": [[[1.0, 2.0]], [], [[3.0, 4.0], [5.0, 6.0]]],
    "words": [["a"], [], ["b", "c"]],
}


@pytest.mark.parametrize("library", ["arrow", "pandas", "polars"])
def test_table_conversion_preserves_values(library):
    if library == "arrow":
        table = pa.concat_tables([pa.table(TABLE)] * 2).slice(1, 4).take([2, 0, 1])
        table = pa.concat_tables([table[:1], table[1:]])
    else:
        table = pytest.importorskip(library).DataFrame(TABLE)
    for frame in DataFrame.from_arrow(table), DataFrame({name: table[name] for name in TABLE}):
        assert {name: get_column_values(frame, name) for name in TABLE} == TABLE
        assert frame[2]["boxes"].shape == (2, 2)


def test_from_arrow_converts_nulls_and_encoded_types():
    columns = {
        "id": pa.array([2**60 + 1, None]),
        "weight": pa.array([1.5, None]),
        "tokens": pa.array([None, [1]]),
        "kind": pa.array(["b", "a"]).dictionary_encode(),
        "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
    }
    frame = DataFrame.from_arrow(pa.table(columns))
    assert get_column_values(frame, "id") == [2**60 + 1, None] and np.isnan(frame[1]["weight"])
    assert get_column_values(frame, "tokens") == [[], [1]] and get_column_values(frame, "kind") == ["b", "a"]
    assert torch.equal(frame.select("vector").batch(2)[0]["vector"], torch.tensor([[1, 2], [3, 4]]).char())


@pytest.mark.parametrize(
    "values", [[[1, 2], [0.5]], [[1], "ab"], [2**70, 1], [[2**70], [1]], [[1], None], [(1, "a"), (2, "b")]]
)
def test_column_flattening_preserves_values(values):
    assert get_column_values(DataFrame({"x": values}), "x") == values


@pytest.mark.parametrize("max_bytes", [0, 1 << 30])
def test_from_parquet_reads_encoded_images(tmp_path, monkeypatch, max_bytes):
    monkeypatch.setattr(parquet, "MAX_IN_MEMORY_BYTES", max_bytes)
    monkeypatch.setenv("FEEDFRAME_CACHE", str(tmp_path / "cache"))
    features = '{"info": {"features": {"label": {"_type": "ClassLabel", "names": ["a", "b"]}}}}'
    for file_index in range(2):
        Image.new("L", (3, 2), 10 + file_index).save(buffer := io.BytesIO(), "png")
        Image.new("L", (3, 2), 20 + file_index).save(path := tmp_path / f"{file_index}.png")
        images = [{"bytes": buffer.getvalue(), "path": "missing.png"}, {"bytes": None, "path": str(path)}]
        columns = {"image": images, "raw": [buffer.getvalue()] * 2, "label": [0, 1]}
        table = pa.table(columns, metadata={"huggingface": features})
        pq.write_table(table, tmp_path / f"{file_index}.parquet", row_group_size=1)
    frame = pickle.loads(pickle.dumps(DataFrame.from_parquet(tmp_path)))
    assert frame.classes == ["a", "b"]
    assert [row["image"].max() for row in frame.read_image("image")] == [10, 20, 11, 21]
    assert [row["image"].max() for row in frame.read_image("raw")] == [10, 10, 11, 11]
    assert DataFrame.from_parquet(tmp_path / "0.parquet", "label").columns == ["label"]
    with pytest.raises(InputError, match=r"0\.png: not a Parquet file"):
        DataFrame.from_parquet(tmp_path / "0.png")


@pytest.mark.parametrize(
    ("item", "columns"),
    [
        ((Image.new("L", (2, 2)), 1), ["image", "label"]),
        (Image.new("L", (2, 2)), ["image"]),
        ({"a": torch.ones(2), "b": "text"}, ["a", "b"]),
        (namedtuple("Item", "x y")(1, 2), ["x", "y"]),
        ((1, 2, 3), ["column_1", "column_2", "column_3"]),
        ([1, 2], ["value"]),
    ],
)
def test_from_dataset_infers_column_names(item, columns):
    batch = DataFrame.from_dataset([item] * 3).batch(3)[0]
    assert {name: len(values) for name, values in batch.items()} == dict.fromkeys(columns, 3)


def test_from_dataset_fetches_each_item_once_and_reports_failing_row():
    fetched_indices = []

    class SquaresDataset(list):
        def __getitem__(self, row):
            fetched_indices.append(row)
            return row, row * row // super().__getitem__(row)

    batches = DataFrame.from_dataset(SquaresDataset([1] * 20), ["x", "y"]).shuffle().batch(6)
    assert all(torch.equal(batch["x"] ** 2, batch["y"]) for batch in batches)
    assert sorted(fetched_indices) == list(range(20))
    with pytest.raises(RowError, match="row 1: ZeroDivisionError"):
        list(DataFrame.from_dataset(SquaresDataset([1, 0])))


@pytest.mark.parametrize("batch_size", [3, 500])
def test_chunked_string_column_returns_same_rows(monkeypatch, batch_size):
    monkeypatch.setattr(string_array, "_MAX_COMBINED_BYTES", 0)
    monkeypatch.setattr(string_array, "_CHUNK_ROW_COUNT", 70)
    names = [f"é{row % 37}" * (row % 3) for row in range(500)]
    chunked_names = pa.chunked_array([names[:10], [], names[10:499], [None]], pa.string())
    frame = (
        DataFrame({"row": range(500), "from_list": names, "chunked": chunked_names})
        .shuffle()
        .encode("from_list", into="code")
    )
    for rows in frame.batch(batch_size).options(prefetch=1):
        expected = [names[row] for row in rows["row"].tolist()]
        assert rows["from_list"] == expected == [frame.classes[code] for code in rows["code"]]
        assert rows["chunked"] == [None if row == 499 else names[row] for row in rows["row"].tolist()]
    assert frame.classes == sorted(set(names))
