"""Compares the rows of the manual's Ultralytics recipe with those of Ultralytics' own dataset."""

import random

import numpy as np
from PIL import Image
from scipy.stats import ks_2samp

from feedframe.dataframe import DataFrame
from tests.test_docs import EXAMPLES

SAMPLE_COUNT = 400


def describe_row(image, boxes):
    """Return the object count, the largest box's area, the padded fraction, and the color's value and chroma."""
    pixels = image[::4, ::4].reshape(-1, 3).astype(int)
    chroma = np.ptp(pixels, axis=1)
    max_area = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).max(initial=0)
    # Without scaling, boxes have one size, which the two libraries round differently.
    return len(boxes), round(max_area / 250), (chroma < 3).mean(), pixels[:, 0].max(), chroma.max()


def test_rows_are_distributed_as_in_ultralytics(ultralytics, tmp_path):
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset
    from ultralytics.utils.ops import xywh2xyxy

    for directory in ("images", "labels"):
        (tmp_path / directory).mkdir()
    for index in range(SAMPLE_COUNT // 10):
        Image.new("RGB", (200, 150), (150, 100, 80)).save(tmp_path / f"images/{index}.png")
        (tmp_path / f"labels/{index}.txt").write_text("0 0.3 0.3 0.4 0.4\n0 0.8 0.75 0.2 0.3\n")
    (tmp_path / "data.yaml").write_text("train: images\nnames: [object]\n")

    recipe = {}
    exec(EXAMPLES["docs/recipe-ultralytics.md"][0].partition("\ncoco = ")[0], recipe)
    frame = recipe["augment"](DataFrame.from_annotations(tmp_path / "data.yaml", split="train").repeat(10))
    actual = [describe_row(row["image"], row["boxes"]) for row in frame]

    config = get_cfg(overrides={"imgsz": recipe["SIZE"]})
    config.augmentations = []
    dataset = build_yolo_dataset(config, str(tmp_path / "images"), 16, {"names": {0: "object"}, "channels": 3})
    random.seed(0)
    np.random.seed(0)
    rows = (dataset[index % len(dataset)] for index in range(SAMPLE_COUNT))
    expected = [
        describe_row(row["img"].permute(1, 2, 0).numpy(), xywh2xyxy(row["bboxes"]).numpy() * recipe["SIZE"])
        for row in rows
    ]
    assert ks_2samp(actual, expected).pvalue.min() > 1e-3
