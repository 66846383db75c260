"""Computes the recipes of several consecutive batches as one chunk, called a span.

A chunk costs the same thousand or so Python calls for 32 rows as for 1,024, and those calls hold the GIL. Recipes are
small, so they are computed for many rows at once. Their pixels are still rendered slice by slice, on all threads.
"""

import copy
import sys
import threading
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter, thread_time
from typing import NamedTuple

import numpy as np

from feedframe.dataframe.execution.context import Chunk, ExecutionContext
from feedframe.dataframe.plan.node import MAX_CHUNK_ROWS, Node, create_chunk_limit
from feedframe.dataframe.plan.row_order import RowKeys
from feedframe.dataframe.values.column_values import DeferredImages, Indices, Values

_MAX_CPU_SECONDS = 0.025
"""The CPU time of a span. This also bounds its memory, such as the images that a step had to render."""
_MAX_ELAPSED_SECONDS = 0.2
"""The duration of a span, which includes I/O and waiting for the GIL."""
_TARGET_FILE_BYTES = 32 << 20
_MAX_FILE_BYTES = 1 << 28
"""Abandons a span whose files are much larger than those from which its size was estimated."""
_MAX_GROWTH_FACTOR = 8
_MAX_WAIT_FRACTION = 0.02
"""While threads have waited for each other's spans for more of their time, each slice is its own span."""


@dataclass(eq=False)
class Span:
    positions: range
    unclaimed_count: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_computed: bool = False
    values: dict[Node, Values] | None = None
    """None if a row failed. Unlike a chunk, this retains no intermediate values."""


class SpanSlice(NamedTuple):
    span: Span
    positions: range
    """Empty for a span that is computed ahead of its first batch."""


class RowSpans:
    """Partitions the positions below `end_position` into spans, for a loop that requests each batch once."""

    def __init__(self, nodes: tuple[Node, ...], resolve: Callable[[Indices], RowKeys]) -> None:
        self.nodes, self._resolve = nodes, resolve
        self.end_position = 0
        """The end of the loop or, in a worker process, of the current request."""
        self._get_slice_size = create_chunk_limit(nodes)
        self._lock = threading.Lock()
        self._spans: list[Span] = []
        """The spans that have unclaimed rows, in ascending order."""
        self._next_position = self._row_estimate = 0
        self._start_time, self._wait_seconds = perf_counter(), 0.0

    def claim_slices(self, context: ExecutionContext, positions: range) -> list[SpanSlice]:
        """Split `positions` into slices that each are one task and lie in one span."""
        slice_size = min(self._get_slice_size(context.estimates), len(positions))
        thread_seconds = (perf_counter() - self._start_time) * max(1, context.execution_plan.thread_count)
        has_stalled = self._wait_seconds > _MAX_WAIT_FRACTION * thread_seconds
        span_size = 0 if has_stalled else self._row_estimate // slice_size * slice_size
        is_extended = span_size > slice_size
        slices = []
        with self._lock:
            while positions:
                part = positions[:slice_size]
                is_new = is_extended and part.start >= self._next_position
                span = self._get_span(part.start, part.start + span_size if is_new else part.stop)
                part = part[: span.positions.stop - part.start]
                span.unclaimed_count -= len(part)
                slices.append(SpanSlice(span, part))
                positions = positions[len(part) :]
            self._spans = [span for span in self._spans if span.unclaimed_count > 0]
            # The next span is computed while other threads render this one.
            if is_extended and span.positions.stop == self._next_position < self.end_position:
                next_span = self._get_span(self._next_position, self._next_position + span_size)
                slices.insert(0, SpanSlice(next_span, range(0)))
        return slices

    def get_values(self, context: ExecutionContext, span: Span) -> dict[Node, Values] | None:
        """Return the values of `nodes` for the rows of `span`, computed on first use, or None if that fails."""
        start_time = perf_counter()
        with span.lock:
            if span.is_computed:
                self._wait_seconds += perf_counter() - start_time
                return span.values
            span.is_computed, row_count = True, len(span.positions)
            context = copy.copy(context)
            context.file_bytes = 0
            if row_count > self._get_slice_size(context.estimates):
                context.max_file_bytes = _MAX_FILE_BYTES
            start_cpu_time = thread_time()
            chunk = Chunk(context, self._resolve(np.arange(span.positions.start, span.positions.stop)))
            try:
                span.values = {node: chunk[node] for node in self.nodes}
            except Exception:  # Each slice is computed again, which attributes the error to its batch.
                self._row_estimate = row_count // 2
                return None
        context.max_file_bytes = sys.maxsize  # Rendering may open files that a cache lacks at the required scale.
        if not any(
            isinstance(values, DeferredImages) and values.retains_decoded_pixels for values in span.values.values()
        ):
            cpu_fraction = (thread_time() - start_cpu_time) / _MAX_CPU_SECONDS
            elapsed_fraction = (perf_counter() - start_time) / _MAX_ELAPSED_SECONDS
            byte_fraction = context.file_bytes / _TARGET_FILE_BYTES
            growth_factor = 1 / max(cpu_fraction, elapsed_fraction, byte_fraction, 1 / _MAX_GROWTH_FACTOR)
            estimate = min(MAX_CHUNK_ROWS, int(row_count * growth_factor))
            # A short span that met the limits is no evidence against longer ones.
            self._row_estimate = max(estimate, self._row_estimate) if growth_factor > 1 else estimate
        return span.values

    def _get_span(self, start: int, stop: int) -> Span:
        """Return the span that contains `start`. If there is none, create one that ends at or before `stop`."""
        span = next((span for span in self._spans if span.positions.stop > start), None)
        if span is None or span.positions.start > start:
            positions = range(start, min(stop, span.positions.start if span else self.end_position))
            insort(self._spans, span := Span(positions, len(positions)), key=lambda span: span.positions.start)
            self._next_position = max(self._next_position, positions.stop)
        return span
