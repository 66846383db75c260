"""A string column that stays in Arrow memory until its rows are read."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedframe.dataframe.values.column_values import Indices, compute_offsets

_MAX_COMBINED_BYTES = 1 << 26
_CHUNK_ROW_COUNT = 1 << 17
_MAX_SCALAR_READS_PER_CHUNK = 8


class StringArray:
    """A large column stays chunked: combining the chunks, as Arrow's `take` does, would double its memory."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.nbytes = column.nbytes
        if column.num_chunks != 1 and self.nbytes <= _MAX_COMBINED_BYTES:
            column = pa.chunked_array([column.combine_chunks()])
        self._column, self._chunks = column, column.chunks
        self._offsets = compute_offsets(list(map(len, self._chunks)))

    @classmethod
    def from_strings(cls, strings: Sequence[str]) -> Self:
        # Arrow's default allocator would retain every intermediate size of a growing buffer.
        chunks = [
            pa.array(strings[start : start + _CHUNK_ROW_COUNT], pa.large_string(), memory_pool=pa.system_memory_pool())
            for start in range(0, len(strings), _CHUNK_ROW_COUNT)
        ]
        return cls(pa.chunked_array(chunks, pa.large_string()))

    def __reduce__(self) -> tuple[Any, ...]:
        return StringArray, (self._column,)

    def __len__(self) -> int:
        return len(self._column)

    def to_arrow(self) -> pa.ChunkedArray:
        return self._column

    def take(self, rows: Indices) -> list[Any]:
        if len(rows) <= _MAX_SCALAR_READS_PER_CHUNK * len(self._chunks):
            return [self._column[row].as_py() for row in rows.tolist()]
        selected = self._chunks[0].take(rows) if len(self._chunks) == 1 else self._take_from_chunks(rows)
        return list(selected.to_numpy(zero_copy_only=False).tolist())

    def dictionary_encode(self) -> tuple[list[str | None], NDArray[np.int32]]:
        """Return the distinct values, and the index of each row's value among them."""
        encoded = self._column.dictionary_encode(null_encoding="encode").combine_chunks()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def _take_from_chunks(self, rows: Indices) -> pa.Array:
        order = np.argsort(rows)
        rows_by_chunk = np.split(rows[order], np.searchsorted(rows, self._offsets[1:-1], sorter=order))
        selections = zip(self._chunks, self._offsets.tolist(), rows_by_chunk, strict=False)
        parts = [chunk.take(chunk_rows - start) for chunk, start, chunk_rows in selections if len(chunk_rows)]
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(rows))
        return pa.concat_arrays(parts).take(inverse_order)
