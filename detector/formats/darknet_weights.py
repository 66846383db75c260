"""Darknet's `.weights` format: a short header, then the raw float32 values of each convolution in layer order."""

import math
import struct
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np

from feedframe.detector.formats.convolution_parameters import from_stored_arrays, get_stored_shapes, to_stored_arrays
from feedframe.detector.network.graph import Network, ResizeMode, Weights
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath

_VERSION = struct.Struct("<3I")
_FLOAT = np.dtype("<f4")
_VERSION_BY_MODE = {"letterbox": (0, 2, 0), "stretch": (0, 2, 5)}
"""The original darknet writes 0.2.0 and letterboxes. AlexeyAB's writes 0.2.5 and stretches by default."""


class DarknetWeights:
    """Reads a darknet weights file. It has no shapes or checksum, so only its size can be checked against a network."""

    cfg = names = None
    """Darknet stores these in separate files."""

    def __init__(self, path: StrPath) -> None:
        self._path = Path(path)
        self._file_size = self._path.stat().st_size
        with self._path.open("rb") as file:
            header = file.read(_VERSION.size)
        if len(header) < _VERSION.size:
            raise InputError(f"{path}: {len(header)} bytes is too short for darknet weights")
        major, minor, _ = version = _VERSION.unpack(header)
        if max(major, minor) >= 1000:
            raise InputError(f"{path}: not darknet weights or GGUF; the file starts with {header!r}")
        # The count of training images follows. It has 64 bits since version 0.2, and 32 before.
        self._header_bytes = _VERSION.size + (8 if major * 10 + minor >= 2 else 4)
        self.default_resize_mode: ResizeMode = "stretch" if version == _VERSION_BY_MODE["stretch"] else "letterbox"

    def infer_class_count(self, network: Network) -> int | None:
        """Return the class count for which `network` matches the file size, or None if there is none."""
        bytes_per_class = sum(
            len(head.mask) * _compute_layer_bytes(network, source) // head.shape.channels
            for head in network.heads
            for source in head.sources
            if source in network.convolutions
        )
        extra_bytes = self._file_size - self._compute_offsets(network)[-1]
        if not bytes_per_class or extra_bytes % bytes_per_class:
            return None
        class_count = network.heads[0].classes + extra_bytes // bytes_per_class
        return class_count if class_count > 0 else None

    def read(self, network: Network, network_name: str, partial: bool) -> Weights:
        """Read the weights of `network`. With `partial`, the file may end after any convolution."""
        offsets = self._compute_offsets(network)
        if self._file_size not in (offsets[1:] if partial else offsets[-1:]):
            raise self._create_size_error(network, network_name)
        values = np.fromfile(self._path, _FLOAT, offset=self._header_bytes)
        weights = {}
        for index in list(network.convolutions)[: offsets.index(self._file_size)]:
            arrays = []
            for shape in get_stored_shapes(network, index).values():
                array, values = values[: math.prod(shape)], values[math.prod(shape) :]
                arrays.append(array.reshape(shape))
            weights[index] = from_stored_arrays(arrays)
        return weights

    def _compute_offsets(self, network: Network) -> list[int]:
        """Return the end offsets of the header and of each convolution, in bytes."""
        layer_sizes = (_compute_layer_bytes(network, index) for index in network.convolutions)
        return list(accumulate(layer_sizes, initial=self._header_bytes))

    def _create_size_error(self, network: Network, network_name: str) -> InputError:
        *layer_offsets, expected_size = self._compute_offsets(network)
        if class_count := self.infer_class_count(network):
            advice = f"it would match classes={class_count}"
        elif self._file_size in layer_offsets[1:]:
            last_layer = list(network.convolutions)[layer_offsets.index(self._file_size) - 1]
            advice = f"it is a backbone that ends with layer {last_layer}; for training, load it with partial=True"
        else:
            problem = "is truncated" if self._file_size < expected_size else "has extra bytes"
            advice = f"it {problem}, or needs a different cfg"
        return InputError(
            f"{self._path}: expected {expected_size:,} bytes for {network_name} with "
            f"{network.heads[0].classes} classes, found {self._file_size:,}; {advice}"
        )


def write_darknet_weights(file: BinaryIO, weights: Weights, fit: ResizeMode) -> None:
    file.write(_VERSION.pack(*_VERSION_BY_MODE[fit]) + bytes(8))
    for index in sorted(weights):
        for array in to_stored_arrays(weights[index]):
            file.write(array.astype(_FLOAT, copy=False).tobytes())


def _compute_layer_bytes(network: Network, index: int) -> int:
    return _FLOAT.itemsize * sum(map(math.prod, get_stored_shapes(network, index).values()))
