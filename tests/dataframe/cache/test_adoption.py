"""Cache files that release 0.1.0 wrote for pipelines with `concat`, and for images in Parquet files.

The files in released_caches/NAME come from `list(PIPELINES[NAME](create_frame(), directory))` on that release, and
those in released_caches/parquet from `list(cache_parquet_images(...))`.
"""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from feedframe.dataframe import DataFrame

RELEASED_CACHES = Path(__file__).with_name("released_caches")
HEADER_SIZE = 64
PIPELINES = {
    "decoded": lambda frame, directory: frame.cache("image", directory),
    "max_side": lambda frame, directory: frame.cache("image", directory, max_side=8),
    "mapped": lambda frame, directory: frame.map(np.flipud, "image").cache("image", directory),
}


def create_image(index):
    return (np.arange(12 * 16 * 3).reshape(12, 16, 3) * (index + 1) % 251).astype(np.uint8)


def concat_files(files):
    return DataFrame({"file": files[:2]}).concat(DataFrame({"file": files[2:]})).read_image("file")


def create_frame(indices=range(4)):
    return concat_files([b"P6 16 12 255\n" + create_image(index).tobytes() for index in indices])


def encode_image(image, image_format):
    file = io.BytesIO()
    Image.fromarray(image).save(file, image_format)
    return file.getvalue()


def read_images(frame):
    return [row["image"].tolist() for row in frame]


def read_cache_files(directory):
    return {path.name: path.read_bytes()[HEADER_SIZE:] for path in directory.iterdir()}


def convert_to_released_file(directory):
    """Give the only cache file an unknown name, and clear the header field that the release lacks."""
    (path,) = directory.iterdir()
    content = bytearray(path.read_bytes())
    content[HEADER_SIZE - 8 : HEADER_SIZE] = bytes(8)
    path.unlink()
    path.with_name("v1-released.ffcache").write_bytes(content)


@pytest.mark.parametrize("name", PIPELINES)
def test_released_concat_cache_hits(name, tmp_path, caplog):
    directory = (RELEASED_CACHES / name).copy(tmp_path / "cache")
    expected_images = read_images(PIPELINES[name](create_frame(), None))
    assert read_images(PIPELINES[name](create_frame(), directory)) == expected_images
    # A miss would create another file or append to this one.
    assert list(read_cache_files(directory).values()) == list(read_cache_files(RELEASED_CACHES / name).values())
    assert not caplog.records


def cache_parquet_images(path, directory):
    files = [{"bytes": b"P6 16 12 255\n" + create_image(index).tobytes(), "path": None} for index in range(4)]
    pq.write_table(pa.table({"file": files}), path)
    return DataFrame.from_parquet(path).read_image("file").cache("image", directory)


def test_released_parquet_cache_hits(tmp_path):
    directory = (RELEASED_CACHES / "parquet").copy(tmp_path / "cache")
    for _ in range(2):
        images = read_images(cache_parquet_images(tmp_path / "images.parquet", directory))
        assert images == [create_image(index).tolist() for index in range(4)]
        assert read_cache_files(directory) == read_cache_files(RELEASED_CACHES / "parquet")


def test_adopted_file_serves_stored_pixels(tmp_path):
    directory = (RELEASED_CACHES / "decoded").copy(tmp_path / "cache")
    frame = create_frame().cache("image", directory)
    (path,) = directory.iterdir()
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(create_image(3).tobytes()))
        file.write(create_image(9).tobytes())
    assert read_images(frame) == read_images(create_frame([0, 1, 2, 9]))


@pytest.mark.parametrize(
    ("name", "create_pipeline"),
    [
        ("decoded", lambda directory: PIPELINES["mapped"](create_frame(), directory)),
        ("mapped", lambda directory: create_frame().cache("image", directory)),
        ("max_side", lambda directory: create_frame().cache("image", directory, max_side=12)),
        ("decoded", lambda directory: create_frame(range(3)).cache("image", directory)),
        ("decoded", lambda directory: create_frame(range(5)).cache("image", directory)),
        ("decoded", lambda directory: create_frame(range(4, 8)).cache("image", directory)),
    ],
)
def test_file_of_another_pipeline_is_not_adopted(name, create_pipeline, tmp_path):
    directory = (RELEASED_CACHES / name).copy(tmp_path / "cache")
    assert read_images(create_pipeline(directory)) == read_images(create_pipeline(None))
    assert read_cache_files(RELEASED_CACHES / name).items() < read_cache_files(directory).items()


def test_claimed_file_is_not_adopted_by_another_version(tmp_path):
    directory = (RELEASED_CACHES / "decoded").copy(tmp_path / "cache")
    for version in (None, 2):
        list(create_frame().cache("image", directory, version=version))
    assert len(read_cache_files(directory)) == 2


def test_jpegs_cached_at_reduced_scale_are_adopted(tmp_path):
    frame = concat_files([encode_image(np.tile(create_image(index), (16, 16, 1)), "JPEG") for index in range(4)])
    expected_images = read_images(frame.cache("image", tmp_path).resize("image", 16))
    convert_to_released_file(tmp_path)
    assert read_images(frame.cache("image", tmp_path).resize("image", 16)) == expected_images
    assert len(read_cache_files(tmp_path)) == 1


def test_max_side_that_changes_one_image_prevents_adoption(tmp_path, monkeypatch):
    monkeypatch.setattr("feedframe.dataframe.cache.adoption._COMPARED_ROW_COUNT", 0)
    frame = concat_files([encode_image(create_image(0)[:side, :side], "PNG") for side in (4, 8, 12, 4)])
    list(frame.cache("image", tmp_path, max_side=8))
    convert_to_released_file(tmp_path)
    assert [len(image) for image in read_images(frame.cache("image", tmp_path, max_side=10))] == [4, 8, 10, 4]
