"""Converts and validates a convolution's arrays, in the order in which darknet and ggml store them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.network.graph import BATCH_NORM_EPSILON, BatchNorm, ConvolutionWeights, Network, Weights
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath

_BATCH_NORM_NAMES = ("scales", "rolling_mean", "rolling_variance")


def get_stored_shapes(network: Network, index: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array of convolution `index`, by its ggml name."""
    kernel_shape = network.get_kernel_shape(index)
    vector_names = ("biases", *(_BATCH_NORM_NAMES if network.convolutions[index].batch_norm else ()))
    return dict.fromkeys(vector_names, (1, kernel_shape[0], 1, 1)) | {"weights": kernel_shape}


def to_stored_arrays(weights: ConvolutionWeights) -> list[NDArray[np.float32]]:
    vectors = (weights.biases, *(weights.batch_norm or ()))
    return [*(vector.reshape(1, -1, 1, 1) for vector in vectors), weights.kernels]


def from_stored_arrays(arrays: Sequence[NDArray[np.float32]]) -> ConvolutionWeights:
    biases, *statistics = (vector.ravel() for vector in arrays[:-1])
    return ConvolutionWeights(arrays[-1], biases, BatchNorm(*statistics) if statistics else None)


def check_values(weights: Weights, path: StrPath, network_name: str) -> None:
    for index, layer in weights.items():
        if not all(np.isfinite(array).all() for array in to_stored_arrays(layer)):
            raise InputError(
                f"{path}: layer {index} contains NaN or infinity; the file is corrupt, or its training diverged"
            )
        if layer.batch_norm and layer.batch_norm.variance.min() <= -BATCH_NORM_EPSILON:
            raise InputError(
                f"{path}: layer {index} has a negative variance; the file is corrupt, or does not match {network_name}"
            )
