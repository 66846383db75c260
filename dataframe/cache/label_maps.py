"""Represents a label map of any dtype as a uint8 image, which is what the store holds.

The image has one channel, one column per byte of the map's rows, and a last row that holds the dtype's index in
`_DTYPES`.
"""

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.node import PIXEL_CHUNK_ROWS, Node, NodeKind, SchedulingHints
from feedframe.dataframe.values.column_values import Values, as_numpy_rows, to_rows
from feedframe.ops.errors import InputError

FORMAT_NAME = "label-map-v1"
"""Part of the cache's name."""

_DTYPES = [
    np.dtype(name) for name in ("bool", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "float16", "float32", "float64")
]


def create_encoding_node(name: str, maps: Node) -> Node:
    def encode_maps(chunk: Chunk, values: Values) -> Values:
        images = []
        for labels in map(np.asarray, as_numpy_rows(to_rows(values))):
            labels = np.ascontiguousarray(labels, labels.dtype.newbyteorder("="))
            if labels.ndim != 2 or not labels.size or labels.dtype not in _DTYPES:
                raise InputError(f"{name!r} must hold (H, W) numbers, not {labels.dtype} of shape {labels.shape}")
            raw_bytes = labels.view(np.uint8)
            dtype_row = np.full((1, raw_bytes.shape[1]), _DTYPES.index(labels.dtype), np.uint8)
            images.append(np.concatenate([raw_bytes, dtype_row])[..., None])
        return images

    return Node(NodeKind.COMPUTE, "cache", encode_maps, (maps,))


def create_decoding_node(images: Node) -> Node:
    """The maps are copies, so their consumers cannot write to the store."""

    def decode_maps(chunk: Chunk, values: Values) -> Values:
        return [image[:-1, :, 0].view(_DTYPES[image[-1, 0, 0]]) for image in to_rows(values)]

    return Node(NodeKind.CACHE, "cache", decode_maps, (images,), hints=SchedulingHints(max_chunk_rows=PIXEL_CHUNK_ROWS))
