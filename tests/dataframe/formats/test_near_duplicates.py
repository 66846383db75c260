import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from feedframe.dataframe.formats.inspection import inspect_dataset
from feedframe.dataframe.formats.near_duplicates import NO_MATCH, compute_thumbnail, find_near_duplicates
from feedframe.ops.codecs.image_decoder import ImageFile
from tests.support.dataset_files import ROW, write_files


def encode_image(image, image_format="JPEG", **options):
    image.convert("RGB").save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def compute_thumbnails(sources):
    return np.array([compute_thumbnail(ImageFile(source)) for source in sources])


@pytest.mark.parametrize("directory", ["coco/val2017", "datasets/bccd_full/JPEGImages"])
def test_copies_are_found_and_other_images_are_not(data, directory):
    paths = sorted((data / directory).glob("*.jpg"))[40:120]
    thumbnails, images = compute_thumbnails(paths), list(map(Image.open, paths[:8]))
    for encode in (
        lambda image: encode_image(image, quality=15),
        lambda image: encode_image(image.resize((416, 416))),
        lambda image: encode_image(image.resize((image.width // 4, image.height // 4)), "PNG"),
    ):
        assert find_near_duplicates(compute_thumbnails(map(encode, images)), thumbnails).tolist() == list(range(8))
    assert (find_near_duplicates(thumbnails[::2], thumbnails[1::2]) == NO_MATCH).all()


def test_blank_images_and_scenes_with_another_object_are_not_copies(data):
    scene = Image.open(data / "darknet-photos/horses.jpg")
    references = compute_thumbnails([encode_image(scene), encode_image(Image.new("RGB", (50, 50)))])
    ImageDraw.Draw(scene).rectangle((100, 20, 125, 45), "black")
    thumbnails = compute_thumbnails([encode_image(scene), encode_image(Image.new("RGB", (60, 60)))])
    assert find_near_duplicates(thumbnails, references).tolist() == [NO_MATCH, NO_MATCH]


def test_inspection_reports_copy_across_splits_and_selects_problem_images_first(data, tmp_path):
    paths = sorted((data / "coco/val2017").glob("*.jpg"))[:7]
    files = {f"train/{index}.jpg": path.read_bytes() for index, path in enumerate(paths)}
    files |= {f"train/{index}.txt": "0 0.5 0.5 1.01 1" if 1 <= index <= 3 else ROW for index in range(7)}
    copy = encode_image(Image.open(paths[5]).reduce(2), "PNG")
    files |= {"train/4.txt": "0 bad", "val/0.png": copy, "val/0.txt": ROW}
    inspection = inspect_dataset(write_files(tmp_path, files | {"data.yaml": "train: train\nval: val\nnames: [a, b]"}))
    (message,) = (problem.message for problem in inspection.problems if problem.kind == "near-duplicate")
    assert message.endswith(
        f"0.png, in val, looks like a re-encoded or resized copy of {tmp_path}/train/5.jpg, in train"
    )
    images, captions = inspection.select_images(7)
    assert captions == [
        *("[bad-row] train/4.jpg", "[clipped-box] train/1.jpg"),
        *("[near-duplicate] val/0.png", "[near-duplicate] train/5.jpg"),
        *("[clipped-box] train/2.jpg", "[clipped-box] train/3.jpg", "train/0.jpg"),
    ]
    assert images.paths.to_pylist() == [str(tmp_path / caption.split()[-1]) for caption in captions]
    assert np.diff(images.offsets).tolist() == [0, 1, 1, 1, 1, 1, 1]
