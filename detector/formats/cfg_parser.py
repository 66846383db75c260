"""Builds the layer graph from a darknet cfg."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import cast, get_args

from feedframe.detector.formats import limits
from feedframe.detector.formats.cfg_syntax import Section, split_sections
from feedframe.detector.formats.cfg_writer import VERSION_1_HEADER
from feedframe.detector.network import graph
from feedframe.detector.network.graph import Network, Shape
from feedframe.ops.errors import InputError

# fmt: off
_TRAINING_KEYS = frozenset({
    "burnin_update", "cls_normalizer", "counters_per_class", "delta_normalizer", "dont_update",
    "dropblock", "dropblock_size_abs", "dropblock_size_rel", "focal_loss", "ignore_thresh", "iou_loss",
    "iou_normalizer", "iou_thresh", "iou_thresh_kind", "jitter", "label_smooth_eps", "learning_rate",
    "max", "max_delta", "obj_normalizer", "objectness_smooth", "onlyforward", "probability", "random",
    "resize", "show_details", "stopbackward", "thresh", "train_only_bn", "truth_thresh",
})
# fmt: on

_NO_OP_VALUES = {"antialiasing": 0, "binary": 0, "flipped": 0, "maxpool_depth": 0, "scale": 1, "xnor": 0}
"""Unsupported keys, each with the value at which it has no effect."""

_GREEDY_NMS_BETA = 0.6
"""Despite its name, darknet's greedynms is Distance-IoU. It has this exponent and ignores `beta_nms`."""


def parse_cfg(text: str, origin: str, size: tuple[int, int] | None = None) -> Network:
    """Parse the cfg `text`. `size`, as (height, width), overrides its input size.

    An unsupported section or key that could change the output raises InputError with `origin` and the line number.
    """
    sections = split_sections(text, origin)
    if not sections or sections[0].kind not in ("net", "network"):
        raise InputError(f"{origin}: a darknet cfg starts with a [net] section")
    net_section, *layer_sections = sections
    if (channel_count := net_section.read_integer("channels", 3)) not in (1, 3):
        raise net_section.create_error("is not supported; the input must be RGB (3) or grayscale (1)", "channels")
    if len(layer_sections) > limits.MAX_LAYERS:
        raise InputError(f"{origin}: has {len(layer_sections):,} layers, and the limit is {limits.MAX_LAYERS:,}")
    height, width = size or (net_section.read_integer("height"), net_section.read_integer("width"))
    network = Network(Shape(3, height, width), (), is_grayscale=channel_count == 1)
    for section in layer_sections:
        network = replace(network, layers=(*network.layers, _parse_layer(section, network)))
    if not network.heads:
        raise InputError(f"{origin}: there is no [yolo] section, so the network has no output")
    _check_size(network, origin)
    return use_pixel_diou(network) if text.startswith(VERSION_1_HEADER) else network


def use_pixel_diou(network: Network) -> Network:
    """Return `network` with `nms_kind=diounms` as cfg version 1 defines it: distances in network input pixels."""

    def convert_head(head: graph.Yolo) -> graph.Yolo:
        return replace(head, nms_kind="pixel_diounms") if head.nms_kind == "diounms" else head

    return network.map_heads(convert_head)


def parse_fit(text: str, origin: str) -> graph.ResizeMode | None:
    """Return the resize mode that the `letter_box` key selects, or None if the cfg has no such key."""
    sections = split_sections(text, origin)
    if not sections or "letter_box" not in sections[0].values:
        return None
    return "letterbox" if sections[0].read_flag("letter_box") else "stretch"


def _check_size(network: Network, origin: str) -> None:
    feature_shapes = [network.input, *(layer.shape for layer in network.layers)]
    for description, shapes, limit in (
        ("weights", map(network.get_kernel_shape, network.convolutions), limits.MAX_WEIGHTS),
        (f"values for an input of {_format_shape(network.input)}", feature_shapes, limits.MAX_FEATURE_VALUES),
    ):
        if sum(map(math.prod, shapes)) > limit:
            raise InputError(f"{origin}: the network is too large; it needs more than {limit:,} {description}")


def _parse_layer(section: Section, network: Network) -> graph.Layer:
    if section.kind not in _LAYER_PARSERS:
        raise section.create_error(f"is not a supported layer; choose from {', '.join(_LAYER_PARSERS)}")
    layer = _LAYER_PARSERS[section.kind](section, network)
    for key in section.get_unread_keys():
        is_no_op = key in _NO_OP_VALUES and section.read_floats(key) == (_NO_OP_VALUES[key],)
        if not is_no_op and key not in _TRAINING_KEYS:
            raise section.create_error(f"is not supported in [{section.kind}], and may change the output", key)
    if any(source >= 0 and isinstance(network.layers[source], graph.Yolo) for source in layer.sources):
        raise section.create_error("reads the output of a [yolo] layer, which is not supported")
    if min(layer.shape) < 1:
        raise section.create_error(f"has an empty output for an input of {_format_shape(network.input)}")
    return layer


def _format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _get_previous_layer(network: Network) -> tuple[int, Shape]:
    index = len(network.layers) - 1
    return index, network.get_output_shape(index)


def _read_layer_indices(section: Section, key: str, network: Network) -> tuple[int, ...]:
    layer_count = len(network.layers)
    indices = tuple(index + layer_count if index < 0 else index for index in section.read_integers(key))
    if not all(0 <= index < layer_count for index in indices):
        raise section.create_error(f"must refer to layers before this one, whose index is {layer_count}", key)
    return indices


def _read_activation(section: Section, default: graph.Activation) -> graph.Activation:
    return cast(graph.Activation, section.read_choice("activation", get_args(graph.Activation), default))


def _compute_output_shape(source: Shape, channels: int, window: int, stride: int, total_padding: int) -> Shape:
    height, width = ((side + total_padding - window) // stride + 1 for side in source[1:])
    return Shape(channels, height, width)


def _parse_convolution(section: Section, network: Network) -> graph.Layer:
    index, source = _get_previous_layer(network)
    filter_count, groups = section.read_integer("filters", 1), section.read_integer("groups", 1)
    window_keys = ("size", "stride", "dilation")
    size, stride, dilation = (section.read_integer(key, 1, limit=limits.MAX_WINDOW) for key in window_keys)
    if source.channels % groups or filter_count % groups:
        raise section.create_error(f"must divide the {source.channels} channels and {filter_count} filters", "groups")
    explicit_padding = section.read_integer("padding", 0, minimum=0, limit=limits.MAX_WINDOW)
    padding = dilation * (size // 2 if section.read_flag("pad") else explicit_padding)
    return graph.Convolution(
        sources=(index,),
        shape=_compute_output_shape(source, filter_count, dilation * (size - 1) + 1, stride, 2 * padding),
        size=size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        batch_norm=section.read_flag("batch_normalize"),
        activation=_read_activation(section, "logistic"),
    )


def _parse_max_pool(section: Section, network: Network) -> graph.Layer:
    index, source = _get_previous_layer(network)
    stride = section.read_integer("stride", 1, limit=limits.MAX_WINDOW)
    size = section.read_integer("size", stride, limit=limits.MAX_WINDOW)
    padding = section.read_integer("padding", size - 1, minimum=0)
    if padding > 2 * (size - 1):
        raise section.create_error(f"must be at most {2 * (size - 1)}, or a window has only padding", "padding")
    shape = _compute_output_shape(source, source.channels, size, stride, padding)
    return graph.MaxPool(sources=(index,), shape=shape, size=size, stride=stride, padding=padding)


def _parse_average_pool(section: Section, network: Network) -> graph.Layer:
    index, source = _get_previous_layer(network)
    return graph.AveragePool(sources=(index,), shape=Shape(source.channels, 1, 1))


def _parse_upsample(section: Section, network: Network) -> graph.Layer:
    index, (channels, height, width) = _get_previous_layer(network)
    stride = section.read_integer("stride", 2, limit=limits.MAX_WINDOW)
    return graph.Upsample(sources=(index,), shape=Shape(channels, height * stride, width * stride), stride=stride)


def _parse_dropout(section: Section, network: Network) -> graph.Layer:
    index, source = _get_previous_layer(network)
    return graph.Route(sources=(index,), shape=source)


def _get_source_shapes(section: Section, sources: tuple[int, ...], network: Network) -> list[Shape]:
    shapes = [network.get_output_shape(index) for index in sources]
    if len({shape[1:] for shape in shapes}) > 1:
        raise section.create_error(
            f"combines feature maps of different sizes ({', '.join(map(_format_shape, shapes))}) on an input of "
            f"{_format_shape(network.input)}; most networks need a height and width that are multiples of 32"
        )
    return shapes


def _parse_route(section: Section, network: Network) -> graph.Layer:
    sources = _read_layer_indices(section, "layers", network)
    shapes = _get_source_shapes(section, sources, network)
    groups, group_id = section.read_integer("groups", 1), section.read_integer("group_id", 0, minimum=0)
    if group_id >= groups:
        raise section.create_error(f"must be less than groups, which is {groups}", "group_id")
    if any(shape.channels % groups for shape in shapes):
        raise section.create_error("must divide the channels of every source", "groups")
    shape = shapes[0]._replace(channels=sum(shape.channels for shape in shapes) // groups)
    return graph.Route(sources=sources, shape=shape, groups=groups, group_id=group_id)


def _read_source_pair(section: Section, network: Network) -> tuple[int, int]:
    """Return the indices of the previous layer and of the layer that the key `from` refers to."""
    index, *extra_indices = _read_layer_indices(section, "from", network)
    if extra_indices:
        raise section.create_error("must refer to one layer", "from")
    return len(network.layers) - 1, index


def _parse_shortcut(section: Section, network: Network) -> graph.Layer:
    sources = _read_source_pair(section, network)
    shape, _ = _get_source_shapes(section, sources, network)
    return graph.Shortcut(sources=sources, shape=shape, activation=_read_activation(section, "linear"))


def _parse_product(section: Section, network: Network) -> graph.Layer:
    sources = _read_source_pair(section, network)
    factor_shape, shape = map(network.get_output_shape, sources)
    factor_per: graph.FactorLayout
    if section.kind == "sam":
        factor_per, expected = "element", shape
    elif section.read_flag("scale_wh"):
        factor_per, expected = "pixel", shape._replace(channels=1)
    else:
        factor_per, expected = "channel", Shape(shape.channels, 1, 1)
    if factor_shape != expected:
        shapes = f"{_format_shape(expected)} from the previous layer, not {_format_shape(factor_shape)}"
        raise section.create_error(f"needs an output of {shapes}", "from")
    activation = _read_activation(section, "linear")
    return graph.Product(sources=sources, shape=shape, factor_per=factor_per, activation=activation)


def _read_anchors(section: Section) -> tuple[tuple[float, float], ...]:
    sides = section.read_floats("anchors")
    anchor_count = section.read_integer("num", (len(sides) + 1) // 2)
    limit = limits.MAX_BOX_FACTOR
    if len(sides) != 2 * anchor_count or min(sides) <= 0 or max(sides) > limit:
        raise section.create_error(f"must be {anchor_count} pairs of positive numbers up to {limit:,}", "anchors")
    return tuple(zip(sides[::2], sides[1::2], strict=True))


def _parse_yolo(section: Section, network: Network) -> graph.Layer:
    index, source = _get_previous_layer(network)
    classes, anchors = section.read_integer("classes", 20, limit=limits.MAX_CLASSES), _read_anchors(section)
    mask = section.read_integers("mask", ",".join(map(str, range(len(anchors)))))
    if not all(0 <= anchor < len(anchors) for anchor in mask):
        raise section.create_error(f"must contain anchor indices from 0 to {len(anchors) - 1}", "mask")
    if source.channels != (expected := len(mask) * (5 + classes)):
        raise section.create_error(f"needs filters={expected} in the previous layer, not {source.channels}", "classes")
    if network.heads and network.heads[0].classes != classes:
        raise section.create_error(f"differs from the first head's {network.heads[0].classes} classes", "classes")
    nms_kind = section.read_choice("nms_kind", ("default", "greedynms", "diounms"), "default")
    beta = section.read_float("beta_nms", 0.6)
    return graph.Yolo(
        sources=(index,),
        shape=source,
        classes=classes,
        anchors=anchors,
        mask=mask,
        scale_x_y=section.read_float("scale_x_y", 1.0, limit=limits.MAX_BOX_FACTOR),
        new_coords=section.read_flag("new_coords"),
        nms_kind=cast(graph.NmsKind, nms_kind),
        diou_beta={"greedynms": _GREEDY_NMS_BETA, "diounms": beta}.get(nms_kind),
    )


_LAYER_PARSERS: dict[str, Callable[[Section, Network], graph.Layer]] = {
    "convolutional": _parse_convolution,
    "conv": _parse_convolution,
    "maxpool": _parse_max_pool,
    "max": _parse_max_pool,
    "avgpool": _parse_average_pool,
    "avg": _parse_average_pool,
    "upsample": _parse_upsample,
    "dropout": _parse_dropout,
    "route": _parse_route,
    "shortcut": _parse_shortcut,
    "scale_channels": _parse_product,
    "sam": _parse_product,
    "yolo": _parse_yolo,
}
