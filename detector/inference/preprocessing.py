"""Converts a frame's images, or the regions of a single image, to a model's input."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe import DataFrame
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.transform_nodes import add_color_transform, add_geometric_transform
from feedframe.dataframe.values.source_transform import compose_source_transforms, create_identity_transforms
from feedframe.detector.inference.detection_model import InputSpec
from feedframe.detector.network.graph import ResizeMode
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes, create_crop, create_letterbox, create_resize
from feedframe.ops.image.color_steps import create_affine_step
from feedframe.ops.image.recipe import Recipe

Size = tuple[int, int]

DARKNET_FILL = 0.5


def resize_to_input(frame: DataFrame, column: str, into: str, size: Size, fit: ResizeMode) -> DataFrame:
    """Resize `column` as darknet does, with the frame's public steps."""
    output_column = None if into == column else into
    if fit == "stretch":
        return frame.resize(column, size, align_corners=True, into=output_column)
    return frame.letterbox(column, size, into=output_column)


@row_step
def resize_for_model(frame: DataFrame, column: str, into: str, spec: InputSpec) -> DataFrame:
    def get_transforms(_: object, sizes: Sizes) -> list[GeometricTransform]:
        return _create_transforms(sizes, spec)

    return frame.with_plan(add_geometric_transform(frame.plan, "resize_for_model", column, into, get_transforms))


@row_step
def normalize_for_model(frame: DataFrame, column: str, spec: InputSpec) -> DataFrame:
    def append_steps(_: object, images: Recipe) -> Recipe:
        return _append_color_steps(images, spec)

    return frame.with_plan(add_color_transform(frame.plan, "normalize_for_model", column, None, append_steps))


def render_regions(
    pixels: NDArray[np.uint8], corners: Sizes | None, size: Size, spec: InputSpec
) -> tuple[Any, NDArray[np.void]]:
    """Return the model's input for the regions of `size` at the (y, x) `corners`, and the transform of each region.

    Without `corners`, the one region is the entire image. The result equals that of a frame's steps.
    """
    region_count = 1 if corners is None else len(corners)
    recipe = Recipe.from_stack(pixels[None], np.zeros(region_count, np.int64))
    if corners is not None:
        recipe = recipe.apply_transform(create_crop(recipe.sizes, corners, size))
    steps, source_transforms = _get_region_transforms(region_count, size, spec)
    recipe = functools.reduce(Recipe.apply_transform, steps, recipe)
    if spec.size is None:
        return list(recipe.to_pixels()), source_transforms
    input_size = recipe.sizes[0].tolist()
    images = np.empty((region_count, *((3, *input_size) if spec.layout == "NCHW" else (*input_size, 3))), spec.dtype)
    _append_color_steps(recipe, spec).render(images, spec.layout)
    return images, source_transforms


def require_rgb(images: Recipe) -> None:
    if images.channels != 3 or images.dtype != np.uint8:
        raise InputError(f"an image must be RGB uint8, not {images.dtype} with {images.channels} channels")


@functools.lru_cache(256)
def _get_region_transforms(
    region_count: int, region_size: Size, spec: InputSpec
) -> tuple[list[GeometricTransform], NDArray[np.void]]:
    sizes = np.tile(region_size, (region_count, 1))
    steps = [] if spec.size is None else _create_transforms(sizes, spec)
    matrices = (step.forward for step in steps)
    return steps, functools.reduce(compose_source_transforms, matrices, create_identity_transforms(sizes))


def _create_transforms(sizes: Sizes, spec: InputSpec) -> list[GeometricTransform]:
    options = {"antialias": spec.resampling == "pillow", "align_corners": spec.resampling == "darknet"}
    input_size = np.array(spec.size)
    if spec.fit == "stretch":
        return [create_resize(sizes, input_size, "bilinear", **options)]
    if (spec.fit, spec.resampling) == ("letterbox", "darknet"):
        resize, padding = create_letterbox(sizes, input_size)
        return [resize, replace(padding, fill=spec.fill)]
    # Ultralytics' letterbox rounds the scaled size, and YOLOX's top-left placement truncates it.
    is_centered = spec.fit == "letterbox"
    exact_sizes = sizes * (input_size / sizes).min(axis=1, keepdims=True)
    scaled_sizes = np.maximum(np.rint(exact_sizes) if is_centered else exact_sizes, 1).astype(np.int64)
    corners = is_centered * ((input_size - scaled_sizes) // 2)
    padding = replace(create_crop(scaled_sizes, -corners, input_size, spec.fill), crops=False)
    return [create_resize(sizes, scaled_sizes, "bilinear", **options), padding]


def _append_color_steps(images: Recipe, spec: InputSpec) -> Recipe:
    """Append the channel order, mean and std as one color matrix."""
    require_rgb(images)
    if (spec.channel_order, spec.mean, spec.std) == ("RGB", 0, 1):
        return images
    gains = np.ones(3) / spec.std
    linear = np.diag(gains)[:, :: -1 if spec.channel_order == "BGR" else 1]
    step = create_affine_step(np.broadcast_to(linear, (len(images), 3, 3)), -gains * spec.mean, clamps=False)
    return images.append_color_steps(step, dtype=None if spec.dtype == "uint8" else np.dtype(np.float32))
