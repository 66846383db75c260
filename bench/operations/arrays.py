"""The functions of `feedframe.ops`."""

from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from bench.classification import decode_with_opencv
from bench.operations.case import BenchmarkCase, BenchmarkInputs, CaseTable, Task
from feedframe import ops

_OPENCV_MODES = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "cubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
}


def create_cases(inputs: BenchmarkInputs) -> CaseTable:
    table: CaseTable = {
        f"ops.read_image, {suffix}": partial(_create_read_image_case, inputs, suffix) for suffix in ("jpg", "png")
    }
    table |= {
        f"ops.interpolate, {mode}": partial(_create_interpolate_case, inputs, mode, np.uint8) for mode in _OPENCV_MODES
    }
    return table | {
        "ops.interpolate, antialias": partial(_create_interpolate_case, inputs, "bilinear", np.uint8, antialias=True),
        "ops.interpolate, float32": partial(_create_interpolate_case, inputs, "bilinear", np.float32),
        "ops.conv2d, 3x3": partial(_create_conv2d_case, inputs, 3),
        "ops.conv2d, 1x1": partial(_create_conv2d_case, inputs, 1),
        "ops.conv2d, stride 2": partial(_create_conv2d_case, inputs, 3, stride=2),
        "ops.conv2d, depthwise": partial(_create_conv2d_case, inputs, 3, depthwise=True),
    }


def _create_read_image_case(inputs: BenchmarkInputs, suffix: str) -> BenchmarkCase:
    Image.fromarray(inputs.images[0]).save(path := str(inputs.directory / f"one.{suffix}"), quality=90)
    baselines: dict[str, Task] = {
        "OpenCV": partial(decode_with_opencv, path),
        "Pillow": lambda: np.asarray(Image.open(path)),
    }
    return BenchmarkCase(partial(ops.read_image, path), baselines)


def _create_interpolate_case(inputs: BenchmarkInputs, mode: Any, dtype: type, antialias: bool = False) -> BenchmarkCase:
    image, size = inputs.images[0].astype(dtype), inputs.select_by_size((24, 24), (224, 224))
    planar = torch.from_numpy(image)[None].permute(0, 3, 1, 2)
    options: dict[str, Any] = {"mode": mode.replace("cubic", "bicubic"), "antialias": antialias}
    baselines: dict[str, Task] = {}
    if mode != "area":  # Torch's area mode averages whole pixels only, and does not support uint8.
        baselines["torch"] = lambda: functional.interpolate(planar, size, **options)[0].permute(1, 2, 0)
    if antialias:
        baselines["Pillow"] = partial(Image.fromarray(image).resize, size, Image.Resampling.BILINEAR)
    else:
        baselines["OpenCV"] = partial(cv2.resize, image, size, interpolation=_OPENCV_MODES[mode])
    return BenchmarkCase(partial(ops.interpolate, image, size, mode, antialias=antialias), baselines)


def _create_conv2d_case(inputs: BenchmarkInputs, size: int, stride: int = 1, depthwise: bool = False) -> BenchmarkCase:
    count, channels, side = inputs.select_by_size((1, 16, 16), (4, 128, 52))
    rng, groups = np.random.default_rng(0), channels if depthwise else 1
    images = rng.random((count, side, side, channels), np.float32).transpose(0, 3, 1, 2)
    kernels = rng.random((channels, channels // groups, size, size), np.float32)
    options: dict[str, Any] = {"stride": stride, "padding": size // 2, "groups": groups}
    baselines = {
        f"torch, {name}": partial(
            functional.conv2d,
            *(torch.from_numpy(array).contiguous(memory_format=memory_format) for array in (images, kernels)),
            **options,
        )
        for name, memory_format in (("channels last", torch.channels_last), ("planar", torch.contiguous_format))
    }
    return BenchmarkCase(partial(ops.conv2d, images, kernels, **options), baselines)
