"""The Triton kernel that renders a staging buffer into a batch.

A program renders `TILE_PIXELS` consecutive pixels of one image, for a group of three channels. Consecutive threads hold
consecutive pixels, so their source loads share cache lines and their stores coalesce.

A contrast step needs the mean of the entire image, so each one adds a launch that only accumulates that mean. Later
launches resample the sources again, which needs no intermediate image in GPU memory.
"""

import triton
import triton.language as tl

from feedframe.ops.gpu_rendering.descriptors import GROUP_CHANNEL_COUNT, MEAN_SCALE, ROW
from feedframe.ops.gpu_rendering.triton_colors import (
    CONTRAST,
    KIND,
    STEP_WORDS,
    apply_color_step,
    clamp_to_unit,
    round_to_level,
)
from feedframe.ops.gpu_rendering.triton_layers import LAYER_WORDS, composite_layer
from feedframe.ops.gpu_rendering.triton_records import get_word_indices

_FILL, _LAYER_COUNT, _CONTRAST_COUNT, _ROW_WORDS = get_word_indices(ROW, "fill", "layer_count", "contrast_count")
_GROUP_CHANNEL_COUNT = tl.constexpr(GROUP_CHANNEL_COUNT)
_MEAN_SCALE = tl.constexpr(MEAN_SCALE)

# Triton would compile a variant for each integer argument that is 1 or a multiple of 16.
_RUN_TIME_ARGUMENTS = [
    *("output", "layers_offset", "steps_offset", "means_offset", "max_layer_count", "step_count"),
    *("max_contrast_count", "pass_index", "width", "pixel_count", "pixel_stride", "channel_stride", "is_quantized"),
]


@triton.jit
def _add_to_mean(mean: tl.tensor, pixels: tl.tensor, mask: tl.tensor, pixel_count: tl.tensor) -> None:
    contribution = tl.sum(tl.where(mask, pixels, 0), 0).to(tl.float64) * _MEAN_SCALE / pixel_count
    tl.atomic_add(mean, contribution.to(tl.int64), sem="relaxed")


@triton.jit
def _store_channel(targets: tl.tensor, pixels: tl.tensor, mask: tl.tensor, is_quantized: tl.tensor) -> None:
    if targets.dtype.element_ty == tl.uint8:
        pixels = round_to_level(clamp_to_unit(pixels))
    elif is_quantized != 0:
        pixels = tl.div_rn(round_to_level(clamp_to_unit(pixels)), 255.0)
    tl.store(targets, pixels.to(targets.dtype.element_ty), mask)


@triton.jit(do_not_specialize=_RUN_TIME_ARGUMENTS)
def render_tiles(
    buffer: tl.tensor,
    output: tl.tensor,
    layers_offset: tl.tensor,
    steps_offset: tl.tensor,
    means_offset: tl.tensor,
    max_layer_count: tl.tensor,
    step_count: tl.tensor,
    max_contrast_count: tl.tensor,
    pass_index: tl.tensor,
    width: tl.tensor,
    pixel_count: tl.tensor,
    pixel_stride: tl.tensor,
    channel_stride: tl.tensor,
    is_quantized: tl.tensor,
    CHANNEL_COUNT: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
) -> None:
    """Run one pass on a grid of (images * tiles per image, channel groups).

    Pass `max_contrast_count` writes `output`. Each earlier pass accumulates the means of one contrast step.
    """
    tile_count = (pixel_count + TILE_PIXELS - 1) // TILE_PIXELS
    row = tl.program_id(0) // tile_count
    row_record = buffer.to(tl.pointer_type(tl.int32)) + row * _ROW_WORDS
    is_last_pass = pass_index == max_contrast_count
    if (pass_index != max_contrast_count) & (pass_index >= tl.load(row_record + _CONTRAST_COUNT)):
        return
    indices = tl.program_id(0) % tile_count * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
    xs, ys, mask = indices % width, indices // width, indices < pixel_count
    # An incomplete group repeats its last channel, so a gray image is rendered as RGB.
    first_channel = tl.program_id(1) * _GROUP_CHANNEL_COUNT if CHANNEL_COUNT > _GROUP_CHANNEL_COUNT else 0
    channels = (
        first_channel,
        tl.minimum(first_channel + 1, CHANNEL_COUNT - 1),
        tl.minimum(first_channel + 2, CHANNEL_COUNT - 1),
    )

    red = tl.full([TILE_PIXELS], 0, tl.float32) + tl.load(row_record + _FILL).to(tl.float32, bitcast=True)
    green, blue = red, red
    layers = (buffer + layers_offset).to(tl.pointer_type(tl.int32)) + row * max_layer_count * LAYER_WORDS
    for layer_index in range(tl.load(row_record + _LAYER_COUNT)):
        layer = layers + layer_index * LAYER_WORDS
        red, green, blue = composite_layer(buffer, layer, red, green, blue, xs, ys, channels, CHANNEL_COUNT)

    steps = (buffer + steps_offset).to(tl.pointer_type(tl.int32)) + row * step_count * STEP_WORDS
    row_means = (buffer + means_offset).to(tl.pointer_type(tl.int64)) + row * max_contrast_count * _GROUP_CHANNEL_COUNT
    contrast_index = -1
    for step_index in range(step_count):
        step = steps + step_index * STEP_WORDS
        contrast_index += (tl.load(step + KIND) == CONTRAST).to(tl.int32)
        if contrast_index < pass_index:
            means = row_means + contrast_index * _GROUP_CHANNEL_COUNT
            red, green, blue = apply_color_step(step, means, red, green, blue, xs, ys, channels, CHANNEL_COUNT)

    color = red, green, blue
    targets = output + row.to(tl.int64) * pixel_count * CHANNEL_COUNT + indices.to(tl.int64) * pixel_stride
    for index in tl.static_range(_GROUP_CHANNEL_COUNT):
        channel = first_channel + index
        if not is_last_pass:
            _add_to_mean(row_means + pass_index * _GROUP_CHANNEL_COUNT + index, color[index], mask, pixel_count)
        elif channel < CHANNEL_COUNT:
            _store_channel(targets + channel.to(tl.int64) * channel_stride, color[index], mask, is_quantized)
