"""A vectorized `image_random_jitter` that reproduces ccv's rounding and its order of random values."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes
from feedframe.ops.image import color_steps

MAX_RANDOM_VALUE_COUNT = 17
_MAX_RANDOM_VALUE = 2**32 - 1
# The principal components of ImageNet's RGB values, each scaled by its eigenvalue, on the 0..1 scale.
_EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
_LIGHTING_COMPONENTS = _EIGENVECTORS * [55.46, 4.794, 1.148] / 255


@dataclass(frozen=True)
class JitterConfig:
    resize: tuple[int, int]
    size: tuple[int, int] | None = None
    roundup: int = 0
    aspect_ratio: float = 0
    center_crop: bool = False
    offset: tuple[float, float] = (0, 0)
    """The maximum random displacement of the crop, as (y, x)."""
    symmetric: bool = False
    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    lighting: float = 0


class JitterParameters(NamedTuple):
    pre_transforms: list[GeometricTransform]
    color_adjustments: list[color_steps.ColorSteps]
    post_transforms: list[GeometricTransform]
    """The padding transforms. They follow normalization, so that padding represents the mean color."""


class _RandomStream:
    """Reads each image's 32-bit random values sequentially, with a separate cursor per image."""

    def __init__(self, random_values: NDArray[np.int64], cursors: Any = 0) -> None:
        self._random_values, self._rows = random_values, np.arange(len(random_values))
        self._cursors = np.zeros(len(random_values), int) + cursors

    def fork(self, skip_counts: NDArray[np.int64]) -> _RandomStream:
        return _RandomStream(self._random_values, self._cursors + skip_counts)

    def sample_integer(self, should_advance: Any = True) -> NDArray[np.int64]:
        indices = np.minimum(self._cursors, MAX_RANDOM_VALUE_COUNT - 1)
        self._cursors += should_advance
        return np.asarray(self._random_values[self._rows, indices])

    def sample_uniform(self, should_advance: Any = True) -> NDArray[np.float64]:
        return self.sample_integer(should_advance) / _MAX_RANDOM_VALUE

    def sample_factor(self, strength: float) -> NDArray[np.float64]:
        """Sample log-uniformly between 1 / (1 + strength) and 1 + strength."""
        return _to_float32(np.exp((2 * self.sample_uniform() - 1) * np.log1p(np.float32(strength), dtype=float)))


def _to_float32(values: Any) -> NDArray[np.float64]:
    """Round as ccv's float32 variables do, since the rounding can change a size or offset by one pixel."""
    return np.asarray(values, np.float32).astype(np.float64)


def _round_half_up(values: Any) -> Sizes:
    return np.asarray(_to_float32(values) + 0.5, dtype=np.int64)


def sample_jitter(config: JitterConfig, sizes: Sizes, random_values: NDArray[np.int64]) -> JitterParameters:
    """Sample each image's transforms and color steps from its `MAX_RANDOM_VALUE_COUNT` 32-bit `random_values`."""
    stream = _RandomStream(random_values)
    resized = _sample_sizes(config, sizes, stream)
    pre_transforms, post_transforms, target = [], [], resized
    if config.size:
        size = np.broadcast_to(config.size, sizes.shape)
        is_cropped = (resized != size).any(axis=1) | any(config.offset)
        corners = _sample_crop(config, resized - size, is_cropped, stream)
        # A window inside the image is cropped from the source at integer coordinates. Other windows are cropped last.
        is_inside = (is_cropped & (resized >= size).all(axis=1))[:, None]
        ratios = _to_float32(sizes / resized)
        window = np.where(is_inside, np.clip(_round_half_up(size * ratios), 1, sizes), sizes)
        source_corners = np.clip(_round_half_up(corners * ratios), 0, sizes - window)
        pre_transforms.append(transforms.create_crop(sizes, source_corners, window))
        sizes, target = window, np.where(is_inside, size, resized)
        post_transforms.append(transforms.create_crop(target, np.where(is_inside, 0, corners), size, fill=0))

    resize = transforms.create_resize(sizes, target)
    filters = np.where((target > sizes).any(axis=1), Filter.CUBIC, Filter.AREA)
    pre_transforms.append(replace(resize, filters=np.where(resize.filters == Filter.COPY, Filter.COPY, filters)))
    if config.symmetric:
        pre_transforms.append(
            transforms.create_flip(target, (stream.sample_integer() % 2 == 0)[:, None] & [False, True])
        )
    return JitterParameters(pre_transforms, _sample_color_steps(config, len(sizes), stream), post_transforms)


def _sample_sizes(config: JitterConfig, sizes: Sizes, stream: _RandomStream) -> Sizes:
    low, high = config.resize
    short_side = (low + np.trunc(stream.sample_uniform() * (high - low) + 0.5)).astype(np.int64)[:, None]
    resized = np.maximum(short_side, _round_half_up(sizes * short_side / sizes[:, ::-1]))
    if config.aspect_ratio:
        stretch = _to_float32(np.sqrt(stream.sample_factor(config.aspect_ratio)))
        resized = _round_half_up(np.stack([resized[:, 0] * stretch, resized[:, 1] / stretch], axis=1))
    if multiple := config.roundup:
        resized = (resized + multiple // 2) // multiple * multiple
    return np.maximum(resized, config.roundup or 1)


def _sample_crop(config: JitterConfig, margins: Sizes, is_cropped: NDArray[np.bool_], stream: _RandomStream) -> Sizes:
    corners = np.empty_like(margins)
    for axis in (1, 0):
        margin = margins[:, axis]
        fraction = 0.5 if config.center_crop else stream.sample_uniform(is_cropped)
        corners[:, axis] = np.clip(np.trunc(fraction * (margin + 1)), np.minimum(margin, 0), np.maximum(margin, 0))
    for axis in (1, 0):
        if offset := config.offset[axis]:
            corners[:, axis] = np.trunc(corners[:, axis] + (2 * stream.sample_uniform(is_cropped) - 1) * offset)
    return corners


def _sample_color_steps(config: JitterConfig, row_count: int, stream: _RandomStream) -> list[color_steps.ColorSteps]:
    strengths = config.brightness, config.saturation, config.contrast, config.lighting
    if not any(strengths):
        return []
    order, rows = np.tile(np.arange(4), (row_count, 1)), np.arange(row_count)
    for index in (3, 2, 1, 0):
        swap_indices = stream.sample_integer() % (index + 1)
        order[rows, index], order[rows, swap_indices] = order[rows, swap_indices], order[rows, index]

    # Operations consume random values in their shuffled order, so each starts after its predecessors' values.
    value_counts = np.array([1, 1, 1, 3]) * np.not_equal(strengths, 0)
    starts = np.empty_like(order)
    np.put_along_axis(starts, order, np.cumsum(value_counts[order], axis=1) - value_counts[order], axis=1)
    brightness, saturation, contrast, lighting = map(stream.fork, starts.T)
    steps = [
        color_steps.create_brightness_step(brightness.sample_factor(config.brightness), clamps=False),
        color_steps.create_saturation_step(saturation.sample_factor(config.saturation), clamps=False),
        color_steps.create_contrast_step(contrast.sample_factor(config.contrast), about_gray=False, clamps=False),
        color_steps.create_offset_step(_sample_lighting(config.lighting, lighting) @ _LIGHTING_COMPONENTS.T),
    ]
    for step, strength in zip(steps, strengths, strict=True):
        color_steps.disable_unselected(np.full(row_count, strength != 0), step)
    return [color_steps.reorder_steps(steps, order)]


def _sample_lighting(strength: float, stream: _RandomStream) -> NDArray[np.float64]:
    """Sample zero-mean normal weights, as in AlexNet. ccv's uniform, non-negative weights darken every image."""
    from scipy.special import ndtri  # Slow to import, and needed only here.

    uniforms = np.stack([stream.sample_uniform() for _ in range(3)][::-1], axis=1)
    return np.asarray(strength * ndtri(np.clip(uniforms, 1e-9, 1 - 1e-9)))
