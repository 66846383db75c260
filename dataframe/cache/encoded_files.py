"""Stores a JPEG file after its cached pixels, so that another scale is decoded without fetching the file again.

The pixels are followed by the file's size and then its content. The store's zero padding reads as a size of 0.
"""

import math

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.cache.store import ImageStore
from feedframe.ops.codecs.jpeg import compute_reduced_shape

_SIZE_BYTES = 8


def append_encoded_file(pixels: NDArray[np.uint8], content: bytes) -> NDArray[np.uint8]:
    parts = np.ascontiguousarray(pixels).data, len(content).to_bytes(_SIZE_BYTES, "little"), content
    return np.frombuffer(b"".join(parts), np.uint8)


def read_encoded_file(store: ImageStore, entry: np.void) -> bytes | None:
    height, width, _ = entry["shape"].tolist()
    for slot, offset in enumerate(entry["offsets"].tolist()):
        if offset:
            end = offset + math.prod(compute_reduced_shape((height, width), 1 << slot))
            if size := int.from_bytes(store.read_pixels(end, (1, 1, _SIZE_BYTES)).tobytes(), "little"):
                return store.read_pixels(end + _SIZE_BYTES, (1, 1, size)).tobytes()
    return None
