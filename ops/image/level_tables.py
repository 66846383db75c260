"""Lookup tables that remap the 256 levels of each channel of uint8 HWC images, with the same results as Pillow."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import kernel

Pixels = NDArray[np.uint8]
Tables = NDArray[np.int64]
"""(images, channels, 256): a pixel count or a new level for each level."""

LEVELS = np.arange(256)


@kernel
def _count_levels(pixels: Pixels, histogram: Tables) -> None:
    for channel in range(pixels.shape[1]):
        for index in range(len(pixels)):
            histogram[channel, pixels[index, channel]] += 1


@kernel
def _remap_levels(pixels: Pixels, table: Pixels) -> None:
    for channel in range(pixels.shape[1]):
        for index in range(len(pixels)):
            pixels[index, channel] = table[channel, pixels[index, channel]]


def compute_histograms(images: Sequence[Pixels]) -> Tables:
    histograms = np.zeros((len(images), images[0].shape[2], 256), np.int64)
    for image, histogram in zip(images, histograms, strict=True):
        _count_levels(image.reshape(-1, len(histogram)), histogram)
    return histograms


def apply_tables(images: Sequence[Pixels], tables: Tables) -> None:
    """Remap the contiguous `images` in place. A channel axis of length 1 in `tables` applies to every channel."""
    channel_count = images[0].shape[2]
    byte_tables = np.empty((len(images), channel_count, 256), np.uint8)
    byte_tables[...] = tables.clip(0, 255)
    for image, table in zip(images, byte_tables, strict=True):
        _remap_levels(image.reshape(-1, channel_count, copy=False), table)


def create_autocontrast_tables(histograms: Tables) -> Tables:
    """Stretch the used levels of each channel to 0..255."""
    low, high = _find_level_range(histograms)
    return np.where(high > low, (LEVELS - low) * 255 // np.maximum(high - low, 1), LEVELS)


def create_equalize_tables(histograms: Tables) -> Tables:
    """Map each level to the fraction of the pixels below it, not counting those of the highest level."""
    counts_below = histograms.cumsum(axis=-1) - histograms
    pixels_per_level = np.take_along_axis(counts_below, _find_level_range(histograms)[1], axis=-1) // 255
    return np.where(pixels_per_level, (counts_below + pixels_per_level // 2) // np.maximum(pixels_per_level, 1), LEVELS)


def _find_level_range(histograms: Tables) -> tuple[Tables, Tables]:
    is_used = histograms > 0
    return is_used.argmax(axis=-1, keepdims=True), 255 - is_used[..., ::-1].argmax(axis=-1, keepdims=True)
