"""Applies the operation that `rand_augment` or `trivial_augment` selected for each image."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Self

import numpy as np
from PIL import Image, ImageEnhance

from feedframe.dataframe.steps.images.augment_policies import OperationChoice, Policy
from feedframe.dataframe.steps.images.parameters import (
    PerChannel,
    require_fill,
    require_per_channel,
)
from feedframe.dataframe.values.column_values import to_rows
from feedframe.ops.errors import InputError
from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes
from feedframe.ops.image import color_steps, level_tables
from feedframe.ops.image.background import ColorPaddedTransform
from feedframe.ops.image.color_steps import ColorSteps, Floats
from feedframe.ops.image.level_tables import LEVELS, Pixels, Tables
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.rendering.color_kernels import COLOR_STEP
from feedframe.ops.validation import require_choice

_COLOR_STEPS: dict[str, Callable[[Floats], ColorSteps]] = {
    "brightness": color_steps.create_brightness_step,
    "color": color_steps.create_saturation_step,
    "contrast": color_steps.create_contrast_step,
    "posterize": color_steps.create_posterize_step,
    "solarize": color_steps.create_solarize_step,
    "invert": lambda arguments: color_steps.create_solarize_step(np.zeros_like(arguments)),
}


def _adjust_sharpness(images: list[Pixels], factors: Floats) -> None:
    for pixels, factor in zip(images, factors.tolist(), strict=True):
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        pixels[...] = np.asarray(ImageEnhance.Sharpness(image).enhance(factor)).reshape(pixels.shape)


def _remap_by_histogram(create_tables: Callable[[Tables], Tables], images: list[Pixels], _: Floats) -> None:
    level_tables.apply_tables(images, create_tables(level_tables.compute_histograms(images)))


def _brighten_dark_levels(images: list[Pixels], offsets: Floats) -> None:
    level_tables.apply_tables(images, LEVELS + (LEVELS < 128) * offsets.astype(np.int64)[:, None, None])


# These operations have no color step, so they modify rendered images in place.
_PIXEL_OPERATIONS: dict[str, Callable[[list[Pixels], Floats], None]] = {
    "sharpness": _adjust_sharpness,
    "autocontrast": partial(_remap_by_histogram, level_tables.create_autocontrast_tables),
    "equalize": partial(_remap_by_histogram, level_tables.create_equalize_tables),
    "solarize_add": _brighten_dark_levels,
}


@dataclass(frozen=True, eq=False)
class OperationRunner:
    step_name: str
    policy: Policy
    resampling_filter: Filter
    fill: float | None
    fill_color: Floats | None
    """The padding value of each channel, if there is more than one."""

    @classmethod
    def from_arguments(cls, step_name: str, policy: Policy, interpolation: str, fill: PerChannel | None) -> Self:
        require_choice("interpolation", interpolation, ("bilinear", "bicubic", "cubic", "nearest"))
        resampling_filter = transforms.select_filter(interpolation, antialias=False)
        fills = [None] if fill is None else list(map(require_fill, require_per_channel("fill", fill).tolist()))
        if len(fills) == 1:
            return cls(step_name, policy, resampling_filter, fills[0], None)
        return cls(step_name, policy, resampling_filter, None, np.array(fills))

    def create_geometric_transform(self, choice: OperationChoice, sizes: Sizes) -> GeometricTransform:
        shear = transforms.create_shear_matrices(-choice.get_arguments("shear_x"), -choice.get_arguments("shear_y"))
        translations = np.stack([choice.get_arguments("translate_x"), choice.get_arguments("translate_y")], axis=1)
        shifts = self.policy.compute_shifts(translations, sizes[:, ::-1])
        rotations = transforms.create_rotation_matrices(choice.get_arguments("rotate"))
        forward = transforms.create_centered_matrices(rotations, sizes, sizes, shifts)
        forward[:, :2, :2] = forward[:, :2, :2] @ shear  # About the top left corner, as in the paper.
        warp = transforms.create_warp(forward, sizes, self.resampling_filter, self.fill)
        return warp if self.fill_color is None else ColorPaddedTransform(**vars(warp), fill_color=self.fill_color)

    def apply_color_operations(self, choice: OperationChoice, images: Recipe) -> Recipe:
        if images.dtype != np.uint8 or images.channels not in (1, 3):
            raise InputError(
                f"{self.step_name} needs RGB or grayscale uint8, not {images.channels} channels of {images.dtype}"
            )
        steps = np.zeros((len(images), 1), COLOR_STEP)
        for name in _COLOR_STEPS.keys() & choice.names.tolist():
            is_selected = choice.names == name
            steps[is_selected] = _COLOR_STEPS[name](choice.arguments[is_selected])
        images = images.append_color_steps(steps)
        rows = np.flatnonzero(np.isin(choice.names, list(_PIXEL_OPERATIONS)))
        if not len(rows):
            return images
        pixels, names, arguments = to_rows(images.take(rows)), choice.names[rows], choice.arguments[rows]
        for name in set(names.tolist()):
            is_selected = names == name
            _PIXEL_OPERATIONS[name](list(compress(pixels, is_selected)), arguments[is_selected])
        return images.with_rows(rows, Recipe.from_arrays(pixels))
