"""A pickled object that many processes load, while they share one copy of its arrays."""

import ctypes
import io
import mmap
import os
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.runtime.memory import CACHE_LINE, get_address, round_up
from feedframe.ops.runtime.process_pickling import ValuePickler, deserialize_with_new_classes
from feedframe.ops.runtime.shared_memory import FileRegion, SharedFile
from feedframe.ops.runtime.thread_pool import map_in_parallel

_MIN_SHARED_BYTES = 1 << 14
_MIN_FILE_REGION_BYTES = 1 << 20
_MIN_SEPARATE_BYTES = 1 << 26
"""A buffer of this size gets its own file, so that a change to another buffer does not copy it again."""
_TASK_BYTES = 1 << 24
_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) r(w.s|-..) (\w+) \S+ \d+ +(/.*)$", re.MULTILINE)
"""A line of /proc/self/maps whose memory cannot differ from the file: it is shared or read-only."""
_copies: weakref.WeakValueDictionary[tuple[int, int], _SharedCopy] = weakref.WeakValueDictionary()

type _Bytes = NDArray[np.uint8]


class _SharedCopy:
    """The concatenation of `parts` in a shared file. A process that writes to its map changes only its own view."""

    def __init__(self, parts: Sequence[_Bytes]) -> None:
        self.sizes = list(map(len, parts))
        self.offsets = list(accumulate((round_up(size, CACHE_LINE) for size in self.sizes), initial=0))
        self.file = SharedFile(self.offsets[-1], mmap.ACCESS_COPY)
        self._content = np.frombuffer(self.file.region._replace(access=mmap.ACCESS_WRITE).map_memory(), np.uint8)
        self._apply_to_slices(ctypes.memmove, parts)

    def has_content(self, parts: Sequence[_Bytes]) -> bool:
        return self.sizes == list(map(len, parts)) and not any(self._apply_to_slices(_load_memcmp(), parts))

    def _apply_to_slices(self, function: Callable[[int, int, int], int], parts: Sequence[_Bytes]) -> list[int]:
        """Return `function(address in the copy, address in a part, size)` for each slice of `parts`."""
        address = get_address(self._content)
        slices = [
            (address + offset + start, get_address(part) + start, min(_TASK_BYTES, len(part) - start))
            for offset, part in zip(self.offsets, parts, strict=False)
            for start in range(0, len(part), _TASK_BYTES)
        ]
        is_large = len(self._content) > max(_TASK_BYTES, len(slices) * _MIN_FILE_REGION_BYTES)
        return map_in_parallel(lambda arguments: function(*arguments), slices, should_parallelize=is_large)


@cache
def _load_memcmp() -> Callable[[int, int, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return signature(("memcmp", ctypes.CDLL(None)))


def _share_parts(parts: Sequence[_Bytes]) -> _SharedCopy:
    """Reuse the latest copy of the same memory, unless that memory was modified since."""
    key = os.getpid(), hash(tuple((get_address(part), len(part)) for part in parts))
    copy = _copies.get(key)
    if copy is None or not copy.has_content(parts):
        copy = _copies[key] = _SharedCopy(parts)
    return copy


class SnapshotPickler(ValuePickler):
    """Collects the memory of large arrays, tensors and Arrow buffers in `buffers` instead of pickling it."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        buffers: list[_Bytes] = []
        self.buffers = buffers

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _MIN_SHARED_BYTES:
                return True
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        super().__init__(self.file, 5, is_in_band)

    def reducer_override(self, value: Any) -> Any:
        # NumPy would copy strided arrays and memory maps into the pickle.
        if type(value) in (np.ndarray, np.memmap) and value.nbytes >= _MIN_SHARED_BYTES and not value.dtype.hasobject:
            start, end = np.lib.array_utils.byte_bounds(value)
            data = (start, not value.flags.writeable)
            interface = {"version": 3, "shape": (end - start,), "typestr": "|u1", "data": data}
            memory: Any = np.asarray(SimpleNamespace(__array_interface__=interface, owner=value))
            layout = pickle.PickleBuffer(memory), get_address(value) - start, value.strides
            return np.ndarray, (value.shape, value.dtype, *layout)
        return super().reducer_override(value)

    def find_file_region(self, buffer: _Bytes) -> FileRegion | None:
        """Return the region of a file that `buffer` maps, if any."""
        address = get_address(buffer)
        for start, end, mode, offset, path in self._file_mappings if len(buffer) >= _MIN_FILE_REGION_BYTES else ():
            if start <= address <= end - len(buffer) and path.is_file():
                access = mmap.ACCESS_WRITE if mode.startswith(b"w") else mmap.ACCESS_READ
                return FileRegion(str(path), path.stat().st_ino, offset + address - start, len(buffer), access)
        return None

    @cached_property
    def _file_mappings(self) -> list[tuple[int, int, bytes, int, Path]]:
        lines = _FILE_MAPPING.findall(Path("/proc/self/maps").read_bytes()) if sys.platform == "linux" else []
        return [
            (int(start, 16), int(end, 16), mode, int(offset, 16), Path(os.fsdecode(path)))
            for start, end, mode, offset, path in lines
        ]


class Snapshot:
    """Other processes can call `load_snapshot(region)` while this object exists."""

    def __init__(self, payload: _Bytes, copies: list[_SharedCopy]) -> None:
        self.payload, self._copies = _SharedCopy([payload]), copies
        self.region = self.payload.file.region


def create_snapshot(pickler: SnapshotPickler, previous: Snapshot | None) -> Snapshot:
    """Return a snapshot of the object that `pickler` dumped. It is `previous` if no byte has changed."""
    keys = [(get_address(buffer), len(buffer)) for buffer in pickler.buffers]
    buffers = dict(zip(keys, pickler.buffers, strict=True))
    locations: dict[tuple[int, int], tuple[FileRegion, int, int]] = {}
    groups: list[list[tuple[int, int]]] = [[]]
    for key, buffer in buffers.items():
        if region := pickler.find_file_region(buffer):
            locations[key] = region, 0, len(buffer)
        elif len(buffer) >= _MIN_SEPARATE_BYTES:
            groups.append([key])
        else:
            groups[0].append(key)
    copies = []
    for group in filter(None, groups):
        copies.append(copy := _share_parts([buffers[key] for key in group]))
        for key, offset, size in zip(group, copy.offsets, copy.sizes, strict=False):
            locations[key] = copy.file.region, offset, size
    payload = np.frombuffer(pickle.dumps(([locations[key] for key in keys], pickler.file.getvalue())), np.uint8)
    return previous if previous and previous.payload.has_content([payload]) else Snapshot(payload, copies)


def load_snapshot(region: FileRegion) -> Any:
    locations, data = pickle.loads(region.map_memory())
    map_region = cache(FileRegion.map_memory)
    buffers = [map_region(source)[offset : offset + size] for source, offset, size in locations]
    return deserialize_with_new_classes(data, buffers)
