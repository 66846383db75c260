"""`to_arrow`, `to_pandas`, `value_counts`, `schema` and the HTML preview, on each kind of source."""

import base64
import io
import tracemalloc
from collections import Counter
from pathlib import Path

import lxml.html
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.dataframe.output import table_preview
from feedframe.dataframe.sources import parquet as parquet_source
from feedframe.dataframe.sources.video_buffer import LazyVideoFrame
from feedframe.ops import InputError
from feedframe.ops.codecs.image_decoder import ImageFile
from tests.support.frame_fixtures import add_noise_column, build_range_frame, read_epoch
from tests.support.shape_datasets import write_shape_dataset
from tests.support.shard_files import index_directory  # noqa: F401
from tests.support.video_files import encode_video

CLASS_NAMES = ["cat", "cat", "dog", "dog", "dog", "owl"]


@pytest.fixture
def photos(tmp_path):
    """Image `i` has the gray level 40 * i."""
    for index, name in enumerate(CLASS_NAMES):
        (tmp_path / "photos" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 8), (40 * index,) * 3).save(tmp_path / "photos" / name / f"{index}.png")
    return DataFrame.from_folder(tmp_path / "photos")


@pytest.fixture(params=["directory", "csv", "annotations", "tar", "parquet", "video"])
def source(request, photos, tmp_path):
    """A frame of 6 rows with a column `image`, and the name of a column of distinct values."""
    match request.param:
        case "directory":
            return photos.read_image("path"), "path"
        case "csv":
            photos.to_pandas(class_names=True).to_csv(tmp_path / "a.csv", index=False)
            return DataFrame.from_csv(tmp_path / "a.csv").encode("label").read_image("path"), "path"
        case "annotations":
            write_shape_dataset(tmp_path / "coco")
            return DataFrame.from_annotations(tmp_path / "coco", masks=True).read_image("path"), "image_id"
        case "tar":
            photos.to_webdataset(tmp_path / "shards")
            return DataFrame.from_webdataset(tmp_path / "shards").rename(png="image"), "path"
        case "parquet":
            photos.to_parquet(tmp_path / "a.parquet")
            return DataFrame.from_parquet(tmp_path / "a.parquet"), "path"
    encode_video(tmp_path / "a.mp4", 6)
    return DataFrame.from_videos(tmp_path / "a.mp4"), "frame_index"


def parse_preview(frame):
    return lxml.html.fromstring(frame._repr_html_())


def read_thumbnails(frame):
    urls = parse_preview(frame).xpath("//img/@src")
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) for url in urls]


def test_table_methods_read_no_image_and_advance_no_epoch(source, monkeypatch, caplog):
    frame, key = source
    values, frame = list(frame.column(key)), frame.shuffle()
    for image_type in ImageFile, LazyVideoFrame:
        monkeypatch.setattr(image_type, "__init__", lambda *_: pytest.fail("an image was opened"))
    assert key in frame and "missing" not in frame and 0 not in frame
    assert list(frame.schema) == frame.columns and frame.schema["image"].role in ("image", "file")
    assert frame.schema[key].type == frame.to_arrow(key)[key].type
    result = frame.sort(key, descending=True)[1:][[0, 4, 2]].join(pd.DataFrame({key: values, "rank": range(6)}), key)
    table = result.to_pandas()
    assert table[key].tolist() == [values[4], values[0], values[2]] and table["rank"].tolist() == [4, 0, 2]
    assert "image" not in table and "to_pandas omits the images in [" in caplog.text
    assert frame.to_arrow(key)[key].to_pylist() == list(frame.column(key))
    assert frame.value_counts(key).to_arrow().to_pydict() == {key: values, "count": [1] * 6}
    if "label" in frame:
        counts = frame.value_counts("label").to_arrow().to_pydict()
        assert counts == {"label": [1, 0, 2], "class_name": ["dog", "cat", "owl"], "count": [3, 2, 1]}
    assert frame.state_dict()["epoch"] == 0


def test_preview_has_a_thumbnail_per_row_and_advances_no_epoch(source):
    frame = source[0].shuffle()
    assert len(read_thumbnails(frame)) == 5 and len(read_thumbnails(frame.head(6))) == 6
    assert parse_preview(frame).xpath("p")[-1].text == "... and 1 more"
    assert frame.state_dict()["epoch"] == 0


def test_preview_reads_only_the_files_that_it_shows(photos, monkeypatch):
    paths, open_file = [], ImageFile.__init__
    monkeypatch.setattr(ImageFile, "__init__", lambda *args: paths.append(args[1]) or open_file(*args))
    assert [image.mean() for image in read_thumbnails(photos[[4, 1]])] == pytest.approx([160, 40], abs=1)
    assert sorted(paths) == photos[[1, 4]].column("path")
    assert "1 (dog)" in parse_preview(photos).xpath("//td/text()")


def test_preview_reverses_normalization_and_splits_batches(photos):
    frame = photos.read_image("path").normalize("image", (0.4, 0.5, 0.6), (0.2, 0.2, 0.3)).batch(3)
    assert [image.mean() for image in read_thumbnails(frame)] == pytest.approx([0, 40, 80], abs=1)


def test_views_are_images(photos):
    branches = [lambda frame: frame.resize("image", (8, 8)), lambda frame: frame.resize("image", (4, 8))]
    frame = photos.read_image("path").multi_view("image", *branches, into="views").select("label", "views")
    for variant in frame[:1], frame.batch(2):
        assert [image.shape for image in read_thumbnails(variant)] == [(128, 128, 3), (64, 128, 3)]
    assert frame.to_arrow().column_names == ["label"]
    assert frame.to_arrow("views")[0][1].as_py() == [view.tolist() for view in frame[1]["views"]]


def test_show_draws_each_view(photos, tmp_path):
    def normalize(frame):
        return frame.resize("image", (8, 8)).normalize("image", (0.4, 0.5, 0.6), (0.2, 0.2, 0.3))

    frame = photos.read_image("path").multi_view("image", normalize, normalize, normalize)
    expected = normalize(photos[[0, 0, 0, 1, 1, 1, 2]].read_image("path")).show(size=32)
    assert frame.show(7, size=32) == frame.batch(2).show(7, size=32) == expected
    with pytest.raises(InputError, match="cannot write the views in 'image'"):
        frame.to_parquet(tmp_path / "views", image=False)
    with pytest.raises(InputError, match="cannot be missing"):
        photos.select("path").join(frame[:1], "path", how="left")


def test_labels_retain_their_classes_after_another_column_is_encoded(photos):
    frame = photos.map(lambda label: "indoor", "label", into="scene").encode("scene")
    assert frame.classes == ["indoor"] and frame.show(size=64) == photos.show(size=64)
    assert frame.one_hot("label")[2]["label"].tolist() == [0, 1, 0]
    assert frame.read_image("path").resize("image", (4, 4)).mixup("image")[0]["label"].shape == (3,)
    assert frame.map_classes({"owl": "dog"}).column("label").tolist() == [0, 0, 1, 1, 1, 1]


def test_preview_counts_the_objects_of_each_class(tmp_path):
    write_shape_dataset(tmp_path)
    assert "2 cat, 1 dog" in parse_preview(DataFrame.from_annotations(tmp_path)).xpath("//td/text()")


def test_preview_shows_the_other_rows_if_a_file_is_corrupt(photos):
    Path(photos[1]["path"]).write_bytes(b"corrupt")
    for frame in photos, photos.read_image("path"):
        assert [len(row.xpath(".//img")) for row in parse_preview(frame).xpath("//tbody/tr")] == [1, 0, 1, 1, 1]


@pytest.mark.parametrize("text", ["<script>alert(1)</script>", '"><img src=x>.png', "&amp; $1 or $2", "</td></table>"])
def test_preview_shows_text_literally(text):
    frame = DataFrame({text: [text]}).encode(text, into="label")
    page = parse_preview(frame)
    assert {element.tag for element in page.iter()} == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert page.xpath("//thead//th/text()") == [text, "label"] and page.xpath("//td/text()") == [text, f"0 ({text})"]
    assert "tex2jax_ignore" in page.classes


def test_printed_tables_are_limited(monkeypatch):
    monkeypatch.setattr(table_preview, "MAX_PREVIEW_ROW_COUNT", 2)
    lines = repr(DataFrame({"x": list("abcbd")}).value_counts("x")).splitlines()
    assert lines == ["DataFrame(4 rows: x, count)", "x  count", "b  2", "a  1", "... and 2 more"]


@given(
    st.sampled_from([st.integers(-2, 2), st.text("aé", max_size=2), st.booleans()]).flatmap(
        lambda values: st.lists(values | st.none(), min_size=1)
    )
)
def test_value_counts_matches_counter(values):
    expected = sorted(Counter(values).items(), key=lambda item: (-item[1], item[0] is None, item[0]))
    for frame in DataFrame({"x": values}), DataFrame({"x": [values[:1], [], values[1:]]}):
        assert [(row["x"], row["count"]) for row in frame.value_counts("x")] == expected


def test_value_counts_counts_objects_and_lists_absent_classes(tmp_path):
    dataset = write_shape_dataset(tmp_path)
    names = Counter(["cat", "dog"][item["category_id"] - 1] for item in dataset["annotations"])
    frame = DataFrame.from_annotations(tmp_path, classes=["owl", "dog", "cat"]).rename(labels="objects")
    assert {row["class_name"]: row["count"] for row in frame.value_counts("objects")} == {**names, "owl": 0}
    assert frame[:0].value_counts("objects").column("count").tolist() == [0, 0, 0]
    assert frame.map_classes({"dog": "cat"}, column="objects").value_counts("objects")[0]["count"] == 15
    with pytest.raises(InputError, match="numbers, strings, dates or lists of those"):
        frame.value_counts("boxes")


def test_each_column_has_its_own_class_names(photos):
    frame = photos.map(lambda path: path[-5], "path", into="digit").encode("digit")
    table = frame.to_pandas(class_names=True)
    assert table["label"].tolist() == CLASS_NAMES and table["digit"].tolist() == list("012345")
    assert DataFrame.from_arrow(frame.to_arrow()).schema == frame.schema
    assert photos.map(lambda label: label + 1, "label").value_counts("label").columns == ["label", "count"]


def test_annotations_round_trip_through_arrow(tmp_path):
    write_shape_dataset(tmp_path)
    frame = DataFrame.from_annotations(tmp_path, masks=True, keypoints=True).read_image("path").resize("image", 10)
    table = frame.to_arrow(frame.columns)
    assert table.to_pylist() == [{name: np.asarray(value).tolist() for name, value in row.items()} for row in frame]
    assert DataFrame.from_arrow(table).classes == ["cat", "dog"]
    assert frame.to_pandas("labels", class_names=True)["labels"].tolist() == [["cat", "dog", "cat"]] * 5 + [[]]


def test_schema_describes_types_and_roles(tmp_path):
    write_shape_dataset(tmp_path)
    frame = DataFrame.from_annotations(tmp_path, masks=True).read_image("path").drop("area")
    expected = [
        "path      string",
        "image_id  int64",
        "boxes     float32 (n, 4), boxes of 'image'",
        "labels    int64 (n), per-object of 'image', 2 classes",
        "masks     masks of 'image'",
        "image     image",
    ]
    assert [repr(variant.schema).splitlines() for variant in (frame, frame[:0], frame.batch(2))] == [expected] * 3


@pytest.mark.parametrize("is_parquet", [False, True])
def test_to_pandas_preserves_values_and_types(is_parquet, tmp_path):
    expected = pd.DataFrame(
        {
            "id": pd.array([2**60 + 1, 5, None], "int64[pyarrow]"),
            "score": np.float32([0.5, np.nan, 2]),
            "name": ["a", None, "é"],
            "time": pd.to_datetime([1, 2, None], unit="ns", utc=True),
        }
    )
    expected.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    frame = DataFrame.from_parquet(tmp_path / "a.parquet") if is_parquet else DataFrame.from_arrow(expected)
    pd.testing.assert_frame_equal(actual := frame[::-1].to_pandas(), expected[::-1].reset_index(drop=True))
    actual.loc[0, "score"] = 7
    assert frame[2]["score"] == 2


def test_to_arrow_promotes_types_that_differ_between_chunks():
    frame = build_range_frame(3000).map(lambda x: None if x < 1500 else x if x < 2999 else 0.5, "x", into="number")
    frame = frame.map(lambda x: np.ones((1, 2), np.uint8) if x == 2999 else np.array([]), "x", into="points")
    table = frame.to_arrow()
    assert table["number"].to_pylist() == [None] * 1500 + [*range(1500, 2999), 0.5]
    assert table["points"].to_pylist() == [[]] * 2999 + [[[1, 1]]]


def test_to_arrow_has_the_next_epoch_and_omits_failing_rows():
    frame = add_noise_column(build_range_frame(9).shuffle())
    list(frame)
    assert frame.to_arrow()["noise"].to_pylist() == read_epoch(frame, "noise")
    failing = build_range_frame(4).map(lambda x: 6 // int(x), "x", into="y").options(on_error="skip")
    assert failing.to_arrow().to_pydict() == {"x": [1, 2, 3], "y": [6, 3, 2]}


def test_parquet_columns_are_read_only_if_needed(photos, tmp_path, monkeypatch):
    photos.to_parquet(tmp_path / "a.parquet")
    names, read = set(), parquet_source.read_column_chunk
    monkeypatch.setattr(parquet_source, "read_column_chunk", lambda *args: names.add(args[-1].name) or read(*args))
    frame = DataFrame.from_parquet(tmp_path / "a.parquet").sort("label")
    assert frame.schema["image"].role == "file" and frame.to_arrow().column_names == ["path", "label"]
    assert names == {"path", "label"}
    assert frame.to_arrow("image")["image"][0].as_py() == Path(photos[0]["path"]).read_bytes()


@pytest.mark.parametrize("is_parquet", [False, True])
def test_no_python_object_is_created_per_row(is_parquet, tmp_path):
    row_count = 20_000
    names = pa.array([f"{index:0400}" for index in np.random.default_rng(0).permutation(row_count)])
    pq.write_table(
        table := pa.table({"name": names, "x": np.arange(row_count)}), tmp_path / "a.parquet", row_count // 2
    )
    frame = DataFrame.from_parquet(tmp_path / "a.parquet") if is_parquet else DataFrame.from_arrow(table)
    frame[:1].to_pandas()  # Imports modules.
    tracemalloc.start()
    try:
        result = frame.sort("name").join(frame[::2], "name", how="left", suffix="_other")
        counts, table = result.value_counts("name"), result.to_pandas()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(counts) == row_count and table["x_other"].count() == row_count // 2
    assert peak_bytes < 200 * row_count  # Each string alone would take over 400 bytes.
