"""Small frames that several test files use."""

import json

from PIL import Image

from feedframe.dataframe import DataFrame


def build_range_frame(count, seed=0):
    return DataFrame({"x": range(count)}, seed=seed)


def add_noise_column(frame, into="noise"):
    return frame.map(lambda x, rng: rng.random(), "x", into=into, random=True)


def read_epoch(frame, name="x"):
    """Return the values of the column `name` in the next epoch, whether or not `frame` is batched."""
    values = [row[name] for row in frame]
    return [value for batch in values for value in batch.tolist()] if frame.plan.is_batched else values


def build_detection_frame(directory, count=4):
    """Return `count` images of 40 x 20 pixels, each with a cat at (4, 2, 12, 10) and a dog at (20, 0, 40, 20)."""
    Image.new("RGB", (40, 20), (200, 100, 0)).save(directory / "a.png")
    objects = [(1, [4, 2, 8, 8]), (2, [20, 0, 20, 20])]
    dataset = {
        "images": [{"id": index, "file_name": "a.png", "width": 40, "height": 20} for index in range(count)],
        "annotations": [
            {"id": 2 * index + category_id, "image_id": index, "category_id": category_id, "bbox": box}
            for index in range(count)
            for category_id, box in objects
        ],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    }
    (directory / "a.json").write_text(json.dumps(dataset))
    return DataFrame.from_coco(directory / "a.json", images=directory)
