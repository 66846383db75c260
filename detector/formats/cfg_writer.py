"""Writes a network as a darknet cfg, which parses back to the same network."""

from collections.abc import Iterable

from feedframe.detector.network import graph

SIGNATURE = "# Written by Feedframe, cfg version "
"""The start of a cfg that Feedframe wrote. The loader uses the masks of such a cfg unchanged."""

VERSION_1_HEADER = f"{SIGNATURE}1."
_VERSION_2_HEADER = f"{SIGNATURE}2."
"""The versions differ only in `nms_kind=diounms`: network pixels in 1, darknet's image fractions in 2."""


def format_cfg(network: graph.Network, fit: graph.ResizeMode) -> str:
    channels, height, width = network.get_output_shape(graph.INPUT)
    letter_box = int(fit == "letterbox")
    net = format_section("net", batch=1, width=width, height=height, channels=channels, letter_box=letter_box)
    layers = (_format_layer(index, layer) for index, layer in enumerate(network.layers))
    # Write the lowest version that can represent the network, because run.json identifies a run by this text.
    needs_version_2 = any(head.nms_kind == "diounms" for head in network.heads)
    return "".join([_VERSION_2_HEADER if needs_version_2 else VERSION_1_HEADER, "\n", net, *layers])


def format_section(kind: str, **keys: object) -> str:
    """Format a cfg section, omitting the `keys` whose value is None."""
    return f"[{kind}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items() if value is not None) + "\n"


def _format_numbers(numbers: Iterable[float]) -> str:
    return ",".join(str(number).removesuffix(".0") for number in numbers)


def _omit_default(value: object, default: object) -> object:
    """Return None if `value` equals `default`, because older cfg parsers do not support every key."""
    return None if value == default else value


def _format_layer(index: int, layer: graph.Layer) -> str:
    match layer:
        case graph.Convolution():
            return _format_convolution(layer)
        case graph.MaxPool():
            padding = _omit_default(layer.padding, layer.size - 1)
            return format_section("maxpool", size=layer.size, stride=layer.stride, padding=padding)
        case graph.AveragePool():
            return format_section("avgpool")
        case graph.Upsample():
            return format_section("upsample", stride=layer.stride)
        case graph.Route() if layer.sources == (graph.INPUT,):  # A [route] cannot refer to the input.
            return format_section("dropout", probability=0)
        case graph.Route():
            groups = {"groups": layer.groups, "group_id": layer.group_id} if layer.groups > 1 else {}
            return format_section("route", layers=_format_numbers(source - index for source in layer.sources), **groups)
        case graph.Shortcut():
            return format_section("shortcut", **{"from": layer.sources[1] - index}, activation=layer.activation)
        case graph.Product():
            kind = "sam" if layer.factor_per == "element" else "scale_channels"
            keys = {"from": layer.sources[1] - index, "scale_wh": 1 if layer.factor_per == "pixel" else None}
            return format_section(kind, **keys, activation=_omit_default(layer.activation, "linear"))
    assert isinstance(layer, graph.Yolo)
    return _format_yolo(layer)


def _format_convolution(layer: graph.Convolution) -> str:
    padding = layer.padding // layer.dilation
    return format_section(
        "convolutional",
        batch_normalize=_omit_default(int(layer.batch_norm), 0),
        filters=layer.shape.channels,
        size=layer.size,
        stride=layer.stride,
        **({"pad": 1} if padding == layer.size // 2 else {"padding": padding}),
        dilation=_omit_default(layer.dilation, 1),
        groups=_omit_default(layer.groups, 1),
        activation=layer.activation,
    )


def _format_yolo(layer: graph.Yolo) -> str:
    return format_section(
        "yolo",
        mask=_format_numbers(layer.mask),
        anchors=", ".join(map(_format_numbers, layer.anchors)),
        classes=layer.classes,
        num=len(layer.anchors),
        scale_x_y=_omit_default(layer.scale_x_y, 1),
        new_coords=_omit_default(int(layer.new_coords), 0),
        nms_kind=_omit_default(layer.nms_kind.removeprefix("pixel_"), "default"),
        beta_nms=layer.diou_beta,
    )
