"""Deferred images: sources, geometric transforms and color steps that are rendered in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedframe.ops.errors import InputError
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.geometry.transforms import GeometricTransform, Sizes, compose, compute_source_steps
from feedframe.ops.image.color_steps import create_clamp_step, disable_unselected
from feedframe.ops.rendering.color_kernels import COLOR_STEP, ColorStepKind
from feedframe.ops.rendering.cpu_renderer import Layout, Renderer, require_renderable
from feedframe.ops.rendering.layer import LAYER, are_lazy
from feedframe.ops.rendering.lazy_sources import LazySource, SharedSource, create_decode_requests, decode_sources
from feedframe.ops.runtime.memory import copy_records, get_address

_RowMask = NDArray[np.bool_]

_DEFAULT_FILL = 0.5
_UINT8 = np.dtype(np.uint8)
_FLOAT32 = np.dtype(np.float32)
_UNBOUNDED_PLANE = (0.0, 0.0, 1.0)
_RGB_STEP_KINDS = (ColorStepKind.MATRIX, ColorStepKind.HSV, ColorStepKind.CONTRAST)
_IS_AXIS_ALIGNED_ONLY = np.isin(
    np.arange(len(Filter)), [Filter.NEAREST, Filter.GAUSSIAN, Filter.AREA, Filter.ANTIALIASED_CUBIC]
)
"""Per filter, whether its result would change if its layer were rotated by 90 degrees."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """A set of deferred images. Every array has one row per image, so each step is a vectorized operation.

    An image consists of layers, composited in order over its fill value, followed by its color steps. Fusion is decided
    per row, so an image does not depend on the other images in its recipe.
    """

    sources: NDArray[np.object_]
    """(rows, layers): the array that owns each layer's address, a `LazySource`, or None."""
    layers: NDArray[np.void]
    """(rows, layers) of `LAYER`."""
    planes: NDArray[np.float64]
    """(rows, layers, planes, 3) half-planes: a layer is visible where a * x + b * y + c > 0 for every (a, b, c)."""
    steps: NDArray[np.void]
    """(rows, steps) of `COLOR_STEP`."""
    sizes: Sizes
    fills: NDArray[np.float64]
    """The padding value of each row, or NaN if it has no padding."""
    is_downscaled: NDArray[np.bool_]
    """Whether each row was downscaled. A later upscale is not fused, since that would restore the lost detail."""
    channels: int
    dtype: np.dtype[Any]
    """The default output dtype: uint8 or float32."""

    @classmethod
    def from_sources(cls, sources: NDArray[np.object_], sizes: Sizes, channels: int, dtype: np.dtype[Any]) -> Self:
        count = len(sizes)
        layers = np.zeros((count, 1), LAYER)
        layers["matrix"], layers["opacity"] = np.eye(3), 1
        layers["window"][:, 0, 2:] = sizes[:, ::-1]
        layers["is_float"] = dtype != _UINT8
        planes, steps = np.empty((count, 1, 0, 3)), np.empty((count, 0), COLOR_STEP)
        fills, is_downscaled = np.full(count, np.nan), np.zeros(count, bool)
        return cls(sources.reshape(count, 1), layers, planes, steps, sizes, fills, is_downscaled, channels, dtype)

    @classmethod
    def from_files(cls, files: Sequence[LazySource]) -> Self:
        sizes = np.array([file.size for file in files], np.int64).reshape(-1, 2)
        return cls.from_sources(np.fromiter(files, object, len(files)), sizes, 3, _UINT8)

    @classmethod
    def from_stack(cls, stack: NDArray[Any], rows: NDArray[np.int64] | None = None) -> Self:
        """Create a recipe for `rows`, by default all, of an (N, H, W, C) or (N, H, W) array, without a Python loop."""
        stack = as_pixels(stack, 1)
        if rows is None:
            rows = np.arange(len(stack))
        elif (rows.view(np.uint64) >= len(stack)).any():
            raise IndexError(f"rows {rows} are out of range for a stack of {len(stack)} images")
        sources, sizes = np.empty(len(rows), object), np.full((len(rows), 2), stack.shape[1:3], np.int64)
        sources.fill(stack)
        recipe = cls.from_sources(sources, sizes, stack.shape[3], stack.dtype)
        recipe.layers["address"][:, 0] = get_address(stack) + stack.strides[0] * rows
        recipe.layers["row_bytes"] = stack.strides[1]
        return recipe

    @classmethod
    def from_stacks(cls, stacks: Sequence[NDArray[Any]]) -> Self:
        """Create a recipe for the concatenation of contiguous (N, H, W, C) or (H, W, C) arrays."""
        channels, dtype = _require_single_format({(stack.shape[-1], stack.dtype) for stack in stacks} or {(3, _UINT8)})
        # Columns: address, image count, height, width.
        table = np.array([(get_address(stack), *(1, *stack.shape)[-4:-1]) for stack in stacks], np.int64).reshape(-1, 4)
        counts = table[:, 1]
        table = table.repeat(counts, axis=0)
        addresses, _, heights, widths = table.T
        sources = np.fromiter(stacks, object, len(stacks)).repeat(counts)
        recipe = cls.from_sources(sources, table[:, 2:].copy(), channels, dtype)
        image_indices = np.arange(len(table)) - (counts.cumsum() - counts).repeat(counts)
        recipe.layers["row_bytes"][:, 0] = row_bytes = widths * (channels * dtype.itemsize)
        recipe.layers["address"][:, 0] = addresses + image_indices * heights * row_bytes
        return recipe

    @classmethod
    def from_arrays(cls, images: Sequence[NDArray[Any]]) -> Self:
        return cls.from_stacks([as_pixels(image, 0) for image in images])

    @classmethod
    def concatenate(cls, recipes: Sequence[Self]) -> Self:
        def concatenate_field(name: str, padding_value: Any) -> NDArray[Any]:
            parts = [getattr(recipe, name) for recipe in recipes]
            shape = np.max([part.shape for part in parts], axis=0)[1:]
            result = np.zeros((sum(map(len, parts)), *shape), parts[0].dtype)
            if padding_value != 0:
                result[...] = padding_value
            start = 0
            for part in parts:
                result[start:][tuple(map(slice, part.shape))] = part
                start += len(part)
            return result

        padding_values = {"sources": None, "planes": _UNBOUNDED_PLANE}
        channels, dtype = _require_single_format({(recipe.channels, recipe.dtype) for recipe in recipes})
        arrays = {name: concatenate_field(name, padding_values.get(name, 0)) for name in _ROW_FIELDS}
        return cls(**arrays, channels=channels, dtype=dtype)

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, rows: NDArray[Any] | slice) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in _ROW_FIELDS})

    def with_rows(self, rows: NDArray[np.intp], replacements: Self) -> Self:
        """Return a recipe in which `rows` are replaced by the rows of `replacements`."""
        order = np.arange(len(self))
        order[rows] = len(self) + np.arange(len(rows))
        return self.concatenate([self, replacements]).take(order)

    def with_shared_sources(self, use_counts: NDArray[np.int64] | None = None) -> Self:
        """Return the same images with lazy sources that cache their pixels for multiple consumers.

        `use_counts`, if known, is the number of times that each row will be rendered.
        """
        is_lazy = are_lazy(self.layers)
        if not is_lazy.any():
            return self
        sources = self.sources.copy()
        if use_counts is None:
            sources[is_lazy] = list(map(SharedSource.create_persistent, sources[is_lazy]))
        else:
            layer_use_counts = use_counts[is_lazy.nonzero()[0]].tolist()
            sources[is_lazy] = list(map(SharedSource, sources[is_lazy], layer_use_counts, strict=True))
        return replace(self, sources=sources)

    @property
    def retains_decoded_pixels(self) -> bool:
        """Whether rendering leaves decoded sources in memory for other consumers."""
        return any(getattr(source, "is_persistent", False) for source in self.sources[are_lazy(self.layers)].tolist())

    def with_decoded_sources(self) -> Self:
        """Return the same images with an address in every visible layer, for rendering without further steps."""
        layers, sources = copy_records(self.layers), self.sources.copy()
        flat_layers, flat_sources = layers.reshape(-1), sources.reshape(-1)
        requests = create_decode_requests(flat_sources, flat_layers)
        for request, pixels in zip(requests, decode_sources(requests, flat_layers["address"]), strict=True):
            for index in request.layer_indices:
                flat_sources[index] = pixels
        layers["reducible"] = False
        return replace(self, sources=sources, layers=layers)

    def materialize_rows(self, mask: NDArray[np.bool_] | None = None) -> Self:
        """Render the rows where `mask` is True, by default all, and use their pixels as new sources."""
        if mask is None or mask.all():
            pixels = self.to_pixels()
            return self.from_arrays(pixels) if isinstance(pixels, list) else self.from_stack(pixels)
        rows = np.flatnonzero(mask)
        return self.with_rows(rows, self.take(rows).materialize_rows()) if len(rows) else self

    @property
    def is_layered(self) -> NDArray[np.bool_]:
        return np.asarray((self.layers["window"][:, 1:, 2] > 0).any(axis=1))

    def flatten_layers(self) -> Self:
        """Return the same images with one layer, no padding and no color steps, as `merge_layers` requires."""
        has_color_steps = (self.steps["kind"] != ColorStepKind.IDENTITY).any(axis=1)
        recipe = self.materialize_rows(self.is_layered | has_color_steps | ~np.isnan(self.fills))
        first_layers = {name: getattr(recipe, name)[:, :1] for name in _LAYER_FIELDS}
        return replace(recipe, **first_layers, steps=recipe.steps[:, :0])

    def merge_layers(self, count: int, opacities: ArrayLike = 1) -> Self:
        """Composite each group of `count` consecutive single-layer rows of equal size into one image."""
        stacked = {}
        for name in _LAYER_FIELDS:
            field = getattr(self, name)
            stacked[name] = field.reshape(len(self) // count, count * field.shape[1], *field.shape[2:]).copy()
        stacked["layers"]["opacity"] = opacities
        fills = np.fmax.reduce(self.fills.reshape(-1, count), axis=1)
        # The layers were scaled only for layout, so upscaling the result may use their full resolution.
        is_downscaled = np.zeros(len(fills), bool)
        return replace(self.take(np.arange(0, len(self), count)), **stacked, fills=fills, is_downscaled=is_downscaled)

    def append_color_steps(self, *steps: NDArray[np.void], dtype: np.dtype[Any] | None = None) -> Self:
        """Append `steps`, each a (rows, steps) array of `COLOR_STEP`."""
        filters = self.layers["filter"].max(axis=1)
        may_overshoot = (filters == Filter.CUBIC) | (filters == Filter.ANTIALIASED_CUBIC)
        if self.dtype == _UINT8 and may_overshoot.any():
            steps = (disable_unselected(may_overshoot, create_clamp_step(len(self), self.channels)), *steps)
        all_steps = np.concatenate([self.steps, *steps], axis=1, dtype=COLOR_STEP)
        kinds, channel_indices = all_steps["kind"], all_steps["values"][..., 0]
        if self.channels not in (1, 3) and np.isin(kinds, _RGB_STEP_KINDS).any():
            raise InputError(f"this color step requires RGB or gray images, not {self.channels} channels")
        is_per_channel = (kinds == ColorStepKind.SCALE) | (kinds == ColorStepKind.FILL)
        if (is_per_channel & (channel_indices >= self.channels)).any():
            raise InputError(f"a color step has more channel values than the images' {self.channels} channels")
        return replace(self, steps=all_steps, dtype=dtype or self.dtype)

    def apply_transform(self, transform: GeometricTransform) -> Self:
        """Fuse `transform` into the recipe, first materializing the rows where fusion would change the result."""
        is_resampled = np.broadcast_to(transform.filters != Filter.COPY, len(self))
        is_padded = _find_padded_rows(transform, self.sizes) if transform.needs_padding else None
        fill = _DEFAULT_FILL if transform.fill is None else transform.fill
        must_materialize = self._find_unfusable_rows(transform, is_resampled, is_padded, fill)
        recipe = self.materialize_rows(must_materialize) if must_materialize.any() else self

        layers = copy_records(recipe.layers)
        planes, fills, is_downscaled = recipe.planes, recipe.fills, recipe.is_downscaled
        if is_resampled.any():
            # The filter must not read pixels that an earlier crop removed.
            is_first_filter = is_resampled[:, None] & (layers["filter"] == Filter.COPY)
            layers["window"] = np.where(is_first_filter[..., None], recipe._clip_windows(), layers["window"])
            layers["filter"] = np.where(is_first_filter, np.reshape(transform.filters, (-1, 1)), layers["filter"])
            if transform.sigmas is not None:
                layers["sigma"] = np.where(is_first_filter, transform.sigmas[:, None], layers["sigma"])
            is_downscaled = is_downscaled | (compute_source_steps(transform.sampling).max(axis=-1) > 1 + 1e-9)
        if is_padded is not None:
            edges = np.where(is_padded[:, None, None], _create_edge_planes(recipe.sizes), _UNBOUNDED_PLANE)
            planes = np.concatenate([planes, np.repeat(edges[:, None], planes.shape[1], axis=1)], axis=2)
            fills = np.where(is_padded, fill, fills)
        layers["matrix"] = compose(layers["matrix"], transform.sampling)
        planes, sizes = compose(planes, transform.sampling), transform.sizes
        return replace(recipe, layers=layers, planes=planes, sizes=sizes, fills=fills, is_downscaled=is_downscaled)

    def _find_unfusable_rows(
        self, transform: GeometricTransform, is_resampled: _RowMask, is_padded: _RowMask | None, fill: float
    ) -> _RowMask:
        must_materialize = np.zeros(len(self), bool)
        if (is_transposed := transform.sampling[:, 0, 0] == 0).any():
            must_materialize |= is_transposed & _IS_AXIS_ALIGNED_ONLY[self.layers["filter"]].any(axis=1)
        if (needs_alignment := _IS_AXIS_ALIGNED_ONLY[transform.filters]).any():
            must_materialize |= needs_alignment & (self.layers["matrix"][..., 0, 1] != 0).any(axis=1)
        if is_resampled.any():
            filters = self.layers["filter"].max(axis=1)
            is_composable = (filters >= Filter.ANTIALIASED_LINEAR) | (filters == Filter.LABEL)
            is_composable &= filters == transform.filters
            must_materialize |= is_resampled & (filters != Filter.COPY) & ~is_composable
            if transform.sigmas is not None:  # A blur mixes pixels across layer edges.
                must_materialize |= is_resampled & (~np.isnan(self.fills) | self.is_layered)
            if self.is_downscaled.any():
                is_upscaled = compute_source_steps(transform.sampling).min(axis=-1) < 1 - 1e-9
                must_materialize |= self.is_downscaled & (filters != Filter.LABEL) & is_upscaled
        if is_padded is not None:
            must_materialize |= is_padded & ~np.isnan(self.fills) & (self.fills != fill)
        if self.steps.size:
            # Per-pixel steps commute with crops and flips. Contrast uses the mean, so it commutes only with flips.
            kinds, is_resized = self.steps["kind"], (transform.sizes != self.sizes).any(axis=1)
            has_new_pixels = is_resampled if is_padded is None else is_resampled | is_padded
            must_materialize |= has_new_pixels & (kinds != ColorStepKind.IDENTITY).any(axis=1)
            must_materialize |= ((kinds == ColorStepKind.FILL) | (kinds == ColorStepKind.NOISE)).any(axis=1)
            must_materialize |= is_resized & (kinds == ColorStepKind.CONTRAST).any(axis=1)
        return must_materialize

    def _clip_windows(self) -> NDArray[np.int64]:
        """Return each layer's window clipped to the canvas. Valid only for layers with `Filter.COPY`."""
        matrices, windows = self.layers["matrix"], self.layers["window"]
        origins = matrices[..., :2, 2]
        opposite_corners = origins + (matrices[..., :2, :2] * self.sizes[:, None, None, ::-1]).sum(axis=-1)
        start = np.maximum(np.rint(np.minimum(origins, opposite_corners)), windows[..., :2])
        end = np.minimum(np.rint(np.maximum(origins, opposite_corners)), windows[..., 2:])
        return np.concatenate([start, end], axis=-1).astype(np.int64)

    def to_pixels(self) -> NDArray[Any] | list[NDArray[Any]]:
        """Render to new HWC arrays: a stack if all images have the same size, otherwise a list."""
        if len(self) and (self.sizes == self.sizes[0]).all():
            require_renderable(*self.sizes[0].tolist())
            stack = np.empty((len(self), *self.sizes[0], self.channels), self.dtype)
            self.render(stack, "NHWC")
            return stack
        for size in self.sizes.tolist():
            require_renderable(*size)
        images = [np.empty((*size, self.channels), self.dtype) for size in self.sizes.tolist()]
        renderer = self._create_renderer()
        for row, image in enumerate(images):
            renderer.render(row, image[None], "NHWC")
        return images

    def render(self, output: NDArray[Any], layout: Layout) -> None:
        """Render all images into the contiguous batch `output`. Float dtypes use the 0..1 scale."""
        count, height, width, channels = (output.transpose(0, 2, 3, 1) if layout == "NCHW" else output).shape
        if (count, channels) != (len(self), self.channels) or (self.sizes != (height, width)).any():
            raise ValueError(f"the {layout} output shape {output.shape} does not match the recipe's images")
        self._create_renderer().render(0, output, layout)

    def _create_renderer(self) -> Renderer:
        return Renderer(self.sources, self.layers, (self.planes, self.steps, self.fills), self.dtype)


_LAYER_FIELDS = ("sources", "layers", "planes")
_ROW_FIELDS = (*_LAYER_FIELDS, "steps", "sizes", "fills", "is_downscaled")


def is_image_stack(array: NDArray[Any]) -> bool:
    """Whether a recipe can use `array` as its source without a copy."""
    return array.ndim == 4 and array.size > 0 and array.dtype in (_UINT8, _FLOAT32) and array.flags.c_contiguous


def as_pixels(array: NDArray[Any], batch_axis_count: int) -> NDArray[Any]:
    """Convert `array` to contiguous uint8 or float32 HWC images after `batch_axis_count` leading axes."""
    if array.ndim == batch_axis_count + 2:
        array = array[..., None]
    shape = array.shape[batch_axis_count:]
    if len(shape) != 3 or 0 in shape or not (array.dtype.kind == "f" or array.dtype in (np.uint8, np.uint16)):
        raise InputError(f"an image must be a uint8, uint16 or float HWC array, not {array.dtype} of shape {shape}")
    if array.dtype == np.uint16:
        return np.ascontiguousarray(array / np.float32(0xFFFF))
    return np.ascontiguousarray(array, _UINT8 if array.dtype == _UINT8 else _FLOAT32)


def _require_single_format(pixel_formats: set[tuple[int, np.dtype[Any]]]) -> tuple[int, np.dtype[Any]]:
    if len(pixel_formats) > 1:
        description = " and ".join(sorted(f"{channels} channels of {dtype}" for channels, dtype in pixel_formats))
        raise InputError(f"all images of a column must have the same channel count and dtype, not {description}")
    return pixel_formats.pop()


def _create_edge_planes(sizes: Sizes) -> NDArray[np.float64]:
    edges = np.tile(np.array([[1.0, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]]), (len(sizes), 1, 1))
    edges[:, 2:, 2] = sizes[:, ::-1]
    return edges


def _find_padded_rows(transform: GeometricTransform, input_sizes: Sizes) -> NDArray[np.bool_]:
    """Return, per row, whether the output canvas extends beyond the input."""
    edges = compose(_create_edge_planes(input_sizes), transform.sampling)
    heights, widths = transform.sizes.T[..., None]
    minimums = np.minimum(edges[..., 0] * widths, 0) + np.minimum(edges[..., 1] * heights, 0) + edges[..., 2]
    return np.asarray((minimums < -1e-6).any(axis=1))
