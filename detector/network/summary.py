"""Formats a network as a table of layers."""

from feedframe.detector.network.graph import (
    AveragePool,
    Convolution,
    Layer,
    MaxPool,
    Network,
    Product,
    Route,
    Shortcut,
    Upsample,
    Yolo,
)


def format_layer_table(network: Network) -> str:
    """Format one line per layer. As in ggml's example, shapes are width x height x channels x batch."""
    return "\n".join(
        f"Layer {index:2d} output shape:  {layer.shape.width:3d} x {layer.shape.height:3d} x "
        f"{layer.shape.channels:4d} x   1  {_describe_layer(layer)}"
        for index, layer in enumerate(network.layers)
    )


def _describe_layer(layer: Layer) -> str:
    sources = ",".join(map(str, layer.sources))
    match layer:
        case Convolution():
            options = {"groups": layer.groups, "dilation": layer.dilation}
            suffix = "".join(f", {key} {value}" for key, value in options.items() if value > 1)
            return f"convolution {layer.size}x{layer.size}/{layer.stride}{suffix}, {layer.activation}"
        case MaxPool():
            return f"maxpool {layer.size}x{layer.size}/{layer.stride}"
        case AveragePool():
            return "avgpool"
        case Upsample():
            return f"upsample x{layer.stride}"
        case Route():
            return f"route {sources}" + (f", group {layer.group_id} of {layer.groups}" * (layer.groups > 1))
        case Shortcut():
            return f"shortcut {sources}, {layer.activation}"
        case Product():
            return f"multiply {sources} per {layer.factor_per}, {layer.activation}"
    assert isinstance(layer, Yolo)
    return f"yolo, mask {','.join(map(str, layer.mask))}"
