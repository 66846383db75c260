"""Lowers the layer graph to CPU kernels, deciding which layers are fused and which share memory."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from feedframe.detector.backends.block_fusion import Block, find_block
from feedframe.detector.backends.channel_balance import find_imbalanced_layers
from feedframe.detector.network.graph import (
    INPUT,
    LEAKY_SLOPE,
    AveragePool,
    Convolution,
    Layer,
    MaxPool,
    Network,
    Product,
    Route,
    Shortcut,
    Upsample,
    Weights,
    Yolo,
)
from feedframe.detector.network.head_decoding import OBJECTNESS
from feedframe.ops.compiler.simd import LANES
from feedframe.ops.convolution import parameterless_layers
from feedframe.ops.convolution.algorithm_selection import is_depthwise, pack_convolution
from feedframe.ops.convolution.base import CACHED_WEIGHT_BYTES, PackedConvolution, Window
from feedframe.ops.convolution.direct import Gate
from feedframe.ops.convolution.epilogue import Epilogue
from feedframe.ops.convolution.inverted_residual import InvertedResidual
from feedframe.ops.convolution.task_scheduler import Task

_SLOPES = {"linear": 1.0, "leaky": LEAKY_SLOPE, "relu": 0.0}
"""The negative slopes of the activations that can be fused. Any other runs as a separate step."""

TaskFactory = Callable[..., list[Task]]
"""Called with the source maps, the target map and `thread_count=`."""


@dataclass(frozen=True)
class ProgramStep:
    """One kernel invocation. `sources` and `target` are layer indices."""

    sources: tuple[int, ...]
    target: int
    create_tasks: TaskFactory
    convolution: PackedConvolution | None = None


class CpuProgram:
    """The steps of a network, in two phases.

    The initial steps have large activations and small weights, so they process one image at a time and stay in cache.
    The deferred steps process a group of images, which amortizes each pass over their large weights.

    `is_quantized` allows int16 in the layers whose input channels are balanced. With `allow_winograd=False`, packing is
    several times faster and running is slower.
    """

    def __init__(self, network: Network, weights: Weights, is_quantized: bool, *, allow_winograd: bool = True) -> None:
        self.network = network
        self._allow_winograd = allow_winograd
        self.steps: list[ProgramStep] = []
        self.heads: list[int] = []
        """The indices of the head maps. No step reads them, so they can be redirected to the caller's memory."""
        self.buffer_aliases: dict[int, tuple[int, int]] = {}
        """Maps a layer whose output is a channel range of another layer's to that layer and the first channel."""
        self.objectness_floor = np.full(1, -np.inf, np.float32)
        """A placeholder for the raw objectness below which a head skips the other channels of a cell."""
        self._consumers = defaultdict(list)
        for index, layer in enumerate(network.layers):
            for source in layer.sources:
                self._consumers[source].append(index)
        self._buffer_indices = {INPUT: INPUT}
        imbalanced_layers = find_imbalanced_layers(network, weights) if is_quantized else set()
        for index, layer in enumerate(network.layers):
            if index in self._buffer_indices:  # It is fused into an earlier layer's step.
                continue
            if block := find_block(network, self._consumers, index, set(_SLOPES)):
                self._lower_block(index, block, weights)
            else:
                self._lower(index, layer, weights, is_quantized and index not in imbalanced_layers)
        sizes = [step.convolution.weights.nbytes if step.convolution else 0 for step in self.steps]
        large_steps = (position for position, size in enumerate(sizes) if size > CACHED_WEIGHT_BYTES)
        self.first_deferred_step = next(large_steps, len(self.steps))

    def get_buffer_alias(self, index: int) -> tuple[int, int]:
        first_channel = 0
        while index in self.buffer_aliases:
            index, offset = self.buffer_aliases[index]
            first_channel += offset
        return index, first_channel

    def _lower(self, index: int, layer: Layer, weights: Weights, is_quantized: bool) -> None:
        sources = tuple(self._buffer_indices[source] for source in layer.sources)
        self._buffer_indices[index] = index
        match layer:
            case Yolo(sources=(source,)) if self._get_consuming_head(source):
                self.heads.append(source)
            case Yolo():
                self.heads.append(index)
                self._buffer_indices[index] = sources[0]
                self._add_copy_step(sources[0], index, range(layer.shape.channels))
            case Route():
                self._lower_route(index, layer, sources)
            case Convolution():
                self._lower_convolution(index, layer, weights, is_quantized)
            case Upsample():
                self._add_copy_step(sources[0], index, range(layer.shape.channels), scale=layer.stride)
            case MaxPool():
                options = {"size": layer.size, "stride": layer.stride, "padding": layer.padding}
                self._add_step(sources, index, parameterless_layers.create_max_pool_tasks, **options)
            case AveragePool():
                self._add_step(sources, index, parameterless_layers.create_average_pool_tasks)
            case Shortcut():
                slope = _SLOPES.get(layer.activation, 1.0)
                self._add_step(sources, index, parameterless_layers.create_add_tasks, slope=slope)
            case Product():
                slope = _SLOPES.get(layer.activation, 1.0)
                self._add_step(sources, index, parameterless_layers.create_multiply_tasks, slope=slope)
            case _:
                raise TypeError(f"no CPU kernel for {layer}")
        if isinstance(layer, Convolution | Shortcut | Product) and layer.activation not in _SLOPES:
            kind = parameterless_layers.ActivationKind[layer.activation.upper()]
            self._add_step((index,), index, parameterless_layers.create_activation_tasks, kind=kind)

    def _add_step(self, sources: tuple[int, ...], target: int, create_tasks: TaskFactory, **options: object) -> None:
        self.steps.append(ProgramStep(sources, target, partial(create_tasks, **options)))

    def _add_copy_step(self, source: int, target: int, channels: range, **options: int) -> None:
        self._add_step((source,), target, parameterless_layers.create_copy_tasks, channels=channels, **options)

    def _lower_convolution(self, index: int, layer: Convolution, weights: Weights, is_quantized: bool) -> None:
        kernels, biases = weights[index].fold_batch_norm()
        is_pooled = self._consumers[index] == [index + 1] and _can_fuse_pool(self.network.layers[index + 1], layer)
        is_pooled = is_pooled and layer.activation in _SLOPES and not is_depthwise(kernels, layer.groups)
        convolution = pack_convolution(
            kernels,
            _create_window(layer),
            Epilogue(biases, _SLOPES.get(layer.activation, 1.0), is_pooled),
            layer.groups,
            is_quantized=is_quantized,
            reads_image=self._consumers[INPUT] == [index],
            allow_winograd=self._allow_winograd,
            gate=self._create_gate(index, layer),
        )
        source, target = self._buffer_indices[layer.sources[0]], index + 1 if is_pooled else index
        self._buffer_indices[target] = target
        self.steps.append(ProgramStep((source,), target, convolution.create_tasks, convolution))

    def _lower_block(self, index: int, block: Block, weights: Weights) -> None:
        layers = []
        for layer_index, layer in block.convolutions.items():
            kernels, biases = weights[layer_index].fold_batch_norm()
            layers.append((kernels, Epilogue(biases, _SLOPES[layer.activation])))
        fused = InvertedResidual(layers, _create_window(block.convolutions[index + 1]), block.has_shortcut)
        source = self._buffer_indices[block.convolutions[index].sources[0]]
        self._buffer_indices |= dict.fromkeys(range(index, block.last_index + 1), block.last_index)
        self._add_step((source,), block.last_index, fused.create_tasks)

    def _get_consuming_head(self, index: int) -> Yolo | None:
        """Return the head that is the only consumer of convolution `index`, if that head has no consumers."""
        if len(self._consumers[index]) != 1 or index not in self.network.convolutions:
            return None
        (consumer_index,) = self._consumers[index]
        consumer = self.network.layers[consumer_index]
        return consumer if isinstance(consumer, Yolo) and not self._consumers[consumer_index] else None

    def _create_gate(self, index: int, layer: Convolution) -> Gate | None:
        head = self._get_consuming_head(index)
        if head is None or head.new_coords or layer.activation not in _SLOPES:
            return None
        return Gate(np.arange(OBJECTNESS, head.shape.channels, 5 + head.classes, dtype=np.int64), self.objectness_floor)

    def _lower_route(self, index: int, layer: Route, sources: tuple[int, ...]) -> None:
        """If the channels are vector-aligned, a slice is a view, and sources write directly into a concatenation."""
        if len(sources) == layer.groups == 1:
            self._buffer_indices[index] = sources[0]
            return
        offset = 0
        for source in sources:
            count = self.network.get_output_shape(source).channels // layer.groups
            is_aligned = count % LANES == offset % LANES == 0 and source != INPUT
            if is_aligned and len(sources) == 1:
                self.buffer_aliases[index] = source, layer.group_id * count
            elif is_aligned and layer.groups == 1 and source not in self.buffer_aliases:
                self.buffer_aliases[source] = index, offset
            else:
                channels = range(layer.group_id * count, (layer.group_id + 1) * count)
                self._add_copy_step(source, index, channels, start=offset)
            offset += count


def _create_window(layer: Convolution) -> Window:
    return Window(*((value, value) for value in (layer.size, layer.stride, layer.padding, layer.dilation)))


def _can_fuse_pool(pool: Layer, convolution: Convolution) -> bool:
    has_even_size = convolution.shape.height % 2 == convolution.shape.width % 2 == 0
    return has_even_size and isinstance(pool, MaxPool) and pool.size == pool.stride == 2 and pool.padding <= 1
