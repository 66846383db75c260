"""Decodes each JPEG file inside the rendering kernel's call, just before its first row.

The pixels are then still in the CPU cache, and no Python code runs between rows. A decode evicts the interpreter from
that cache, which makes Python code after it ten times slower.
"""

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.codecs import jpeg, libjpeg
from feedframe.ops.codecs.image_decoder import ImageFile
from feedframe.ops.codecs.libjpeg import ENTRY_POINT, MESSAGE
from feedframe.ops.compiler.foreign import call_task
from feedframe.ops.compiler.jit import kernel
from feedframe.ops.compiler.pointers import fence_stores, get_pointer
from feedframe.ops.rendering.lazy_sources import DecodeRequest
from feedframe.ops.rendering.output_kernel import OutputLayout
from feedframe.ops.rendering.render_kernel import render_image
from feedframe.ops.runtime.memory import get_address

DECODE_FAILED = -100
_MAX_BUFFER_BYTES = 64 << 20
"""While the lifetimes of files overlap, the buffer only grows. Beyond this size, Python decodes and frees them."""


class InlineDecodes:
    """A table of `libjpeg.Job` rows in order of first use. Files that no row needs together share memory."""

    def __init__(self, requests: list[DecodeRequest], layer_count: int, addresses: NDArray[np.int64]) -> None:
        """Take the plain JPEG files from `requests`, and set their layers' entries in the flat `addresses`."""
        self.requests: list[DecodeRequest] = []
        self.remaining_requests: list[DecodeRequest] = []
        jobs, first_rows, layer_indices, layer_offsets = [], [], [], []
        offset = byte_count = end_row = 0
        for request in requests:
            file, indices, (height, width, _) = request.resolve_source(), request.layer_indices, request.shape
            first_row = indices[0] // layer_count
            offset = 0 if first_row >= end_row else offset
            if offset > _MAX_BUFFER_BYTES or not (
                isinstance(file, ImageFile) and (header := file.get_plain_jpeg_header())
            ):
                self.remaining_requests.append(request)
                continue
            buffers = file.buffers
            first_rows.append(first_row)
            jobs.append(jpeg.create_job(header, request.reduction, request.window, offset))
            self.requests.append(request)
            layer_indices += indices
            layer_offsets += [offset] * len(indices)
            offset += 3 * height * width
            byte_count, end_row = max(byte_count, offset), max(end_row, indices[-1] // layer_count + 1)
        self.jobs, self.first_rows = libjpeg.create_table(jobs), np.array(first_rows, np.int64)
        self.next_index = np.zeros(1, np.int64)
        """The first job that has not run."""
        self.decoder = libjpeg.NO_DECODER
        if jobs:
            self._pixels, self.decoder = buffers.allocate((byte_count,), np.uint8), libjpeg.create_decoder()
            self.jobs[:, libjpeg.PIXEL_ADDRESS] += (address := get_address(self._pixels))
            addresses[layer_indices] = np.add(layer_offsets, address)


@kernel
def decode_and_render(
    layers: NDArray[np.void],
    planes: NDArray[np.float64],
    steps: NDArray[np.void],
    fills: NDArray[np.float64],
    rows: tuple[int, int, int],
    output: OutputLayout,
    scratch: NDArray[np.float32],
    stages: NDArray[np.int64],
    jobs: NDArray[np.int64],
    first_rows: NDArray[np.int64],
    next_index: NDArray[np.int64],
    decoder: NDArray[np.int64],
) -> tuple[int, int]:
    """Render a range of rows. `rows` has its start, its end, and the row of the first image of `output`.

    Return the row at which rendering stopped, and `DECODE_FAILED` or the status of `render_image`.
    """
    start_row, end_row, origin_row = rows
    for row in range(start_row, end_row):
        while next_index[0] < len(jobs) and first_rows[next_index[0]] <= row:
            job = jobs[next_index[0]]
            next_index[0] += 1
            call_task(decoder[ENTRY_POINT], get_pointer(job), get_pointer(decoder))
            if job[MESSAGE]:
                return row, DECODE_FAILED
        address = output.address + (row - origin_row) * output.image_bytes
        status = render_image(layers[row], planes[row], steps[row], fills[row], output, address, scratch, stages)
        if status:
            return row, status
    fence_stores()
    return end_row, 0
