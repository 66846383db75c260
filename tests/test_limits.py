"""Exceeding each limit of docs/limits.md raises a clear error, within bounded memory and CPU time."""

import io
import json
import os
import struct
import subprocess
import sys
import zlib

import pytest
from PIL import Image

from tests.support.darknet_files import SMALL_CFG, write_small_model
from tests.support.dataset_files import YAML, build_coco_dataset, format_voc_annotation, write_files, write_yolo_dataset

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux resource limits")

# One process runs all cases, since the imports take longer than all the cases together.
RESOURCE_LIMITED_PROGRAM = """
import json, resource, sys, time
from pathlib import Path
import gguf, yaml, feedframe.dataframe.formats.csv
from feedframe.dataframe import DataFrame
from feedframe.detector import Evaluator
from feedframe.detector.models.loader import load_model
from feedframe.ops import InputError, read_image

READERS = {
    "image": read_image,
    "mask": lambda path: DataFrame({"a": ["images/a.jpg"], "b": [path]}).read_image("a").read_mask("b")[0],
    "dataset": DataFrame.from_annotations,
    "results": lambda path: Evaluator(DataFrame.from_coco("truth.json")).load_results(path),
    "cfg": lambda path: load_model("small.weights", cfg=path),
    "names": lambda path: load_model("small.weights", names=path),
    "model": load_model,
}
mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (512 << 20), -1))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for reader, path in json.load(sys.stdin):
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10, -1))
    try:
        READERS[reader](path)
        print("accepted", flush=True)
    except InputError as error:
        print(repr(str(error)), flush=True)
"""
MIB = 1 << 20
SIDE = 30_000


def encode_patched_image(format, old_values, new_values):
    """Encode a small image, and replace each byte string of `old_values` with that of `new_values`."""
    Image.new("L", (37, 41)).save(file := io.BytesIO(), format)
    content = file.getvalue()
    for original, replacement in zip(old_values, new_values, strict=True):
        assert original in content
        content = content.replace(original, replacement)
    return content


def create_oversized_image(format, struct_format):
    return encode_patched_image(
        format, [struct.pack(struct_format, side) for side in (37, 41)], [struct.pack(struct_format, SIDE)] * 2
    )


def create_oversized_png():
    header = b"IHDR" + struct.pack(">2I5B", SIDE, SIDE, 8, 0, 0, 0, 0)
    content = encode_patched_image("PNG", [], [])
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def create_oversized_webp():
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "WEBP", lossless=True)
    content = file.getvalue()
    return content[:21] + struct.pack("<I", 15_999 << 14 | 15_999) + content[25:]


def create_gguf(tensor_count=0, key_count=0, body=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensor_count, key_count) + body + bytes(100_000)


def create_gguf_with_list(item_type, length):
    return create_gguf(key_count=1, body=struct.pack("<Q1sIIQ", 1, b"k", 9, item_type, length))


def create_gguf_with_tensor(*shape):
    return create_gguf(1, body=struct.pack(f"<Q1sI{len(shape)}QIQ", 1, b"t", len(shape), *shape, 0, 0))


NESTED_ENTITIES = "".join(f"<!ENTITY e{n + 1} '{f'&e{n};' * 10}'>" for n in range(12))
DEFAULT_ATTRIBUTES = "".join(f" a{n} CDATA 'x'" for n in range(1000))
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
NESTED_ARRAYS = "[" * MIB
PILLOW_LIMIT_MESSAGE = "Pillow's limit of 178,956,970"

CASES = {
    "huge.jpg": ("image", create_oversized_image("JPEG", ">H"), "limit of 268,435,456 pixels"),
    "huge.png": ("image", create_oversized_png(), PILLOW_LIMIT_MESSAGE),
    "huge.bmp": ("image", create_oversized_image("BMP", "<I"), PILLOW_LIMIT_MESSAGE),
    "huge.gif": ("image", create_oversized_image("GIF", "<H"), PILLOW_LIMIT_MESSAGE),
    "huge.tif": ("image", create_oversized_image("TIFF", "<I"), PILLOW_LIMIT_MESSAGE),
    "huge.webp": ("image", create_oversized_webp(), PILLOW_LIMIT_MESSAGE),
    "huge.pgm": ("image", b"P5 30000 30000 255 ", PILLOW_LIMIT_MESSAGE),
    "mask.png": ("mask", create_oversized_png(), PILLOW_LIMIT_MESSAGE),
    "film.jpg": ("image", 2048 * MIB + 1, "limit of 2,048 MiB"),
    "script.jpg": ("image", encode_patched_image("EPS", [], []), "PostScript"),
    "long.cfg": ("cfg", MIB + 1, "limit of 1 MiB"),
    "deep.cfg": ("cfg", SMALL_CFG + "[dropout]\n" * 50_000, "limit is 1,024"),
    "wide.cfg": ("cfg", SMALL_CFG.replace("filters=8", "filters=1e12"), "1,073,741,824 weights"),
    "tall.cfg": ("cfg", SMALL_CFG.replace("height=32", "height=1e12"), "4,294,967,296 values"),
    "window.cfg": ("cfg", SMALL_CFG.replace("size=4", "size=256"), "limit of 255"),
    "classes.cfg": ("cfg", SMALL_CFG.replace("classes=2", "classes=32769"), "limit of 32,768"),
    "anchors.cfg": ("cfg", SMALL_CFG.replace("20,10", "20,1e38"), "up to 1,048,576"),
    "long.names": ("names", MIB + 1, "limit of 1 MiB"),
    "endless.weights": ("model", 8192 * MIB + 3, "extra bytes"),
    "keys.gguf": ("model", create_gguf(key_count=257), "limit is 256"),
    "tensors.gguf": ("model", create_gguf(tensor_count=5121), "limit is 5,120"),
    "list.gguf": ("model", create_gguf_with_list(0, 33_793), "limit is 33,792"),
    "endless.gguf": ("model", create_gguf_with_list(0, 2**63), "list items in only"),
    "nested.gguf": ("model", create_gguf_with_list(9, 1), "nests lists"),
    "text.gguf": ("model", create_gguf(key_count=1, body=struct.pack("<Q", 2**40)), "truncated or corrupt"),
    "tensor.gguf": ("model", create_gguf_with_tensor(2**20, 2**20), "truncated or corrupt"),
    "long.yaml": ("dataset", MIB + 1, "limit of 1 MiB"),
    "deep.yaml": ("dataset", "- " * 100_000, "32 levels"),
    "aliases.yaml": ("dataset", YAML + ALIASES, "100 aliases"),
    "classes.yaml": ("dataset", "train: images\nnc: 999999999", "up to 100,000"),
    "long.data": ("dataset", MIB + 1, "limit of 1 MiB"),
    "list.txt": ("dataset", 256 * MIB + 1, "limit of 256 MiB"),
    "labels/a.txt": ("dataset", 16 * MIB + 1, "limit of 16 MiB"),
    "long.xml": ("dataset", 16 * MIB + 1, "limit of 16 MiB"),
    "deep.xml": ("dataset", "<annotation>" + "<a>" * MIB, "depth in document: 256"),
    "laughs.xml": (
        "dataset",
        f"<!DOCTYPE a [<!ENTITY e0 'x'>{NESTED_ENTITIES}]><annotation>&e12;",
        "entity amplification",
    ),
    "defaults.xml": (
        "dataset",
        f"<!DOCTYPE a [<!ATTLIST a{DEFAULT_ATTRIBUTES}>]><annotation>" + "<a/>" * MIB,
        "entity amplification",
    ),
    "long-cvat.xml": ("dataset", 1024 * MIB + 1, "limit of 1,024 MiB"),
    "far.xml": ("dataset", format_voc_annotation(("cat", [0, 0, 1e300, 1])), "limit of 2,147,483,647"),
    "long.csv": ("dataset", 1024 * MIB + 1, "limit of 1,024 MiB"),
    "long.json": ("dataset", 8192 * MIB + 1, "limit of 8,192 MiB"),
    "deep.json": ("dataset", '{"info":' + NESTED_ARRAYS, "nests deeper"),
    "far.json": (
        "dataset",
        build_coco_dataset({1: "cat"}, {"category_id": 1, "bbox": [0, 0, 1e308, 1e308]}),
        "too large",
    ),
    "wide.json": ("dataset", {"images": [{"id": 1, "file_name": "a", "width": 2**63}]}, "<= 2147483647"),
    "long-results.json": ("results", 8192 * MIB + 1, "limit of 8,192 MiB"),
    "deep-results.json": ("results", '[{"mask":' + NESTED_ARRAYS, "nests deeper"),
}
"""Maps a file name to its reader, its content or size in bytes, and the text that the error must contain."""
HEADERS = {"long-cvat.xml": "<annotations><version/>"}
ENTRY_FILES = {"list.txt": "listed.yaml", "labels/a.txt": "data.yaml"}


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    root = write_yolo_dataset(tmp_path_factory.mktemp("limits"))
    write_files(
        root,
        {"listed.yaml": "train: list.txt\nnc: 2", "truth.json": build_coco_dataset({1: "cat"}, {"category_id": 1})},
    )
    write_small_model(root)
    for name, (_, content, _) in CASES.items():
        write_files(root, {name: HEADERS.get(name, b"") if isinstance(content, int) else content})
        if isinstance(content, int):
            os.truncate(root / name, content)  # A sparse file uses no disk space.
    calls = [(reader, ENTRY_FILES.get(name, name)) for name, (reader, *_) in CASES.items()]
    result = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_PROGRAM],
        input=json.dumps(calls),
        cwd=root,
        capture_output=True,
        text=True,
    )
    for name in CASES:
        (root / name).unlink()
    assert result.returncode == 0, result.stdout + result.stderr
    return dict(zip(CASES, result.stdout.splitlines(), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_error_names_file_and_limit(messages, name):
    assert name in messages[name]
    assert CASES[name][2] in messages[name]
