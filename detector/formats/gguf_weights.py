"""GGUF files with the tensor names of ggml's YOLO example, plus metadata keys for the cfg and the class names."""

from collections.abc import Sequence
from io import BufferedWriter
from pathlib import Path
from typing import Any, BinaryIO, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from feedframe.detector.formats.cfg_parser import parse_fit
from feedframe.detector.formats.cfg_writer import format_cfg
from feedframe.detector.formats.convolution_parameters import from_stored_arrays, get_stored_shapes, to_stored_arrays
from feedframe.detector.formats.gguf_container import open_gguf
from feedframe.detector.network.graph import ConvolutionWeights, Network, ResizeMode, Weights
from feedframe.ops.errors import InputError

_FORMAT_VERSION = 1
_VERSION_KEY = "feedframe.format_version"
_CFG_KEY = "feedframe.cfg"
"""The cfg includes the input size, the masks and, as `letter_box`, the resize mode."""
_NAMES_KEY = "feedframe.class_names"

_ValueType = gguf.GGUFValueType


class GgufWeights:
    """Reads a GGUF file. `cfg` and `names` are None for a file from ggml's converter, which has only tensors."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reader = open_gguf(path)
        self._tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        if (version := self._read_field(_VERSION_KEY, _ValueType.UINT32)) not in (None, _FORMAT_VERSION):
            raise InputError(f"{path}: its format version is {version}, not {_FORMAT_VERSION}; upgrade Feedframe")
        self.cfg: str | None = self._read_field(_CFG_KEY, _ValueType.STRING)
        self.names: list[str] | None = self._read_field(_NAMES_KEY, _ValueType.ARRAY, _ValueType.STRING)

    @property
    def default_resize_mode(self) -> ResizeMode:
        """The resize mode in the embedded cfg, or else "letterbox", which ggml always uses."""
        return parse_fit(self.cfg or "", f"the cfg in {self._path}") or "letterbox"

    def infer_class_count(self, network: Network) -> int | None:
        """Return the class count that the first head's biases imply, or None if they are missing."""
        head = network.heads[0]
        biases = self._tensors.get(f"l{list(network.convolutions).index(head.sources[0])}_biases")
        class_count = biases.n_elements // len(head.mask) - 5 if biases else 0
        return class_count if class_count > 0 else None

    def read(self, network: Network, network_name: str, partial: bool) -> Weights:
        """Read the weights of `network`. With `partial`, the file may end after any convolution."""
        weights: dict[int, ConvolutionWeights] = {}
        remaining = dict(self._tensors)
        for ordinal, index in enumerate(network.convolutions):
            if partial and weights and not remaining:
                break
            shapes = {f"l{ordinal}_{name}": shape for name, shape in get_stored_shapes(network, index).items()}
            if missing := [name for name in shapes if name not in remaining]:
                raise InputError(f"{self._path}: is missing the tensor {missing[0]} of {network_name}")
            arrays = [self._read_tensor(remaining.pop(name), shape, network_name) for name, shape in shapes.items()]
            weights[index] = from_stored_arrays(arrays)
        if remaining:
            raise InputError(f"{self._path}: {network_name} does not use the tensor {next(iter(remaining))!r:.60}")
        return weights

    def _read_tensor(self, tensor: gguf.ReaderTensor, shape: tuple[int, ...], network_name: str) -> NDArray[np.float32]:
        if tensor.data.dtype.kind != "f":
            raise InputError(f"{self._path}: {tensor.name} must be F32 or F16, not {tensor.tensor_type.name}")
        if tensor.data.squeeze().shape != tuple(side for side in shape if side != 1):
            raise InputError(f"{self._path}: {network_name} needs {tensor.name} as {shape}, not {tensor.data.shape}")
        return np.array(tensor.data, np.float32).reshape(shape)  # Copy, so that the file can be unmapped.

    def _read_field(self, key: str, *types: gguf.GGUFValueType) -> Any:
        if (field := self._reader.get_field(key)) is None:
            return None
        if tuple(field.types) != types:
            raise InputError(f"{self._path}: {key} must have the type {' of '.join(kind.name for kind in types)}")
        try:
            return field.contents()
        except UnicodeDecodeError:
            raise InputError(f"{self._path}: {key} is not UTF-8 text") from None


def write_gguf(
    file: BinaryIO, network: Network, weights: Weights, names: Sequence[str], fit: ResizeMode, *, float16: bool
) -> None:
    """As in ggml's converter, `float16` rounds only the kernels."""
    writer = gguf.GGUFWriter(None, "darknet-yolo")
    writer.add_uint32(_VERSION_KEY, _FORMAT_VERSION)
    writer.add_string(_CFG_KEY, format_cfg(network, fit))
    writer.add_array(_NAMES_KEY, list(names))
    tensors = {
        f"l{ordinal}_{name}": _convert_to_float16(array, index) if float16 and name == "weights" else array
        for ordinal, index in enumerate(network.convolutions)
        for name, array in zip(get_stored_shapes(network, index), to_stored_arrays(weights[index]), strict=True)
    }
    for name, array in tensors.items():
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
    # By default, the writer opens the file itself and uses `tofile`, whose errors have no errno.
    writer.fout, writer.state = [cast(BufferedWriter, file)], gguf.WriterState.EMPTY
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for array in tensors.values():
        writer.write_padding(file, file.tell())
        file.write(array.tobytes())
    writer.write_padding(file, file.tell())


def _convert_to_float16(kernels: NDArray[np.float32], index: int) -> NDArray[np.float16]:
    if (maximum := np.abs(kernels).max()) > np.finfo(np.float16).max:
        raise InputError(f"layer {index} has the value {maximum:g}, which is too large for float16; save in float32")
    return kernels.astype(np.float16)
