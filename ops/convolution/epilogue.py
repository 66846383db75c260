"""The epilogue: the scaling, bias and activation that are fused into a convolution."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.compiler.jit import inline
from feedframe.ops.compiler.pointers import create_pointer, load
from feedframe.ops.compiler.simd import Vector, maximum
from feedframe.ops.convolution.task_scheduler import Address


class Epilogue(NamedTuple):
    """Adds `biases`, applies `max(x, slope * x)` and, if `pooled`, a 2x2 max pool of stride 2.

    A slope of 1 is linear and 0 is ReLU. The activation is monotonic, so kernels pool first and activate fewer values.
    """

    biases: NDArray[np.float32]
    slope: float = 1.0
    is_pooled: bool = False


class PackedParameters(NamedTuple):
    """The constants of a convolution that its kernel receives."""

    weights: Address
    panel_width: int
    is_quantized: int
    is_split: int
    """Whether the int16 weights are arranged for AMX."""
    scales: Address
    """The dequantization scale of each filter."""
    biases: Address
    slope: float
    is_pooled: int


class EpilogueVectors(NamedTuple):
    scale: Vector
    bias: Vector
    slope: float


@inline
def load_epilogue_vectors(parameters: PackedParameters, channel: int) -> EpilogueVectors:
    scales, biases = create_pointer(parameters.scales, np.float32), create_pointer(parameters.biases, np.float32)
    return EpilogueVectors(load(scales + channel), load(biases + channel), parameters.slope)


@inline
def apply_epilogue(sums: Vector, epilogue: EpilogueVectors) -> Vector:
    biased = sums * epilogue.scale + epilogue.bias
    return maximum(biased, biased * epilogue.slope)
