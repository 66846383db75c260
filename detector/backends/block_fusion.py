"""Finds the inverted residual blocks of a network, which the CPU backend runs as one step each."""

from collections.abc import Mapping
from typing import NamedTuple, TypeGuard

from feedframe.detector.network.graph import INPUT, Convolution, Layer, Network, Route, Shortcut
from feedframe.ops.convolution.inverted_residual import STRIDES

_MAX_WEIGHT_COUNT = 1 << 15
"""Each row of a block reads all of its weights, so they must stay in the L2 cache."""


class Block(NamedTuple):
    convolutions: dict[int, Convolution]
    """The expansion, the depthwise convolution and the projection, by index."""
    last_index: int
    has_shortcut: bool


def find_block(network: Network, consumers: Mapping[int, list[int]], index: int, activations: set[str]) -> Block | None:
    """Return the block that starts at the layer `index`, if its layers have `activations` and no other consumers."""

    def get_next_layer(index: int) -> Layer | None:
        is_chained = consumers.get(index) == [index + 1]
        return network.layers[index + 1] if is_chained else None

    expansion = network.layers[index]
    depthwise = get_next_layer(index)
    projection = depthwise and get_next_layer(index + 1)
    if not (_is_pointwise(expansion) and isinstance(depthwise, Convolution) and _is_pointwise(projection)):
        return None
    (source,), channel_count = expansion.sources, expansion.shape.channels
    weight_count = channel_count * (network.get_output_shape(source).channels + projection.shape.channels)
    convolutions = dict(enumerate((expansion, depthwise, projection), index))
    if not (
        source != INPUT
        and 1 < depthwise.groups == depthwise.shape.channels == channel_count
        and depthwise.stride in STRIDES
        and depthwise.dilation == 1
        and weight_count <= _MAX_WEIGHT_COUNT
        and all(layer.activation in activations for layer in convolutions.values())
    ):
        return None
    last_index = index + 2
    while isinstance(layer := get_next_layer(last_index), Route) and len(layer.sources) == layer.groups == 1:
        last_index += 1  # Dropout is parsed as such a route.
    is_shortcut = isinstance(layer, Shortcut) and (layer.sources, layer.activation) == ((last_index, source), "linear")
    if is_shortcut and network.get_output_shape(source) == projection.shape:
        return Block(convolutions, last_index + 1, has_shortcut=True)
    return Block(convolutions, index + 2, has_shortcut=False)


def _is_pointwise(layer: Layer | None) -> TypeGuard[Convolution]:
    return isinstance(layer, Convolution) and (layer.size, layer.stride, layer.padding, layer.groups) == (1, 1, 0, 1)
