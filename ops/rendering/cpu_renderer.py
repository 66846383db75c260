"""Drives the rendering kernel: validates the output, decodes lazy sources and provides scratch memory."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.codecs.image_decoder import MAX_PIXELS
from feedframe.ops.errors import InputError
from feedframe.ops.rendering.inline_decoding import DECODE_FAILED, InlineDecodes, decode_and_render
from feedframe.ops.rendering.lazy_sources import DecodeRequest, Pixels, create_decode_requests, decode_sources
from feedframe.ops.rendering.output_kernel import OutputDtype, OutputLayout
from feedframe.ops.rendering.render_kernel import ERROR_MESSAGES, MISSING_STAGE
from feedframe.ops.rendering.stages import STAGE_ADDRESSES, compile_stage
from feedframe.ops.runtime.memory import CACHE_LINE, copy_records, get_address, get_scratch_buffer

Layout = Literal["NCHW", "NHWC"]

BFLOAT16 = np.dtype(np.uint16)
"""Represents bfloat16 in output arrays, because NumPy has no such dtype."""
_OUTPUT_DTYPES: dict[np.dtype[Any], OutputDtype] = {
    np.dtype(np.uint8): OutputDtype.UINT8,
    np.dtype(np.float32): OutputDtype.FLOAT32,
    np.dtype(np.float16): OutputDtype.FLOAT16,
    BFLOAT16: OutputDtype.BFLOAT16,
}
_DECODE_GROUP_BYTES = 4 << 20
"""Sources that Python decodes are grouped up to this size, which the last-level cache holds, for one kernel call."""
_MIN_UNCACHED_BYTES = 8 << 20
"""An output of this size would not stay in the CPU cache, and would evict what should."""


def require_renderable(height: int, width: int) -> None:
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise InputError(f"cannot render an image of {width} x {height}: the limit is {MAX_PIXELS:,} pixels")


class Renderer:
    """Renders a recipe's arrays. Lazy sources are decoded just before their rows, and released after them."""

    def __init__(
        self, sources: NDArray[np.object_], layers: NDArray[np.void], arrays: Iterable[Any], dtype: np.dtype[Any]
    ) -> None:
        """`arrays` are the recipe's planes, steps and fills."""
        self._layers = copy_records(layers)
        flat_layers = self._layers.reshape(-1)
        self._addresses = flat_layers["address"]
        requests = create_decode_requests(sources.reshape(-1), flat_layers)
        self._inline_decodes = InlineDecodes(requests, layers.shape[1], self._addresses)
        self._requests = deque(self._inline_decodes.remaining_requests)
        self._live_pixels: list[tuple[int, Pixels]] = []
        """Keeps decoded pixels alive, each with the flat index of the last layer that reads them."""
        self._planes, self._steps, self._fills = map(np.ascontiguousarray, arrays)
        self._dtype = dtype

    def render(self, first_row: int, output: NDArray[Any], layout: Layout) -> None:
        """Render `len(output)` rows of its size and channel count. Calls must be in ascending order of `first_row`."""
        output_layout = _describe_output(output, layout, self._dtype)
        start_row, end_row = first_row, first_row + len(output)
        while start_row < end_row:
            requests, stop_row = self._pop_requests(end_row)
            self._decode_requests(requests)
            self._render_rows(start_row, stop_row, first_row, output_layout)
            self._release_pixels(stop_row)
            start_row = stop_row

    def _decode_requests(self, requests: list[DecodeRequest]) -> None:
        if requests:
            last_layers = [request.layer_indices[-1] for request in requests]
            self._live_pixels += zip(last_layers, decode_sources(requests, self._addresses), strict=True)

    def _release_pixels(self, next_row: int) -> None:
        self._live_pixels = [entry for entry in self._live_pixels if entry[0] >= next_row * self._layers.shape[1]]

    def _pop_requests(self, end_row: int) -> tuple[list[DecodeRequest], int]:
        """Return the next group of decodes, and the first row below `end_row` that needs another group."""
        requests: list[DecodeRequest] = []
        byte_count, previous_row, layer_count = 0, 0, self._layers.shape[1]
        while self._requests and (row := self._requests[0].layer_indices[0] // layer_count) < end_row:
            if row != previous_row and byte_count > _DECODE_GROUP_BYTES:
                return requests, row
            requests.append(self._requests.popleft())
            previous_row, byte_count = row, byte_count + math.prod(requests[-1].shape)
        return requests, end_row

    def _render_rows(self, start_row: int, end_row: int, origin_row: int, output: OutputLayout) -> None:
        """The first image of `output` is that of `origin_row`."""
        arrays, decodes = (self._layers, self._planes, self._steps, self._fills), self._inline_decodes
        decode_arrays = decodes.jobs, decodes.first_rows, decodes.next_index, decodes.decoder
        status = 1  # A positive status is the scratch size to continue with.
        while status:
            rows, scratch = (start_row, end_row, origin_row), get_scratch_buffer(max(status, 1))
            start_row, status = decode_and_render(*arrays, rows, output, scratch, STAGE_ADDRESSES, *decode_arrays)
            if status == DECODE_FAILED:  # This raises the file's error, unless Pillow can decode it.
                self._decode_requests([decodes.requests[decodes.next_index[0] - 1]])
                self._release_pixels(start_row)
            elif status <= MISSING_STAGE:
                compile_stage(MISSING_STAGE - status)
            elif status < 0:
                raise InputError(ERROR_MESSAGES[status])


def _describe_output(output: NDArray[Any], layout: Layout, recipe_dtype: np.dtype[Any]) -> OutputLayout:
    is_planar = layout == "NCHW"
    _, height, width, channel_count = (output.transpose(0, 2, 3, 1) if is_planar else output).shape
    require_renderable(height, width)
    if not (output.flags.c_contiguous and output.flags.writeable):
        raise ValueError("output must be a contiguous, writable array")
    image_bytes = height * width * channel_count * output.itemsize
    flags = int(is_planar), int(_OUTPUT_DTYPES[output.dtype]), int(recipe_dtype == np.uint8)
    address, row_bytes = get_address(output), output.itemsize * width * (1 if is_planar else channel_count)
    bypasses_cache = output.nbytes >= _MIN_UNCACHED_BYTES and address % CACHE_LINE == row_bytes % CACHE_LINE == 0
    return OutputLayout(address, image_bytes, height, width, channel_count, *flags, int(bypasses_cache))
