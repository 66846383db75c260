"""Finds the convolutions whose input channels differ too much in magnitude for int16.

All channels of a pixel share one quantization step, and so do all weights of a filter. A large channel
with small weights therefore costs both operands their precision. Probe images can miss such a channel,
since it may respond to one kind of object only, so its magnitude is estimated from the weights.
"""

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.network.graph import (
    INPUT,
    Convolution,
    ConvolutionWeights,
    Network,
    Product,
    Route,
    Shortcut,
    Weights,
)

Floats = NDArray[np.float32]

_MAX_ERROR_GAIN = 2.5
"""The largest accepted ratio of a layer's relative rounding error to that with equal channels."""


def find_imbalanced_layers(network: Network, weights: Weights) -> set[int]:
    """The indices of the convolutions that must run in float32."""
    magnitudes = {INPUT: np.ones(network.get_output_shape(INPUT).channels, np.float32)}
    imbalanced_layers = set()
    with np.errstate(all="ignore"):
        for index, layer in enumerate(network.layers):
            sources = [magnitudes[source] for source in layer.sources]
            match layer:
                case Convolution():
                    magnitudes[index], error_gain = _estimate_convolution(layer, weights[index], sources[0])
                    if not error_gain <= _MAX_ERROR_GAIN:  # Also true for NaN.
                        imbalanced_layers.add(index)
                case Route(groups=groups, group_id=group_id):
                    magnitudes[index] = np.hstack([source.reshape(groups, -1)[group_id] for source in sources])
                case Shortcut():
                    first, second = sources[0], sources[1][: len(sources[0])]
                    magnitudes[index] = np.hypot(first, np.pad(second, (0, len(first) - len(second))))
                case Product():  # The factors are normally a logistic gate, whose range is the same in all channels.
                    magnitudes[index] = sources[1]
                case _:
                    magnitudes[index] = sources[0]
    return imbalanced_layers


def _estimate_convolution(
    layer: Convolution, weights: ConvolutionWeights, input_magnitudes: Floats
) -> tuple[Floats, float]:
    """The magnitude of each output channel, and the layer's error gain, assuming independent inputs."""
    kernels = weights.kernels.reshape(layer.groups, layer.shape.channels // layer.groups, -1)
    terms = kernels * input_magnitudes.repeat(layer.size**2).reshape(layer.groups, 1, -1)
    signal_levels = np.sqrt(np.vecdot(terms, terms)).ravel()
    noise_levels = np.sqrt(np.vecdot(kernels, kernels) * np.mean(input_magnitudes**2)).ravel()
    is_used = signal_levels != 0
    if not is_used.any():
        return signal_levels, 1.0
    error_gain = float(np.mean(noise_levels[is_used] / signal_levels[is_used]))
    if weights.batch_norm is None:
        return signal_levels, error_gain
    # The variances are measurements. Calibrating to them keeps estimation errors from growing with depth.
    calibration = np.median(np.sqrt(np.abs(weights.batch_norm.variance[is_used])) / signal_levels[is_used])
    return signal_levels * calibration * np.abs(weights.batch_norm.compute_gains()), error_gain
