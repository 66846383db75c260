"""Image sources that are decoded on demand, and the selection of the scale at which each is decoded."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.codecs.image_decoder import ImageFile, decode_files
from feedframe.ops.codecs.jpeg import Window, compute_reduced_shape
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.geometry.transforms import compute_source_steps
from feedframe.ops.rendering.layer import are_lazy
from feedframe.ops.runtime.memory import get_address

Pixels = NDArray[np.uint8]

_MIN_STEP_AFTER_REDUCTION = 2.0
"""The downscaling factor left to the filter, which hides the block artifacts of reduced JPEG decoding."""
_REDUCTION_THRESHOLDS = _MIN_STEP_AFTER_REDUCTION * np.array([2, 4, 8])


class LazySource(Protocol):
    """A source of RGB uint8 pixels that is decoded on demand."""

    @property
    def size(self) -> tuple[int, int]: ...

    @property
    def max_reduction(self) -> int: ...

    @property
    def flipped_axes(self) -> tuple[bool, bool]:
        """For y and x, whether the partial pixel of a reduced decode is first instead of last."""

    def decode_pixels(self, reduction: int, window: Window | None = None, /) -> Pixels:
        """Decode at 1/`reduction` of the size. Only `window`, in full-size pixels, will be read."""


class SharedSource:
    """Caches the decoded pixels of a source that several recipes use, until `use_count` layers have been rendered."""

    def __init__(self, source: LazySource, use_count: float = math.inf) -> None:
        self.size, self.max_reduction, self.flipped_axes = source.size, source.max_reduction, source.flipped_axes
        self._source, self._use_count = source, use_count
        self._pixels_by_reduction: dict[int, Pixels] = {}

    @classmethod
    def create_persistent(cls, source: LazySource) -> SharedSource:
        shared = source if isinstance(source, SharedSource) else cls(source)
        shared._use_count = math.inf
        return shared

    @property
    def is_persistent(self) -> bool:
        return self._use_count == math.inf or getattr(self._source, "is_persistent", False)

    def decode_pixels(self, reduction: int, window: Window | None = None) -> Pixels:
        if (pixels := self._pixels_by_reduction.get(reduction)) is None:
            pixels = self._pixels_by_reduction[reduction] = self._source.decode_pixels(reduction)
        return pixels

    def resolve(self, use_count: int) -> LazySource:
        """Return the source to decode for `use_count` layers: the wrapped one if no other layer needs the pixels."""
        if use_count < self._use_count or self._pixels_by_reduction:
            return self
        return self._source.resolve(1) if isinstance(self._source, SharedSource) else self._source

    def release(self, use_count: int) -> None:
        """Free the pixels after their last use, so that the next file is decoded into memory still in the CPU cache."""
        self._use_count -= use_count
        if self._use_count <= 0:
            self._pixels_by_reduction.clear()


@dataclass(slots=True)
class DecodeRequest:
    """One decode of a source, for all layers that read it at one scale."""

    source: LazySource
    reduction: int
    shape: tuple[int, int, int]
    window: Window
    """The bounding box of the layers' windows, in full-size pixels."""
    layer_indices: list[int]
    """Ascending indices into the flattened layers."""

    def resolve_source(self) -> LazySource:
        return self.source.resolve(len(self.layer_indices)) if isinstance(self.source, SharedSource) else self.source


def decode_sources(requests: list[DecodeRequest], addresses: NDArray[np.int64]) -> list[Pixels]:
    """Return the pixels of each request, and set its layers' entries in the flat `addresses`."""
    decodes = [(request.resolve_source(), request) for request in requests]
    files = [(file, request.reduction, request.window) for file, request in decodes if isinstance(file, ImageFile)]
    file_images = iter(decode_files(files))
    images = [
        next(file_images) if isinstance(source, ImageFile) else source.decode_pixels(request.reduction, request.window)
        for source, request in decodes
    ]
    for request, pixels in zip(requests, images, strict=True):
        if pixels.shape != request.shape or not pixels.flags.c_contiguous:
            height, width = request.source.size
            raise InputError(f"an image's header declares {width} x {height}, but it decodes to {pixels.shape}")
        address = get_address(pixels)
        for index in request.layer_indices:
            addresses[index] = address
        if isinstance(request.source, SharedSource):
            request.source.release(len(request.layer_indices))
    return images


def create_decode_requests(sources: NDArray[np.object_], layers: NDArray[np.void]) -> list[DecodeRequest]:
    """Return the decodes that the flat `layers` need, in order of first use, and adapt `layers` to their scales."""
    is_undecoded = layers["address"] == 0
    if not is_undecoded.any() and not layers["reducible"].any():
        return []
    steps = compute_source_steps(layers["matrix"]).min(axis=-1) * (layers["filter"] >= Filter.AREA)
    reductions = 1 << _REDUCTION_THRESHOLDS.searchsorted(steps, "right")
    is_requested = are_lazy(layers) | ((layers["reducible"] != 0) & (reductions > 1))
    for source in sources[is_undecoded & ~is_requested].tolist():
        if isinstance(source, SharedSource):  # Its layer is not visible.
            source.release(1)

    (indices,) = is_requested.nonzero()
    fields = indices, sources[indices], reductions[indices], layers["window"][indices]
    requests: dict[tuple[int, int], DecodeRequest] = {}
    row_bytes, reduced_layers = [], []
    for index, source, reduction, window in zip(*(field.tolist() for field in fields), strict=True):
        if reduction > 1 and (reduction := min(reduction, source.max_reduction)) > 1:
            reduced_layers.append((index, reduction, *source.size, *source.flipped_axes))
        if request := requests.get(key := (id(source), reduction)):
            request.layer_indices.append(index)
            if window != request.window:
                x0, y0, x1, y1 = request.window
                request.window = [min(x0, window[0]), min(y0, window[1]), max(x1, window[2]), max(y1, window[3])]
        else:
            shape = compute_reduced_shape(source.size, reduction)
            request = requests[key] = DecodeRequest(source, reduction, shape, window, [index])
        row_bytes.append(3 * request.shape[1])
    layers["row_bytes"][indices] = row_bytes
    if reduced_layers:
        _reduce_layers(layers, np.array(reduced_layers))
    return list(requests.values())


def _reduce_layers(layers: NDArray[np.void], table: NDArray[np.int64]) -> None:
    """Map layers to their reduced sources. A row of `table` is (index, reduction, height, width, y flip, x flip)."""
    indices, reductions = table[:, 0], table[:, 1:2]
    offsets = (-table[:, 2:4] % reductions * table[:, 4:])[:, ::-1]
    matrices = layers["matrix"][indices, :2]
    matrices[..., 2] += offsets
    layers["matrix"][indices, :2] = matrices / reductions[..., None]
    windows = (layers["window"][indices] + np.tile(offsets, 2)) / reductions
    layers["window"][indices] = np.hstack([np.floor(windows[:, :2]), np.ceil(windows[:, 2:])])
