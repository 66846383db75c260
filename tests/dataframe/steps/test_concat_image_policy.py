"""Each part of a `concat` retains its declared image sizes and its EXIF convention."""

import json

import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError
from tests.support.dataset_files import save_rotated_image

STORED_SIZE, ORIENTED_SIZE = (50, 100), (100, 50)


@pytest.fixture
def path_frame(tmp_path):
    save_rotated_image(tmp_path / "a.jpg")
    return DataFrame({"path": [str(tmp_path / "a.jpg")]})


def open_dataset(directory, declared_size, **options):
    image = {"id": 1, "file_name": "a.jpg", "height": declared_size[0], "width": declared_size[1]}
    content = {"images": [image], "annotations": [], "categories": [{"id": 1, "name": "cat"}]}
    (directory / "a.json").write_text(json.dumps(content))
    return DataFrame.from_annotations(directory / "a.json", images=directory, **options).select("path")


def get_sizes(frame, column="image"):
    return [row[column].shape[:2] for row in frame]


def test_concat_before_read_image_retains_exif_conventions(tmp_path, path_frame):
    dataset = open_dataset(tmp_path, STORED_SIZE, exif="ignore")
    frame = path_frame.concat(dataset).concat(path_frame).read_image("path")
    for variant in (frame, frame.cache("image")):
        assert get_sizes(variant) == [ORIENTED_SIZE, STORED_SIZE, ORIENTED_SIZE]
    with pytest.raises(InputError, match="pass exif= where it is opened"):
        dataset.concat(path_frame).read_image("path", exif="apply")


def test_concat_before_read_image_retains_size_check(tmp_path, path_frame):
    frame = open_dataset(tmp_path, (20, 10), exif="apply").concat(path_frame).read_image("path")
    assert frame[1]["image"].shape[:2] == ORIENTED_SIZE
    with pytest.raises(InputError, match="declare 10 x 20"):
        frame[0]


@pytest.mark.parametrize(("exif", "expected_size"), [(None, ORIENTED_SIZE), ("ignore", STORED_SIZE)])
def test_read_mask_after_concat_uses_exif_convention_of_each_image(tmp_path, path_frame, exif, expected_size):
    with Image.open(tmp_path / "a.jpg") as image:
        image.convert("L").save(tmp_path / "a.jpg.png", exif=image.getexif())
    dataset = open_dataset(tmp_path, STORED_SIZE, exif="ignore").read_image("path")
    frame = dataset.concat(path_frame.read_image("path", exif=exif)).read_mask("path", pattern="{}.png")
    assert get_sizes(frame, "mask") == get_sizes(frame) == [STORED_SIZE, expected_size]
