"""Opens a GGUF file without trusting the counts and sizes that it declares."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedframe.detector.formats.limits import MAX_GGUF_KEYS, MAX_GGUF_LIST_ITEMS, MAX_GGUF_TENSORS
from feedframe.ops.errors import InputError


def open_gguf(path: Path) -> gguf.GGUFReader:
    try:
        with np.errstate(over="raise"):
            return _CheckedReader(path)
    except (ValueError, LookupError, ArithmeticError) as error:
        raise InputError(f"{path}: not a valid GGUF file: {error}") from None


class _CheckedReader(gguf.GGUFReader):
    """Adds the bounds checks that `gguf.GGUFReader` lacks: it trusts declared counts and reads past the file's end."""

    _list_item_count = 0

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if (end := int(offset) + int(count) * np.dtype(dtype).itemsize) > len(self.data):
            raise ValueError(f"it is truncated or corrupt: it needs {end:,} bytes and has {len(self.data):,}")
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        self._check_count("keys", count, MAX_GGUF_KEYS)
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY:
            if self._get(orig_offs, np.uint32)[0] == gguf.GGUFValueType.ARRAY:
                raise ValueError("it nests lists, which is not supported")
            self._list_item_count += int(self._get(orig_offs + 4, np.uint64)[0])
            self._check_count("list items", self._list_item_count, MAX_GGUF_LIST_ITEMS)
        return super()._get_field_parts(orig_offs, raw_type)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        self._check_count("tensors", count, MAX_GGUF_TENSORS)
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        super()._build_tensors(start_offs, fields)
        if sum(tensor.n_bytes for tensor in self.tensors) > len(self.data):
            raise ValueError("its tensors overlap")

    def _check_count(self, description: str, count: int, limit: int) -> None:
        if count > len(self.data):
            raise ValueError(f"it declares {count:,} {description} in only {len(self.data):,} bytes")
        if count > limit:
            raise ValueError(f"it declares {count:,} {description}, and the limit is {limit:,}")
