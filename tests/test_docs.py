"""Runs the manual. A page's `python` blocks share a namespace; blocks marked `py` are only shown."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


ROOT = Path(__file__).resolve().parents[1]
MANUAL = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
EXAMPLES = {name: blocks for name, page in MANUAL.items() if (blocks := extract_examples(page))}
PUBLIC_FILES = {
    "yolov3-tiny.weights": "models/yolov3-tiny.weights",
    "yolox_nano.onnx": "onnx/yolox_nano.onnx",
    "FastestDet.onnx": "onnx/FastestDet.onnx",
    "dog.jpg": "darknet-photos/dog.jpg",
    "instances_val2017.json": "coco/instances_val2017.json",
    "val2017": "coco/val2017",
    "rubiks": "datasets/roboflow_yolo_rubiks",
}


def write_sample_images(directory):
    """photos/{cat,dog}/{0..11}.jpg, and a label map for each under masks/."""
    rng = np.random.default_rng(0)
    for name in (f"{animal}/{number}" for animal in ("cat", "dog") for number in range(12)):
        size = tuple(rng.integers(60, 120, 2))
        for path, pixels in [
            (directory / f"photos/{name}.jpg", rng.integers(0, 256, (*size, 3), np.uint8)),
            (directory / f"masks/{name}.png", rng.integers(0, 3, size, np.uint8)),
        ]:
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)


def run_examples(page_name, blocks, request):
    """Execute `blocks` in one namespace, in a temporary directory with the files that they read."""
    directory = request.getfixturevalue("tmp_path")
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.chdir(directory)
    write_sample_images(directory)
    for name, source in PUBLIC_FILES.items():
        if any(f'"{name}' in block for block in blocks):
            (directory / name).symlink_to(request.getfixturevalue("data") / source)
    if any("Detector.load()" in block for block in blocks):  # Provide the weights, so that nothing is downloaded.
        (directory / "models").mkdir()
        weights_path = "models/yolov3-tiny.weights"
        (directory / weights_path).symlink_to(request.getfixturevalue("data") / weights_path)
        monkeypatch.setattr("feedframe.detector.models.pretrained.get_cache_directory", lambda: directory)
    if any("from ultralytics" in block for block in blocks):
        request.getfixturevalue("ultralytics")
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{page_name}, example {number}", "exec"), namespace)


@pytest.mark.parametrize("page_name", EXAMPLES)
def test_examples_run(page_name, request):
    run_examples(page_name, EXAMPLES[page_name], request)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", MANUAL.values(), ids=MANUAL)
def test_link_targets_exist(page):
    for link in re.findall(r"\]\((?!\w+://)([^)]+)\)", read_prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link
