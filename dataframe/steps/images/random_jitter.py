"""The `random_jitter` step, which reproduces ccv's combined augmentation."""

from typing import Any

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.normalize import FLOAT32, Normalization
from feedframe.dataframe.steps.images.parameters import (
    PerChannel,
    require_image_size,
    require_number,
    require_pair,
    require_per_channel,
)
from feedframe.dataframe.steps.images.transform_nodes import (
    add_color_transform,
    apply_geometric_transforms,
    get_image_column,
)
from feedframe.ops.codecs.image_decoder import MAX_PIXELS
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.transforms import Sizes
from feedframe.ops.image.jitter import MAX_RANDOM_VALUE_COUNT, JitterConfig, JitterParameters, sample_jitter
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.validation import Size, require_integer, require_seed


@row_step
def random_jitter[Frame: FrameBase](
    self: Frame,
    column: str,
    size: Size | None = None,
    resize: int | tuple[int, int] | None = None,
    *,
    roundup: int = 0,
    aspect_ratio: float = 0,
    center_crop: bool = False,
    offset: float | tuple[float, float] = 0,
    symmetric: bool = False,
    brightness: float = 0,
    contrast: float = 0,
    saturation: float = 0,
    lighting: float = 0,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    seed: int = 0,
    into: str | None = None,
) -> Frame:
    """Resize, crop, flip, adjust colors and normalize to float32, like ccv's `image_random_jitter`.

    As in ccv, only `lighting` clamps the pixel values.

    Args:
        column: The image column.
        size: The (height, width) of the crop, or one integer for a square. Areas outside the image are zero.
        resize: The length of the short side, or its (low, high) range. The default is the larger side of `size`.
        roundup: If positive, each resized side is rounded to the nearest multiple of it.
        aspect_ratio: The image is stretched by a factor of up to `1 + aspect_ratio`.
        center_crop: If true, the crop is centered instead of at a random position.
        offset: The maximum random shift of the crop in pixels: one number, or (y, x).
        symmetric: If true, the image is flipped horizontally with probability 0.5.
        brightness: The strength s of the brightness change, whose factor ranges from `1 / (1 + s)` to `1 + s`.
        contrast: The strength s of the contrast change, whose factor ranges from `1 / (1 + s)` to `1 + s`.
        saturation: The strength s of the saturation change, whose factor ranges from `1 / (1 + s)` to `1 + s`.
        lighting: The standard deviation of AlexNet's PCA color shift.
        mean: As in `normalize`.
        std: As in `normalize`. A value of 0 is treated as 1.
        seed: Changes the random values of this step without changing the frame's seed.
        into: A new column for the result, in which case the annotations remain bound to `column`.

    Returns:
        A new frame with the transformed images and annotations.

    Raises:
        InputError: If neither `size` nor `resize` is set, or an argument is out of range.

    Example:
        >>> frame.random_jitter("image", size=224, resize=(256, 480), symmetric=True, brightness=0.4)
    """
    output_size = None if size is None else require_image_size("size", size)
    if resize is None and output_size is None:
        raise InputError("random_jitter needs size=, resize= or both")
    low, high = require_image_size("resize", max(output_size) if resize is None and output_size else resize)
    if low > high:
        raise InputError(f"resize must be (low, high), but is {resize!r}")
    amounts = {"brightness": brightness, "contrast": contrast, "saturation": saturation, "lighting": lighting}
    config = JitterConfig(
        resize=(low, high),
        size=output_size,
        roundup=require_integer("roundup", roundup, minimum=0, maximum=MAX_PIXELS),
        aspect_ratio=require_number("aspect_ratio", aspect_ratio, 0, 1e3),
        center_crop=bool(center_crop),
        offset=require_pair("offset", offset),
        symmetric=bool(symmetric),
        **{name: require_number(name, amount) for name, amount in amounts.items()},
    )
    normalization = scaling = None
    if mean is not None or std is not None:
        stds = require_per_channel("std", 0 if std is None else std)
        normalization = Normalization(0 if mean is None else mean, np.where(stds == 0, 1, stds).tolist())
        scaling = normalization.scaling

    name = into or column
    plan, rng_key = self.plan.with_rng_key(name)
    rng_key ^= require_seed(seed) % 2**63

    def sample_parameters(chunk: Chunk, sizes: Sizes) -> Any:
        random_integers = (chunk.generate_uniform(rng_key, MAX_RANDOM_VALUE_COUNT) * 2**32).astype(np.int64)
        return sample_jitter(config, sizes, random_integers)

    def adjust_colors(chunk: Chunk, images: Recipe, parameters: JitterParameters) -> Recipe:
        images = images.append_color_steps(*parameters.color_adjustments)
        return normalization(chunk, images) if normalization else images

    def convert_to_float(chunk: Chunk, images: Recipe) -> Recipe:
        return images.append_color_steps(dtype=FLOAT32)

    operation = "random_jitter"
    sizes = get_image_column(plan, operation, column).sizes
    assert sizes
    parameters = Node(NodeKind.COMPUTE, operation, sample_parameters, (sizes,), is_random=True)
    original = plan.get_column(column)
    plan = add_color_transform(plan, operation, column, None, convert_to_float)
    before_color = Node(NodeKind.COMPUTE, operation, lambda chunk, jitter: jitter.pre_transforms, (parameters,))
    plan = apply_geometric_transforms(plan, column, into, before_color)
    plan = add_color_transform(plan, operation, name, None, adjust_colors, parameters, scaling=scaling)
    if output_size:
        after_color = Node(NodeKind.COMPUTE, operation, lambda chunk, jitter: jitter.post_transforms, (parameters,))
        plan = apply_geometric_transforms(plan, name, None, after_color)
    return self.with_plan(plan if name == column else plan.with_columns({column: original}))
