"""Constructors of a recipe's color steps. Each returns an (images, steps) array of `COLOR_STEP`."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedframe.ops.rendering.color_kernels import COLOR_STEP, LUMA, ColorStepKind
from feedframe.ops.rendering.noise import SEED_BIT_COUNT

ColorSteps = NDArray[np.void]
Floats = NDArray[np.float64]

NOISE_SEED_COUNT = 2

_LUMA_MATRIX = np.tile(LUMA, (3, 1))
_UNBOUNDED_BOX = (0, 0, 1 << 30, 1 << 30)


def _create_steps(kind: ColorStepKind, shape: tuple[int, ...], *values: ArrayLike, clamps: bool = False) -> ColorSteps:
    steps = np.zeros(shape, COLOR_STEP)
    steps["kind"], steps["clamps"] = kind, clamps
    for index, value in enumerate(values):
        steps["values"][..., index] = value
    return steps


def create_affine_step(linear: Floats, offsets: ArrayLike = 0, *, clamps: bool) -> ColorSteps:
    steps = _create_steps(ColorStepKind.MATRIX, (len(linear), 1), clamps=clamps)
    matrices = steps["values"].reshape(-1, 3, 4)
    matrices[..., :3], matrices[..., 3] = linear, offsets
    return steps


def disable_unselected(is_selected: NDArray[np.bool_], steps: ColorSteps) -> ColorSteps:
    """Replace `steps` with identity steps, in place, in the rows where `is_selected` is False."""
    steps["kind"] *= is_selected[:, None]
    return steps


def reorder_steps(steps: list[ColorSteps], order: NDArray[np.intp]) -> ColorSteps:
    """Concatenate single `steps`, and permute those of each image by its row of `order`."""
    return np.concatenate(steps, axis=1, dtype=COLOR_STEP)[np.arange(len(order))[:, None], order]


def create_brightness_step(factors: Floats, *, clamps: bool = True) -> ColorSteps:
    return create_affine_step(factors[:, None, None] * np.eye(3), clamps=clamps)


def create_saturation_step(factors: Floats, *, clamps: bool = True) -> ColorSteps:
    return create_affine_step(_LUMA_MATRIX + factors[:, None, None] * (np.eye(3) - _LUMA_MATRIX), clamps=clamps)


def create_offset_step(offsets: Floats) -> ColorSteps:
    """Add `offsets`, which are (red, green, blue) per image."""
    return create_affine_step(np.broadcast_to(np.eye(3), (len(offsets), 3, 3)), offsets, clamps=True)


def create_contrast_step(factors: Floats, *, about_gray: bool = True, clamps: bool = True) -> ColorSteps:
    return _create_steps(ColorStepKind.CONTRAST, factors.shape, factors, about_gray, clamps=clamps)[:, None]


def create_hsv_step(hue_shifts: Floats, saturation_gains: ArrayLike = 1, value_gains: ArrayLike = 1) -> ColorSteps:
    return _create_steps(ColorStepKind.HSV, hue_shifts.shape, hue_shifts, saturation_gains, value_gains)[:, None]


def create_solarize_step(thresholds: Floats) -> ColorSteps:
    return _create_steps(ColorStepKind.SOLARIZE, thresholds.shape, thresholds)[:, None]


def create_posterize_step(bit_counts: Floats) -> ColorSteps:
    return _create_steps(ColorStepKind.POSTERIZE, bit_counts.shape, 2.0 ** (8 - bit_counts))[:, None]


def create_gamma_step(gammas: Floats) -> ColorSteps:
    return _create_steps(ColorStepKind.GAMMA, gammas.shape, gammas)[:, None]


def create_noise_step(
    seeds: Floats,
    sigmas: ArrayLike,
    boxes: NDArray[np.int64] | None = None,
    *,
    mean: float = 0,
    replaces: bool = False,
    clamps: bool,
) -> ColorSteps:
    """Add Gaussian noise to all channels of each image's xyxy box, by default the entire image, or replace them.

    `seeds` is (images, `NOISE_SEED_COUNT`), with values in [0, 1).
    """
    integer_seeds, box = np.floor(seeds.T * 2**SEED_BIT_COUNT), _UNBOUNDED_BOX if boxes is None else boxes.T
    values = *integer_seeds, *box, mean, sigmas, replaces
    return _create_steps(ColorStepKind.NOISE, (len(seeds),), *values, clamps=clamps)[:, None]


def create_normalize_step(row_count: int, mean: Floats, std: Floats) -> ColorSteps:
    return _create_steps(ColorStepKind.SCALE, (row_count, len(mean)), np.arange(len(mean)), 1 / std, -mean / std)


def create_clamp_step(row_count: int, channel_count: int) -> ColorSteps:
    return _create_steps(ColorStepKind.SCALE, (row_count, channel_count), np.arange(channel_count), 1, 0, clamps=True)


def create_fill_step(boxes: NDArray[np.int64], values: Floats) -> ColorSteps:
    """Fill each image's xyxy box with `values`, which has one value per channel."""
    shape = len(boxes), len(values)
    return _create_steps(ColorStepKind.FILL, shape, np.arange(len(values)), values, *boxes.T[..., None])
