"""A copy in GPU memory of a range of host memory that only grows, such as the pixels of an image cache."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.log import logger
from feedframe.ops.runtime import gpu
from feedframe.ops.runtime.lazy_imports import TorchDevice, torch
from feedframe.ops.runtime.memory import get_address

_UPLOAD_BYTES = 1 << 26
"""The size of one transfer, and the growth of the host memory that is copied before any row needs it."""


class PixelStore(Protocol):
    def get_pixel_bytes(self) -> NDArray[np.uint8]:
        """Return a view of all pixel data so far. Once it is not empty, its address and bytes never change."""


class ResidentPixels(NamedTuple):
    """A prefix of the pixel data of `store`, as consecutive segments. It keeps both copies allocated."""

    store: PixelStore
    segments: tuple[Any, ...]
    host_bounds: NDArray[np.int64]
    """The host address of each segment, followed by the end address of the last one."""
    address_shifts: NDArray[np.int64]
    """For each segment, its device address minus its host address."""
    max_bytes: int

    def translate_addresses(self, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the device address of each host range `starts:ends`, or 0 unless one segment contains it."""
        if not self.segments:
            return np.zeros_like(starts)
        indices = np.maximum(np.searchsorted(self.host_bounds[:-1], starts, "right") - 1, 0)
        is_resident = (starts >= self.host_bounds[0]) & (ends <= self.host_bounds[indices + 1])
        return np.where(is_resident, starts + self.address_shifts[indices], 0)


class DeviceMirror:
    """Copies the first `max_bytes` of the store that `get_store` returns to `device`, as the store grows.

    Recipes keep their host addresses, so a step that needs pixels on the CPU never reads GPU memory.
    """

    def __init__(self, get_store: Callable[[], PixelStore], device: TorchDevice, max_bytes: int) -> None:
        self._get_store, self.device, self.max_bytes = get_store, device, max_bytes
        self._resident: ResidentPixels | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceMirror, (self._get_store, self.device, self.max_bytes)

    def update_resident_pixels(self, addresses: NDArray[np.int64]) -> ResidentPixels | None:
        """Extend the copy if it lacks the stored pixels at any of the host `addresses`, and return it.

        Return None while the store is empty.
        """
        with self._lock:
            store, resident = self._get_store(), self._resident
            pixels = store.get_pixel_bytes()
            if not len(pixels):  # An empty view has no meaningful address.
                return None
            if resident is None or resident.store is not store:
                host_bounds = np.array([get_address(pixels)], np.int64)
                resident = self._resident = ResidentPixels(store, (), host_bounds, host_bounds[:0], self.max_bytes)
            start, end = resident.host_bounds[[0, -1]].tolist()
            pending = pixels[end - start : resident.max_bytes]
            if len(pending) >= _UPLOAD_BYTES or ((addresses >= end) & (addresses < end + len(pending))).any():
                resident = self._resident = self._append_segment(resident, pending)
            return resident

    def _append_segment(self, resident: ResidentPixels, pixels: NDArray[np.uint8]) -> ResidentPixels:
        stream = gpu.get_device_streams(self.device).render
        start, end = resident.host_bounds[[0, -1]].tolist()
        try:
            segment = gpu.allocate_on_stream(pixels.shape, torch.uint8, stream)
        except torch.OutOfMemoryError:
            message = "The image cache on %s is out of memory at %.0f MB. Other images are uploaded for each batch."
            logger.warning(message, self.device, (end - start) / 1e6)
            return resident._replace(max_bytes=end - start)
        for offset in range(0, len(pixels), _UPLOAD_BYTES):
            part = slice(offset, offset + _UPLOAD_BYTES)
            staged = gpu.allocate_pinned(pixels[part].shape, pixels.dtype, self.device)
            staged[:] = pixels[part]
            with gpu.run_on_stream(stream):
                segment[part].copy_(torch.from_numpy(staged), non_blocking=True)
        return resident._replace(
            segments=(*resident.segments, segment),
            host_bounds=np.append(resident.host_bounds, end + len(pixels)),
            address_shifts=np.append(resident.address_shifts, segment.data_ptr() - end),
        )
