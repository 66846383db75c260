"""Checks an installed package with no test dependencies: `python -I tests/smoke.py`."""

import importlib
import json
import pkgutil
import platform
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector

MODELS = Path(__file__).parent / "detector/released_models"


def import_all_modules():
    package = importlib.import_module("feedframe")
    names = [module.name for module in pkgutil.walk_packages(package.__path__, "feedframe.")]
    assert {"feedframe.cli", "feedframe.dataframe", "feedframe.detector", "feedframe.ops"} < set(names)
    skipped_suffixes = (".__main__", ".albumentations_adapter", ".torchvision_adapter")  # An adapter needs its library.
    return [importlib.import_module(name) for name in names if not name.endswith(skipped_suffixes)]


def check_batches(directory):
    """Each JPEG is one gray level, which geometric augmentation preserves."""
    levels = [60, 180]
    for label, level in enumerate(levels):
        (directory / f"class_{label}").mkdir()
        for index in range(4):
            Image.new("RGB", (48 + index, 40), (level,) * 3).save(directory / f"class_{label}/{index}.jpg")
    frame = DataFrame.from_folder(directory).shuffle().read_image("path")
    batches = list(frame.random_resized_crop("image", 16).random_flip("image").batch(4).options(workers=2))
    assert [batch["image"].shape for batch in batches] == [(4, 3, 16, 16)] * 2
    for batch in batches:
        for image, label in zip(batch["image"], batch["label"], strict=True):
            np.testing.assert_allclose(image.numpy(), levels[label], atol=1)


def check_detection():
    expected = json.loads((MODELS / "expected.json").read_text())["diounms"]
    image = (np.arange(40 * 120 * 3).reshape(40, 120, 3) * 37 % 251).astype(np.uint8)
    detector = Detector.load(MODELS / "diounms.gguf", device="cpu", precision="fp32")
    detections = detector.detect(image, 0.01, iou=0.05)
    assert detections.labels.tolist() == expected["labels"]
    np.testing.assert_allclose(detections.boxes, expected["boxes"], atol=0.06)


if __name__ == "__main__":
    modules = import_all_modules()
    with TemporaryDirectory() as directory:
        check_batches(Path(directory))
    check_detection()
    print(f"Smoke test passed on Python {platform.python_version()}: {len(modules)} modules imported.")
