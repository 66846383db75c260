"""Passes mutated copies of small files to their readers, which may raise only InputError or OSError.

The tests run a few seeded rounds. To run more: python -m tests.support.fuzzing ROUNDS [SEED]
"""

import json
import logging
import os
import random
import re
import sys
import tempfile
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats.inspection import inspect_dataset
from feedframe.detector import Evaluator
from feedframe.detector.models.loader import load_model
from feedframe.detector.models.writer import save_model
from feedframe.ops.codecs.image_decoder import ImageFile
from feedframe.ops.errors import InputError
from tests.support.darknet_files import SMALL_CFG, write_small_model
from tests.support.dataset_files import (
    BOX,
    ROW,
    build_coco_dataset,
    format_cvat,
    format_cvat_image,
    format_labelme,
    format_voc_annotation,
    write_files,
    write_zip,
)

# No token is a path such as / or .., which would direct a reader outside the temporary directory.
TOKENS = [
    *b"""0 -1 1 255 256 0.5 -0.0 1e38 1e308 1e999 nan inf 4294967296 9223372036854775808 null true
    [] {} [[ "" " ' , ; : = # < > & &a *a - ? \\u0000 \\ud800 \\ %s""".split(),
    *(b"", b" ", b"\n", b"\r", b"\t", b"\0", b"\xff", "²é".encode(), b"9" * 5000, b"a" * 300),
]
BOUNDARY_INTEGERS = [0, 1, 2, 3, 8, 9, 12, 30, 255, 2**16, 2**31, 2**32 - 1, 2**63, 2**64 - 1]


def mutate_content(content, rng, is_binary=False):
    for _ in range(rng.choice((1, 1, 2, 4))):
        start = rng.randrange(len(content) + 1)
        end, random_value = start + rng.choice((0, 1, 4, 30)), rng.random()
        if random_value < 0.6 and is_binary:
            replacement = rng.choice(BOUNDARY_INTEGERS).to_bytes(8, "little")[: rng.choice((1, 4, 8))]
            end = start + len(replacement)
        elif random_value < 0.6 and (tokens := list(re.finditer(rb"[\w.]+", content))):
            (start, end), replacement = rng.choice(tokens).span(), rng.choice([*TOKENS, rng.choice(tokens)[0]])
        elif random_value < 0.8:
            replacement = rng.choice(TOKENS)
        elif random_value < 0.95:
            replacement = content[start:end] * rng.randrange(3)
        else:
            end, replacement = len(content), b""
        content = content[:start] + replacement + content[end:]
    return content


def read_dataset(path):
    with suppress(InputError):
        json.dumps(inspect_dataset(path).to_dict(), allow_nan=False)
    frame = DataFrame.from_annotations(path)
    evaluator = Evaluator(frame)
    for row in map(frame.__getitem__, range(len(frame))):
        boxes, labels = row["boxes"], row["labels"]
        assert np.isfinite(boxes).all()
        assert (boxes[:, 2:] > boxes[:, :2]).all()
        assert ((labels >= 0) & (labels < len(frame.classes))).all()
        evaluator.update([row["image_id"]], [boxes], [np.ones(len(boxes))], [labels])
    assert 0 <= evaluator.compute().ap <= 1


def read_results(path):
    evaluator = Evaluator(DataFrame.from_coco(path.with_name("truth.json")))
    evaluator.load_results(path)
    evaluator.compute().save_html(path.with_name("report.html"))


def read_model(path):
    model = load_model(path)
    assert len(model.names) == model.network.heads[0].classes
    for index, layer in model.weights.items():
        assert layer.kernels.shape == model.network.get_kernel_shape(index)


def read_image(path):
    file = ImageFile(path)
    if max(file.size) < 1000:  # Larger images only add run time.
        assert file.decode_pixels().shape == (*file.size, 3)
        assert file.decode_labels().shape == file.size


IMAGE_NAMES = [f"image.{suffix}" for suffix in ("jpg", "png", "bmp", "gif", "tif", "webp", "avif", "ppm")]
GROUND_TRUTH = build_coco_dataset(
    {1: "cat", 7: "dog"}, {"category_id": 7, "area": 400, "iscrowd": 0}, {"category_id": 1}
)
FILES = {
    "a.jpg": None,
    "a.txt": ROW + "0 0.1 0.1 0.3 0.1 0.2 0.4\n",
    "data.yaml": "train: [list.txt]\nnc: 2\nkpt_shape: [2, 3]\nnames:\n  0: cat\n  1: 'dog'\n",
    "obj.data": "classes = 2\ntrain = list.txt\nnames = obj.names\n",
    "obj.names": "cat\ndog\n",
    "list.txt": "a.jpg\n",
    "a.xml": format_voc_annotation(("cat", BOX), ("dog", BOX, "<difficult>1</difficult>")),
    "cvat.xml": format_cvat(
        format_cvat_image(
            "a.jpg",
            '<box label="cat" xtl="40" ytl="15" xbr="60" ybr="35" rotation="30"/>',
            '<polygon label="dog" points="1,2;30,4;5,40" group_id="1"/>',
        ),
        labels=("cat", "dog"),
    ),
    "labelme.json": format_labelme(("cat", "rectangle", [[40, 15], [60, 35]]), ("dog", "circle", [[9, 9], [5, 6]])),
    "boxes.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n" + "a.jpg,100,50,cat,40,15,60,35\n" * 2,
    "truth.json": GROUND_TRUTH | {"image_folder": "images"},
    "results.json": '[{"image_id": 1, "category_id": 7, "bbox": [40, 15, 20, 20], "score": 0.9}]',
    "small.names": "cat\ndog\n",
}
TARGETS = {
    "a.txt": (read_dataset, "data.yaml"),
    "data.yaml": (read_dataset, "data.yaml"),
    "obj.data": (read_dataset, "obj.data"),
    "obj.names": (read_dataset, "obj.data"),
    "list.txt": (read_dataset, "obj.data"),
    "a.xml": (read_dataset, "a.xml"),
    "cvat.xml": (read_dataset, "cvat.xml"),
    "labelme.json": (read_dataset, "labelme.json"),
    "voc.zip": (read_dataset, "voc.zip"),
    "boxes.csv": (read_dataset, "boxes.csv"),
    "truth.json": (read_dataset, "truth.json"),
    "results.json": (read_results, "results.json"),
    "small.cfg": (read_model, "small.weights"),
    "small.names": (read_model, "small.weights"),
    "small.weights": (read_model, "small.weights"),
    "model.gguf": (read_model, "model.gguf"),
} | {name: (read_image, name) for name in IMAGE_NAMES}
"""Maps the file to mutate to its reader function and the file passed to that function."""


def find_crashes(directory, name, round_count, seed=0):
    """Yield (content, error) for each mutation of `name` that raises neither InputError nor OSError."""
    weights = write_small_model(write_files(directory, FILES))
    write_zip(directory / "voc.zip", {"a.xml": FILES["a.xml"]})
    extra_layers = "[route]\nlayers=-1,1\ngroups=2\ngroup_id=1\n[shortcut]\nfrom=-2\n[upsample]\nstride=1\n"
    (directory / "small.cfg").write_text(SMALL_CFG.replace("stride=4\n", f"stride=4\n{extra_layers}"))
    save_model(load_model(weights), directory / "model.gguf")
    if name in IMAGE_NAMES:
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.linear_gradient("L").resize((12, 8)).save(directory / name, exif=exif)
    (read_file, entry_file), original_content = TARGETS[name], (directory / name).read_bytes()
    read_file(directory / entry_file)
    rng = random.Random(f"{name} {seed}")
    for _ in range(round_count):
        content = mutate_content(
            original_content, rng, is_binary=name.endswith((".weights", ".gguf", ".zip", *IMAGE_NAMES))
        )
        (directory / name).write_bytes(content)
        try:
            read_file(directory / entry_file)
        except InputError, OSError:
            pass
        except Exception as error:
            yield content, error


def main(round_count, seed=0):
    logging.disable()
    warnings.filterwarnings("ignore", module="PIL")
    reported_locations = set()
    for name in TARGETS:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["FEEDFRAME_CACHE"] = f"{directory}/cache"
            for content, error in find_crashes(Path(directory), name, round_count, seed):
                location = traceback.format_tb(error.__traceback__)[-2:]
                if (name, *location) not in reported_locations:
                    reported_locations.add((name, *location))
                    print(f"{name}: {content!r:.400}\n{''.join(location)}{error!r:.200}\n", flush=True)
        print(f"{name}: {round_count} rounds done", flush=True)
    return bool(reported_locations)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
