"""The images on which a backend compares its reduced precision with float32, once for each network."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.network.graph import Convolution, MaxPool, Network, Shape

# Well below the documented bound of 0.15, because the worst case over many images exceeds the probe's error. The int16
# probe runs on a shrunk network, whose fewer cells give a smaller maximum.
FLOAT16_TOLERANCE = 0.06
INT16_TOLERANCE = 0.04

_SQUARE_SIDES = (16, 128)
_MAX_GRID_SIDE = 4


def create_probe_images(network: Network) -> NDArray[np.uint8]:
    """Fixed NHWC images of colored squares, whose flat areas and hard edges expose rounding errors."""
    rows, columns = np.indices(network.input[1:])
    colors = np.random.default_rng(0).integers(0, 256, (*network.input[1:], 3), np.uint8)
    return np.stack([colors[rows // side, columns // side] for side in _SQUARE_SIDES])


def shrink_network(network: Network) -> Network:
    """`network` with at most 4x4 cells in its coarsest map, if its maps scale with the input size."""
    for layer in network.layers:
        if isinstance(layer, Convolution | MaxPool):
            input_size = network.get_output_shape(layer.sources[0])[1:]
            if input_size != (layer.shape.height * layer.stride, layer.shape.width * layer.stride):
                return network
    _, heights, widths = zip(network.input, *(layer.shape for layer in network.layers), strict=True)
    row_count, column_count = math.gcd(*heights), math.gcd(*widths)

    def shrink_shape(shape: Shape) -> Shape:
        height = shape.height // row_count * min(row_count, _MAX_GRID_SIDE)
        width = shape.width // column_count * min(column_count, _MAX_GRID_SIDE)
        return Shape(shape.channels, height, width)

    layers = tuple(replace(layer, shape=shrink_shape(layer.shape)) for layer in network.layers)
    return replace(network, input=shrink_shape(network.input), layers=layers)
