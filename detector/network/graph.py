"""The network graph and its weights, shared by all backends and file formats."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

INPUT = -1
"""The source index that refers to the network's input."""

BATCH_NORM_EPSILON = 1e-5
LEAKY_SLOPE = 0.1

Activation = Literal["linear", "leaky", "relu", "logistic", "mish", "swish", "relu6"]

ResizeMode = Literal["letterbox", "stretch"]
"""How an image is resized to the network's input size."""

NmsKind = Literal["default", "greedynms", "diounms", "pixel_diounms"]
"""Darknet's `nms_kind`, whose distances are fractions of the image; "pixel_diounms" uses network pixels."""

FactorLayout = Literal["channel", "pixel", "element"]
"""In darknet: `[scale_channels]`, the same with `scale_wh=1`, and `[sam]`."""


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass(frozen=True, kw_only=True)
class Layer:
    sources: tuple[int, ...]
    """The absolute indices of this layer's input layers."""
    shape: Shape
    """The output shape."""


@dataclass(frozen=True, kw_only=True)
class Convolution(Layer):
    size: int
    stride: int = 1
    padding: int = 0
    """The zero padding on each side."""
    dilation: int = 1
    groups: int = 1
    batch_norm: bool = False
    activation: Activation = "linear"


@dataclass(frozen=True, kw_only=True)
class MaxPool(Layer):
    size: int
    stride: int
    padding: int
    """The total padding per axis, of which `padding // 2` precedes the data. The padding value is -inf."""


@dataclass(frozen=True, kw_only=True)
class AveragePool(Layer):
    """Averages each channel over the whole map."""


@dataclass(frozen=True, kw_only=True)
class Upsample(Layer):
    stride: int


@dataclass(frozen=True, kw_only=True)
class Route(Layer):
    """Concatenates channel group `group_id` of `groups` from each source. One source and one group is an identity."""

    groups: int = 1
    group_id: int = 0


@dataclass(frozen=True, kw_only=True)
class Shortcut(Layer):
    """Adds the second source to the first, in the leading channels that both have."""

    activation: Activation = "linear"


@dataclass(frozen=True, kw_only=True)
class Product(Layer):
    """Multiplies the second source by the first, which has one factor per channel, pixel or element."""

    factor_per: FactorLayout
    activation: Activation = "linear"


@dataclass(frozen=True, kw_only=True)
class Yolo(Layer):
    """Marks its source as a raw head, and holds the decoding parameters."""

    classes: int
    anchors: tuple[tuple[float, float], ...]
    """The anchors of all heads, as (width, height) in network input pixels."""
    mask: tuple[int, ...]
    """The indices into `anchors` that this head uses."""
    scale_x_y: float = 1.0
    new_coords: bool = False
    nms_kind: NmsKind = "default"
    diou_beta: float | None = None
    """The exponent of DIoU-NMS, or None for plain IoU."""


@dataclass(frozen=True)
class Network:
    input: Shape
    layers: tuple[Layer, ...]
    is_grayscale: bool = False
    """Whether the layers read the luma of `input`. `input` is always RGB, so preprocessing does not depend on this."""

    @cached_property
    def heads(self) -> tuple[Yolo, ...]:
        return tuple(layer for layer in self.layers if isinstance(layer, Yolo))

    @cached_property
    def convolutions(self) -> Mapping[int, Convolution]:
        """The convolution layers by layer index."""
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, Convolution)}

    def map_heads(self, transform: Callable[[Yolo], Yolo]) -> Network:
        """Return a copy in which each head is replaced by `transform(head)`."""
        layers = (transform(layer) if isinstance(layer, Yolo) else layer for layer in self.layers)
        return replace(self, layers=tuple(layers))

    def get_kernel_shape(self, index: int) -> tuple[int, int, int, int]:
        layer = self.convolutions[index]
        channels = self.get_output_shape(layer.sources[0]).channels
        return layer.shape.channels, channels // layer.groups, layer.size, layer.size

    def get_output_shape(self, index: int) -> Shape:
        if index != INPUT:
            return self.layers[index].shape
        return self.input._replace(channels=1) if self.is_grayscale else self.input


class BatchNorm(NamedTuple):
    scales: NDArray[np.float32]
    mean: NDArray[np.float32]
    variance: NDArray[np.float32]

    def compute_gains(self) -> NDArray[np.float32]:
        """Return the scale factor of each channel."""
        return np.asarray(self.scales / np.sqrt(self.variance + np.float32(BATCH_NORM_EPSILON)), np.float32)


@dataclass(frozen=True)
class ConvolutionWeights:
    kernels: NDArray[np.float32]
    """(filters, channels / groups, size, size)"""
    biases: NDArray[np.float32]
    batch_norm: BatchNorm | None = None

    def fold_batch_norm(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the kernels and biases of the equivalent convolution without batch norm."""
        if self.batch_norm is None:
            return self.kernels, self.biases
        gains = self.batch_norm.compute_gains()
        return self.kernels * gains[:, None, None, None], self.biases - self.batch_norm.mean * gains


Weights = Mapping[int, ConvolutionWeights]
"""The weights of each convolution, by layer index."""


def fold_batch_norms(weights: Weights) -> Weights:
    """Return `weights` with each batch norm folded into its kernels and biases, for inference."""
    return {index: ConvolutionWeights(*layer.fold_batch_norm()) for index, layer in weights.items()}
