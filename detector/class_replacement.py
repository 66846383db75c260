"""Gives a darknet model heads for other classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedframe.detector.evaluation.class_matching import UNSCORED, NameIndex
from feedframe.detector.models.loader import Model
from feedframe.detector.network.graph import BatchNorm, ConvolutionWeights, Network
from feedframe.detector.network.head_decoding import OBJECTNESS
from feedframe.detector.network.initialization import initialize_weights
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger

_FIRST_CLASS_CHANNEL = OBJECTNESS + 1


def replace_classes(model: Model, names: Sequence[str], seed: int) -> Model:
    """Resize the heads for `names`, retaining the filters for boxes, objectness and classes with matching names."""
    if tuple(names) == model.names:
        return model
    network, name_index = replace_class_count(model.network, len(names)), NameIndex(model.names)
    old_labels = np.array([name_index.find(name) for name in names])
    weights = dict(model.weights)
    for head in network.heads:
        index = head.sources[0]
        is_retained = np.concatenate([np.ones(_FIRST_CLASS_CHANNEL, bool), old_labels != UNSCORED])
        old_channels = np.concatenate([np.arange(_FIRST_CLASS_CHANNEL), _FIRST_CLASS_CHANNEL + old_labels])
        anchor_offsets = np.arange(len(head.mask))[:, None] * (_FIRST_CLASS_CHANNEL + len(model.names))
        old_indices = np.where(is_retained, anchor_offsets + old_channels, -1)
        weights[index] = _merge_filters(initialize_weights(network, index, seed), weights[index], old_indices.ravel())
    logger.info("New heads for %d classes, of which %d are pretrained", len(names), (old_labels != UNSCORED).sum())
    return replace(model, network=network, weights=weights, names=tuple(names))


def replace_class_count(network: Network, class_count: int) -> Network:
    layers = list(network.layers)
    for head in network.heads:
        if head.classes == class_count:
            continue
        head_index, source = network.layers.index(head), head.sources[0]
        consumers = [layer for layer in network.layers if source in layer.sources]
        if source not in network.convolutions or network.convolutions[source].groups > 1 or consumers != [head]:
            raise InputError(
                f"layer {head_index} cannot be given {class_count} classes, because its input is not an ungrouped "
                "convolution that only this layer reads; set classes= in the cfg"
            )
        shape = head.shape._replace(channels=len(head.mask) * (_FIRST_CLASS_CHANNEL + class_count))
        layers[source] = replace(layers[source], shape=shape)
        layers[head_index] = replace(head, shape=shape, classes=class_count)
    return replace(network, layers=tuple(layers))


def _merge_filters(new: ConvolutionWeights, old: ConvolutionWeights, old_indices: np.ndarray) -> ConvolutionWeights:
    """Return `new`, with filter i copied from filter `old_indices[i]` of `old` unless that index is negative."""

    def merge_values(new_values: np.ndarray, old_values: np.ndarray) -> np.ndarray:
        is_retained = old_indices.reshape(-1, *[1] * (new_values.ndim - 1)) >= 0
        return np.where(is_retained, old_values[old_indices], new_values)

    norm = None
    if new.batch_norm and old.batch_norm:
        norm = BatchNorm(*map(merge_values, new.batch_norm, old.batch_norm, strict=True))
    return ConvolutionWeights(merge_values(new.kernels, old.kernels), merge_values(new.biases, old.biases), norm)
