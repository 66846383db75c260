"""Random initialization of untrained convolutions."""

import math

import numpy as np

from feedframe.detector.network.graph import BatchNorm, ConvolutionWeights, Network
from feedframe.detector.network.head_decoding import OBJECTNESS, compute_log_odds

_HEAD_STD = 0.01
_OBJECT_PRIOR = 0.01


def initialize_weights(network: Network, index: int, seed: int = 0) -> ConvolutionWeights:
    """Apply He initialization. A head starts with low objectness, so that empty cells do not dominate the loss."""
    shape = network.get_kernel_shape(index)
    biases, std = np.zeros(shape[0], np.float32), math.sqrt(2 / math.prod(shape[1:]))
    if head := next((head for head in network.heads if index in head.sources), None):
        by_anchor = biases.reshape(len(head.mask), -1)
        by_anchor[:, OBJECTNESS] = compute_log_odds(_OBJECT_PRIOR)
        # All classes are equally likely.
        by_anchor[:, OBJECTNESS + 1 :] = -math.log(max(head.classes - 1, 1))
        std = _HEAD_STD
    kernels = np.random.default_rng([seed, index]).standard_normal(shape, np.float32) * np.float32(std)
    identity_norm = BatchNorm(np.ones_like(biases), np.zeros_like(biases), np.ones_like(biases))
    return ConvolutionWeights(kernels, biases, identity_norm if network.convolutions[index].batch_norm else None)
