"""The layer graph as a trainable torch module."""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from feedframe.detector.network import graph
from feedframe.ops.rendering.color_kernels import LUMA

_ACTIVATIONS: dict[graph.Activation, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": partial(nn.LeakyReLU, graph.LEAKY_SLOPE, inplace=True),
    "relu": partial(nn.ReLU, inplace=True),
    "logistic": nn.Sigmoid,
    "mish": nn.Mish,
    "swish": nn.SiLU,
    "relu6": partial(nn.ReLU6, inplace=True),
}


class NetworkModule(nn.Module):
    """Maps (N, 3, H, W) floats on the 0..1 scale to the list of raw heads. `layers[i]` is cfg layer i."""

    def __init__(self, network: graph.Network, weights: graph.Weights) -> None:
        super().__init__()
        self.network = network
        self.layers = nn.ModuleList(
            ConvolutionBlock(layer, weights[index]) if isinstance(layer, graph.Convolution) else _build_module(layer)
            for index, layer in enumerate(network.layers)
        )
        self._last_consumer = {source: index for index, layer in enumerate(network.layers) for source in layer.sources}

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.network.is_grayscale:
            images = LUMA[0] * images[:, :1] + LUMA[1] * images[:, 1:2] + LUMA[2] * images[:, 2:]
        outputs, heads = {graph.INPUT: images}, []
        for index, (layer, module) in enumerate(zip(self.network.layers, self.layers, strict=True)):
            outputs[index] = module(*(outputs[source] for source in layer.sources))
            if isinstance(layer, graph.Yolo):
                heads.append(outputs[index])
            outputs = {key: output for key, output in outputs.items() if self._last_consumer.get(key, index) > index}
        return heads

    def copy_weights(self) -> graph.Weights:
        blocks = enumerate(self.layers)
        return {index: block.copy_weights() for index, block in blocks if isinstance(block, ConvolutionBlock)}

    def get_weight_tensors(self) -> list[Tensor]:
        """Return the tensors that `copy_weights` copies."""
        blocks = (block for block in self.layers if isinstance(block, ConvolutionBlock))
        return [tensor for block in blocks for tensor in block.get_weight_tensors()]


class ConvolutionBlock(nn.Module):
    """Convolution, batch norm if the weights have one, and activation."""

    def __init__(self, layer: graph.Convolution, weights: graph.ConvolutionWeights) -> None:
        super().__init__()
        filter_count, group_channels = weights.kernels.shape[:2]
        self.convolution = nn.Conv2d(
            group_channels * layer.groups,
            filter_count,
            layer.size,
            layer.stride,
            layer.padding,
            layer.dilation,
            layer.groups,
            bias=False,
            device="meta",  # Skips the random initialization, which would advance the global generator.
        )
        self.convolution.weight = nn.Parameter(_create_cpu_tensor(weights.kernels))
        biases = nn.Parameter(_create_cpu_tensor(weights.biases))
        self.batch_norm: nn.BatchNorm2d | None = None
        if weights.batch_norm is None:
            self.convolution.bias = biases
        else:
            scales, mean, variance = map(_create_cpu_tensor, weights.batch_norm)
            self.batch_norm = nn.BatchNorm2d(filter_count, eps=graph.BATCH_NORM_EPSILON, device="cpu")
            self.batch_norm.weight, self.batch_norm.bias = nn.Parameter(scales), biases
            self.batch_norm.running_mean, self.batch_norm.running_var = mean, variance
        self.activation = _ACTIVATIONS[layer.activation]()

    def forward(self, features: Tensor) -> Tensor:
        features = self.convolution(features)
        activated: Tensor = self.activation(features if self.batch_norm is None else self.batch_norm(features))
        return activated

    def copy_weights(self) -> graph.ConvolutionWeights:
        arrays = (tensor.detach().float().cpu().numpy().copy() for tensor in self.get_weight_tensors())
        kernels, biases, *statistics = arrays
        return graph.ConvolutionWeights(kernels, biases, graph.BatchNorm(*statistics) if statistics else None)

    def get_weight_tensors(self) -> list[Tensor]:
        """Return the kernels, the biases and, with batch norm, its scales, mean and variance."""
        kernels, norm = self.convolution.weight, self.batch_norm
        if norm is None:
            return cast(list[Tensor], [kernels, self.convolution.bias])
        return cast(list[Tensor], [kernels, norm.bias, norm.weight, norm.running_mean, norm.running_var])


def _create_cpu_tensor(values: NDArray[np.float32]) -> Tensor:
    """Copy `values` to the CPU, regardless of torch's default device."""
    return torch.tensor(values, device="cpu")


class _MaxPool(nn.Module):
    def __init__(self, layer: graph.MaxPool) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Tensor:
        size, stride, padding = self.layer.size, self.layer.stride, self.layer.padding
        leading = padding // 2
        # Darknet pads asymmetrically, which `max_pool2d` does not support. Unused padding is omitted.
        bottom, right = (padding - leading - (side + padding - size) % stride for side in features.shape[2:])
        if max(leading, bottom, right) > 0:
            features = functional.pad(features, (leading, right, leading, bottom), value=-torch.inf)
        return functional.max_pool2d(features, size, stride)


class _Route(nn.Module):
    def __init__(self, layer: graph.Route) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *sources: Tensor) -> Tensor:
        blocks = [source.chunk(self.layer.groups, dim=1)[self.layer.group_id] for source in sources]
        return torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0]


class _Shortcut(nn.Module):
    def __init__(self, layer: graph.Shortcut) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[layer.activation]()

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        if missing_count := first.shape[1] - second.shape[1]:  # Negative padding crops.
            second = functional.pad(second, (0, 0, 0, 0, 0, missing_count))
        total: Tensor = self.activation(first + second)
        return total


class _Product(nn.Module):
    def __init__(self, layer: graph.Product) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[layer.activation]()

    def forward(self, factors: Tensor, features: Tensor) -> Tensor:
        product: Tensor = self.activation(features * factors)
        return product


def _build_module(layer: graph.Layer) -> nn.Module:
    match layer:
        case graph.MaxPool():
            return _MaxPool(layer)
        case graph.AveragePool():
            return nn.AdaptiveAvgPool2d(1)
        case graph.Upsample():
            return nn.Upsample(scale_factor=layer.stride)
        case graph.Route():
            return _Route(layer)
        case graph.Shortcut():
            return _Shortcut(layer)
        case graph.Product():
            return _Product(layer)
    assert isinstance(layer, graph.Yolo)
    return nn.Identity()
