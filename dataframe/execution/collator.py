"""Collates one column of one batch. This is the only module that converts between NHWC and NCHW."""

import threading
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.column_values import Indices, Ragged, Values, as_ragged, as_recipe, concatenate, to_rows
from feedframe.dataframe.values.pillow_conversion import convert_index_arrays_to_rgb
from feedframe.dataframe.values.views import Views
from feedframe.ops.errors import InputError
from feedframe.ops.gpu_rendering.gpu_renderer import GpuRenderer
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.numeric import is_numeric_dtype
from feedframe.ops.rendering.cpu_renderer import BFLOAT16, Layout
from feedframe.ops.runtime import gpu
from feedframe.ops.runtime.lazy_imports import TorchDevice, is_tensor, torch
from feedframe.ops.runtime.memory import BufferPool

IMAGE_DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in ("uint8", "float32", "float16")},
    "bfloat16": BFLOAT16,
}
_RENDERABLE_DTYPES = (np.dtype(np.uint8), np.dtype(np.float32))
MAX_INFERRED_CHANNELS = 4


@dataclass(frozen=True)
class CollationSpec:
    """The options for batching one column."""

    name: str
    layout: Layout | None
    """None for a column that is never treated as images, regardless of its rank."""
    dtype: str | None = None
    """A key of `IMAGE_DTYPES`."""
    ragged: bool = False
    pinned_for: TorchDevice | None = None
    """The GPU for which the images are allocated in pinned memory."""
    renderer: GpuRenderer | None = None
    """If set, stacked images are rendered on its GPU."""
    is_private: bool = False
    """Whether nothing else refers to the column's arrays, so that ragged rows become tensors without a copy."""
    as_array: bool = False
    """Whether images are returned as a NumPy array instead of a tensor."""
    content: Literal["image", "mapped-image", "views", "unknown"] = "image"
    """Whether the column is known to hold images, is the result of `map` on images or of `multi_view`, or neither."""

    def is_image_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether a rank-3 value of `shape` is an HWC image, to which `layout` and `dtype` apply."""
        if self.content == "image" or shape[2] <= MAX_INFERRED_CHANNELS:
            return True
        if self.content == "unknown" or shape[0] < min(shape[1:]):
            return False
        if shape[2] < min(shape[:2]):
            return True
        raise InputError(
            f"map replaced the images in column {self.name!r} with values of shape {shape}, which may be HWC "
            "or CHW. Pass batch(images=[...]), and list the column only if it is HWC"
        )


class Collator:
    """Collects the slices of a batch, in any order and from any thread."""

    def __init__(self, spec: CollationSpec, rows: Indices, buffers: BufferPool) -> None:
        self._spec, self._rows, self._buffers = spec, rows, buffers
        self._slices: dict[int, Values] = {}
        self._images: Any = None
        """An array, or a tensor if the images are rendered on a GPU."""
        self._first_image: tuple[int, tuple[int, ...], np.dtype[Any]] | None = None
        self._view_collators: list[Collator] = []
        self._lock = threading.Lock()

    def add_slice(self, start: int, values: Values) -> None:
        if self._spec.content == "views" and isinstance(values, list):
            values = _restore_views(values)
        if isinstance(values, Views):
            self._add_views(start, values)
            return
        if isinstance(values, np.ndarray) and values.ndim != 4:
            self._slices[start] = values
            return
        if self._spec.layout and self._spec.content == "image":
            values = convert_index_arrays_to_rgb(values)
        shapes = self._get_image_shapes(values)
        if shapes is None or not (self._spec.ragged or self._spec.is_image_shape(tuple(shapes[0].tolist()))):
            self._slices[start] = values.to_pixels() if isinstance(values, Recipe) else values
        elif self._spec.ragged:
            self._slices[start] = [self._convert_single_image(image) for image in to_rows(values)]
        else:
            arrays: list[Any] = values if isinstance(values, list) else [values]
            dtype = arrays[0].dtype
            for offset, image in enumerate(arrays):
                if image.dtype != dtype:  # Type promotion would mix the 0..255 and 0..1 scales.
                    raise self._create_mismatch_error({start: dtype, start + offset: image.dtype})
            self._write_images(self._get_destination(start, shapes, dtype), values, dtype)

    def collate(self) -> Any:
        if self._images is None and not self._view_collators:
            return self._stack(concatenate([self._slices[start] for start in sorted(self._slices)]))
        if self._slices:
            raise InputError(f"column {self._spec.name!r} has images in some rows of a batch, but not in all")
        if self._view_collators:
            return [collator.collate() for collator in self._view_collators]
        return self._images if self._spec.as_array else self._convert_to_image_tensor(self._images)

    def _add_views(self, start: int, views: Views) -> None:
        with self._lock:
            if not self._view_collators:
                spec = replace(self._spec, content="image")
                self._view_collators = [Collator(spec, self._rows, self._buffers) for _ in views.recipes]
        if len(views.recipes) != len(self._view_collators):
            raise InputError(f"all rows of column {self._spec.name!r} must have the same number of views")
        for collator, recipe in zip(self._view_collators, views.recipes, strict=True):
            collator.add_slice(start, recipe)

    def _get_image_shapes(self, values: Values) -> NDArray[np.int64] | None:
        if self._spec.layout is None or isinstance(values, Ragged | Views):
            return None
        if isinstance(values, Recipe):
            return np.column_stack([values.sizes, np.full(len(values), values.channels)])
        if isinstance(values, np.ndarray):
            return np.tile(values.shape[1:], (len(values), 1))
        if all(isinstance(value, np.ndarray) and value.ndim == 3 for value in values):
            return np.array([value.shape for value in values])
        return None

    def _get_destination(self, start: int, shapes: NDArray[np.int64], dtype: np.dtype[Any]) -> Any:
        with self._lock:
            if self._images is None or self._first_image is None:
                shape = tuple(shapes[0].tolist())
                self._images = self._allocate_images(len(self._rows), shape, dtype)
                self._first_image = start, shape, dtype
        first_position, shape, first_dtype = self._first_image
        if (is_mismatched := (shapes != shape).any(axis=1)).any():
            offset = int(is_mismatched.argmax())
            raise self._create_mismatch_error({first_position: shape, start + offset: tuple(shapes[offset].tolist())})
        if dtype != first_dtype:
            raise self._create_mismatch_error({first_position: first_dtype, start: dtype})
        return self._images[start : start + len(shapes)]

    def _allocate_images(self, image_count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        height, width, channels = shape
        if height in (1, 3) and min(width, channels) > 16:
            raise InputError(
                f"column {self._spec.name!r} has the shape {shape}, which looks like CHW, but images are "
                "HWC until batched. Transpose it, or omit it from batch(images=[...]) to stack it unchanged"
            )
        output_shape = (channels, height, width) if self._spec.layout == "NCHW" else shape
        output_dtype = IMAGE_DTYPES[self._spec.dtype] if self._spec.dtype else dtype
        if self._spec.renderer and not self._spec.ragged and (self._spec.dtype or dtype in _RENDERABLE_DTYPES):
            tensor_dtype = getattr(torch, self._spec.dtype or dtype.name)
            return self._spec.renderer.allocate_batch((image_count, *output_shape), tensor_dtype)
        if self._spec.pinned_for is not None:
            return gpu.allocate_pinned((image_count, *output_shape), output_dtype, self._spec.pinned_for)
        return self._buffers.allocate((image_count, *output_shape), output_dtype)

    def _write_images(self, destination: Any, values: Any, dtype: np.dtype[Any]) -> None:
        assert self._spec.layout is not None
        is_planar = self._spec.layout == "NCHW"
        if self._spec.renderer and is_tensor(destination):
            self._spec.renderer.render(as_recipe(values), destination, self._spec.layout)
        elif isinstance(values, Recipe) or self._spec.dtype or (is_planar and dtype in _RENDERABLE_DTYPES):
            as_recipe(values).render(destination, self._spec.layout)
        else:
            (destination.transpose(0, 2, 3, 1) if is_planar else destination)[...] = values

    def _convert_single_image(self, image: NDArray[Any]) -> torch.Tensor:
        if not self._spec.is_image_shape(image.shape):
            return _to_tensor(image)
        destination = self._allocate_images(1, image.shape, image.dtype)
        self._write_images(destination, image[None], image.dtype)
        return self._convert_to_image_tensor(destination[0])

    def _convert_to_image_tensor(self, images: Any) -> torch.Tensor:
        tensor = images if is_tensor(images) else torch.from_numpy(images)
        return tensor.view(torch.bfloat16) if self._spec.dtype == "bfloat16" else tensor

    def _stack(self, values: Values) -> Any:
        if isinstance(values, list) and not _are_numeric(values):
            if self._spec.ragged or not all(map(is_tensor, values)):
                return values
            self._require_equal_shapes([tuple(value.shape) for value in values])
            return torch.stack(values)
        if self._spec.ragged:
            if self._spec.is_private and isinstance(values, list) and all(type(row) is np.ndarray for row in values):
                return list(map(torch.from_numpy, values))
            return _to_tensor_list(values)
        if not isinstance(values, np.ndarray):
            values = self._stack_equal_shapes(values)
        return _to_tensor(values) if is_numeric_dtype(values.dtype) else values.tolist()

    def _stack_equal_shapes(self, values: Values) -> NDArray[Any]:
        if isinstance(values, Ragged):
            item_shape, lengths = values.items.shape[1:], values.lengths
            if (lengths != lengths[0]).any():
                self._require_equal_shapes([(length, *item_shape) for length in lengths.tolist()])
            return values.items.reshape(len(values), lengths[0], *item_shape)
        rows = to_rows(values)
        try:
            return np.array(rows)
        except ValueError:
            self._require_equal_shapes([np.shape(row) for row in rows])
            raise

    def _require_equal_shapes(self, shapes: list[tuple[int, ...]]) -> None:
        for position, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise self._create_mismatch_error({0: shapes[0], position: shape})

    def _create_mismatch_error(self, properties: dict[int, Any]) -> InputError:
        """`properties` maps positions in the batch to the shapes or dtypes that differ."""
        name = self._spec.name
        rows = " but ".join(f"{value} in row {self._rows[position]}" for position, value in sorted(properties.items()))
        return InputError(f"cannot batch column {name!r}: it is {rows}. Resize or pad it, or pass ragged=[{name!r}]")


def _restore_views(rows: list[Any]) -> Values:
    """Return the `rows` that `map` made of views as `Views`, if each is still a list of as many HWC images."""
    if not all(isinstance(row, list) and row and len(row) == len(rows[0]) for row in rows):
        return rows
    if not all(isinstance(image, np.ndarray) and image.ndim == 3 for row in rows for image in row):
        return rows
    return Views(tuple(map(Recipe.from_arrays, zip(*rows, strict=True))))


def _are_numeric(values: list[Any]) -> bool:
    return all(issubclass(value_type, Number) for value_type in set(map(type, values))) or all(map(_is_numeric, values))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not value or _is_numeric(value[0])
    return isinstance(value, Number | np.bool_) or (isinstance(value, np.ndarray) and is_numeric_dtype(value.dtype))


def _to_tensor(array: Any) -> torch.Tensor:
    """Copy `array` to a tensor, so that a batch never shares memory with the source or with another column."""
    copy = np.array(array, order="C")
    return torch.from_numpy(copy if copy.dtype.isnative else copy.astype(copy.dtype.newbyteorder()))


def _to_tensor_list(values: Values) -> list[Any]:
    if isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim == 1):
        return [_to_tensor(value) for value in values]
    ragged = as_ragged(values)
    if not is_numeric_dtype(ragged.items.dtype):
        return [row.tolist() for row in to_rows(ragged)]
    return list(torch.split(_to_tensor(ragged.items), ragged.lengths.tolist()))
