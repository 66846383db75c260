"""Drives the Triton kernel: decodes and stages a recipe's sources, uploads them and launches the passes."""

from __future__ import annotations

import importlib.util
import threading
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.errors import InputError
from feedframe.ops.gpu_rendering.descriptors import GROUP_CHANNEL_COUNT
from feedframe.ops.gpu_rendering.mirror import DeviceMirror, ResidentPixels
from feedframe.ops.gpu_rendering.staging import stage_recipe
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.rendering.cpu_renderer import Layout, require_renderable
from feedframe.ops.runtime import gpu
from feedframe.ops.runtime.lazy_imports import TorchDevice, torch

TILE_PIXELS = 256
COMPILE_OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}
_NHWC_AXES = {"NCHW": (0, 2, 3, 1), "NHWC": (0, 1, 2, 3)}
_MAX_STAGED_PIXELS = 1 << 25
"""Rows are decoded and uploaded in groups of about this many source pixels, which bounds the host memory."""
_launch_lock = threading.Lock()
"""Without it, every worker would compile the kernel for its first launch."""


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise InputError(
            'rendering on a GPU requires Triton, which runs on Linux: pip install ".[gpu]" in a clone of Feedframe. '
            "To render on the CPU, omit device= and call copy_to_gpu() after batch"
        )


@dataclass(frozen=True)
class GpuRenderer:
    """Renders on a side stream of `device`. Sources that one of `mirrors` holds are not uploaded."""

    device: TorchDevice
    mirrors: tuple[DeviceMirror, ...] = ()

    def allocate_batch(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """The caller must call `record_stream_usage` on any other stream that uses the batch."""
        return gpu.allocate_on_stream(shape, dtype, gpu.get_device_streams(self.device).render)

    def render(self, recipe: Recipe, output: torch.Tensor, layout: Layout) -> None:
        """Render all images into `output`, consecutive rows of `allocate_batch`, and wait until they are complete."""
        count, height, width, channels = (output.shape[axis] for axis in _NHWC_AXES[layout])
        if (count, channels) != (len(recipe), recipe.channels) or (recipe.sizes != (height, width)).any():
            raise ValueError(f"the {layout} output shape {tuple(output.shape)} does not match the recipe's images")
        require_renderable(height, width)
        residents = self._update_mirrors(recipe)
        windows = recipe.layers["window"]
        areas = (windows[..., 2] - windows[..., 0]) * (windows[..., 3] - windows[..., 1])
        # A row counts only its largest layer, because the rows of a mosaic share their sources.
        staged_pixels = areas.max(axis=1, initial=0, where=_find_device_addresses(recipe, residents) == 0).cumsum()
        boundaries = np.flatnonzero(np.diff(staged_pixels // _MAX_STAGED_PIXELS)) + 1
        for start, end in pairwise([0, *boundaries.tolist(), count]):
            part = recipe.take(slice(start, end)) if len(boundaries) else recipe
            self._render_decoded(part.with_decoded_sources(), output[start:end], layout)

    def _update_mirrors(self, recipe: Recipe) -> list[ResidentPixels]:
        addresses = recipe.layers["address"]
        return [resident for mirror in self.mirrors if (resident := mirror.update_resident_pixels(addresses))]

    def _render_decoded(self, recipe: Recipe, output: torch.Tensor, layout: Layout) -> None:
        from feedframe.ops.gpu_rendering.triton_kernel import render_tiles

        residents = self._update_mirrors(recipe)
        staged = stage_recipe(recipe, _find_device_addresses(recipe, residents), self.device)
        (height, width), channel_count = recipe.sizes[0].tolist(), recipe.channels
        pixel_count = height * width
        grid = len(recipe) * ceil_divide(pixel_count, TILE_PIXELS), ceil_divide(channel_count, GROUP_CHANNEL_COUNT)
        strides = (1, pixel_count) if layout == "NCHW" else (channel_count, 1)
        counts = recipe.layers.shape[1], recipe.steps.shape[1], staged.contrast_count
        output_format = width, pixel_count, *strides, int(recipe.dtype == np.uint8), channel_count
        # The block waits for the stream, so `staged` and `residents` outlive the copy and the kernels.
        with gpu.run_on_stream(gpu.get_device_streams(self.device).render):
            buffer = torch.from_numpy(staged.buffer).to(self.device, non_blocking=True)
            with _launch_lock:
                for pass_index in range(staged.contrast_count + 1):
                    arguments = buffer, output, *staged.sections, *counts, pass_index, *output_format, TILE_PIXELS
                    render_tiles[grid](*arguments, **COMPILE_OPTIONS)


def _find_device_addresses(recipe: Recipe, residents: list[ResidentPixels]) -> NDArray[np.int64]:
    """Return the device address of each layer's source, or 0 if it is not resident."""
    layers = recipe.layers
    device_addresses = np.zeros(layers.shape, np.int64)
    for resident in residents:
        ends = layers["address"] + layers["window"][..., 3] * layers["row_bytes"]
        device_addresses |= resident.translate_addresses(layers["address"], ends)
    return device_addresses
