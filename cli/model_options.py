"""The model and runtime options that the commands share."""

import argparse
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from feedframe.ops.runtime.distributed import get_world_size

if TYPE_CHECKING:
    from feedframe.detector import Detector


def add_network_options(group: argparse._ArgumentGroup, *, include_fit: bool = True) -> None:
    add = group.add_argument
    add("--cfg", help="network cfg (default: from the GGUF or next to the weights, else YOLOv3-tiny)")
    add("--names", help="class names file, one per line (default: the model's, else COCO's)")
    add("--size", type=parse_size, metavar="N|HxW", help="the network's input size (default: the model's)")
    add("--mask", type=parse_mask, metavar="I,J,K", help="the anchor indices of the last head")
    if include_fit:
        add("--fit", metavar="letterbox|stretch", help="how images are resized (default: the model's)")


def add_model_group(parser: argparse.ArgumentParser, *, include_fit: bool = True) -> argparse._ArgumentGroup:
    """`include_fit` is False for training, which also takes no ONNX model."""
    group = parser.add_argument_group("model")
    formats = "darknet weights, GGUF or ONNX" if include_fit else "darknet weights or GGUF"
    group.add_argument("-m", "--model", metavar="FILE", help=f"{formats} (default: download YOLOv3-tiny)")
    add_network_options(group, include_fit=include_fit)
    return group


def add_runtime_group(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("runtime")
    add = group.add_argument
    add("-d", "--device", type=parse_device, default="auto", help="cpu, cuda, cuda:N or auto (GPU if available)")
    add("-t", "--threads", type=int, metavar="N", help="thread count (default: one per core)")
    return group


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_inference_options(parser, add_model_group(parser))


def add_inference_options(parser: argparse.ArgumentParser, model_group: argparse._ArgumentGroup) -> None:
    add = model_group.add_argument
    add("--family", help="an ONNX model's layout, such as yolox (default: from its tensor names and metadata)")
    add("--tile", type=parse_size, metavar="N|HxW", help="also run the model on overlapping tiles of this size")
    add("--tile-overlap", type=float, metavar="FRACTION", help="the overlap of adjacent tiles (default: 0.2)")
    add = add_runtime_group(parser).add_argument
    add("--backend", default="auto", help="cpu (optimized kernels), torch or auto")
    add("--precision", default="auto", help="fp32 or auto")
    add("--batch-size", type=int, metavar="N", help="images per batch on each thread")


def parse_device(text: str) -> str:
    """Convert ggml's device names to torch's: CUDA0 becomes cuda:0."""
    return re.sub(r"^cuda(?=\d)", "cuda:", text.lower())


def parse_size(text: str) -> tuple[int, int]:
    height, separator, width = text.lower().partition("x")
    return int(height), int(width if separator else height)


def parse_mask(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def get_network_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return get_provided_options(arguments, "cfg", "names", "size", "mask", "fit")


def get_tile_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return get_provided_options(arguments, "tile", "tile_overlap")


@contextmanager
def join_process_group(arguments: argparse.Namespace) -> Iterator[None]:
    """Join the process group if a launcher started several ranks. Ranks other than 0 log only errors."""
    from feedframe.detector import ranks

    if get_world_size() == 1:
        yield
        return
    from feedframe.detector.backends.factory import resolve_backend_device

    with ranks.joined(resolve_backend_device(arguments.backend, arguments.device)):
        if not ranks.is_first():
            logging.getLogger("feedframe").setLevel(logging.ERROR)
        yield


def load_detector(arguments: argparse.Namespace) -> "Detector":
    from feedframe.detector import Detector

    options = get_provided_options(arguments, "family", "device", "backend", "precision", "threads")
    return Detector.load(arguments.model, **get_network_options(arguments), **options)


def get_provided_options(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the options in `names` that are set, so that the library's defaults apply to the rest."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}
