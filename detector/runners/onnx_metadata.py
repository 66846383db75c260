"""Reads what the exporters of ONNX detectors record about a model."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from feedframe.detector.formats.limits import MAX_CLASSES, MAX_TEXT_BYTES
from feedframe.detector.inference.runner import UNUSED_NAME
from feedframe.detector.runners.onnx_session import OnnxSession, import_onnx_extra
from feedframe.ops.errors import InputError

Exporter = Literal["feedframe", "ultralytics", "yolov5", "rf-detr"]

_FEEDFRAME_VERSION = "1"
_BOX_TASKS = ("detect", "segment", "pose")
_Label = Annotated[int, msgspec.Meta(ge=0, lt=MAX_CLASSES)]


@dataclass(frozen=True)
class Metadata:
    exporter: Exporter | None = None
    names: tuple[str, ...] | None = None
    size: tuple[int, int] | None = None
    input_options: Mapping[str, Any] = field(default_factory=dict)
    """The `InputSpec` fields that the file records."""
    is_transformer: bool = False
    """Whether an Ultralytics model is RT-DETR."""
    has_final_rows: bool = False
    """Whether an Ultralytics model returns selected detections, which need no NMS."""
    has_extra_channels: bool = False
    """Whether mask coefficients or keypoints follow the boxes and scores."""


class _RfDetrMetadata(msgspec.Struct):
    means: tuple[float, float, float]
    stds: tuple[float, float, float]
    class_id_to_name: dict[_Label, str]
    resize_antialias: bool = False


def read_metadata(session: OnnxSession) -> Metadata:
    entries = session.metadata
    try:
        if any(len(value) > MAX_TEXT_BYTES for key, value in entries.items() if key in ("names", "imgsz", "args")):
            raise ValueError(f"a value has more than {MAX_TEXT_BYTES:,} characters")
        if "feedframe.format_version" in entries:
            return _read_feedframe_metadata(entries)
        if "rfdetr_inference" in entries:
            values = msgspec.json.decode(entries["rfdetr_inference"], type=_RfDetrMetadata)
            resampling = "pillow" if values.resize_antialias else "opencv"
            options = {"mean": values.means, "std": values.stds, "resampling": resampling}
            return Metadata("rf-detr", _list_names(values.class_id_to_name), input_options=options)
        if {"task", "names"} <= entries.keys():
            return _read_ultralytics_metadata(entries)
        if {"stride", "names"} <= entries.keys():
            return Metadata("yolov5", _parse_names(entries["names"]))
    except InputError as error:
        raise InputError(f"{session.path}: {error}") from None
    except (ValueError, TypeError, SyntaxError, KeyError, RecursionError, MemoryError) as error:
        raise InputError(f"{session.path}: invalid metadata: {type(error).__name__}: {error!s:.200}") from None
    return Metadata()


def read_label_modulus(session: OnnxSession) -> int | None:
    """Return the class count if the output `labels` is `index % count` or `index - index // count * count`."""
    onnx = import_onnx_extra("onnx")
    graph = onnx.load_model_from_string(session.content).graph
    producers = {output: node for node in graph.node for output in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    node = producers.get("labels")
    if node is not None and node.op_type == "Sub":
        node = producers.get(node.input[1])
    if node is None or node.op_type not in ("Mod", "Mul") or (tensor := constants.get(node.input[1])) is None:
        return None
    is_scalar = tensor.data_type == onnx.TensorProto.INT64 and tensor.dims in ([], [1]) and not tensor.external_data
    return int(onnx.numpy_helper.to_array(tensor).item()) if is_scalar else None


def _read_feedframe_metadata(entries: Mapping[str, str]) -> Metadata:
    if (version := entries["feedframe.format_version"]) != _FEEDFRAME_VERSION:
        raise InputError(f"the format version is {version!r:.20}, but this Feedframe reads {_FEEDFRAME_VERSION}")
    names = msgspec.json.decode(entries["feedframe.class_names"], type=tuple[str, ...])
    fit = msgspec.convert(entries["feedframe.fit"], Literal["letterbox", "stretch"])
    return Metadata("feedframe", names, input_options={"fit": fit})


def _read_ultralytics_metadata(entries: Mapping[str, str]) -> Metadata:
    if (task := entries["task"]) not in _BOX_TASKS:
        raise InputError(f"the model's task is {task!r:.40}, but only {', '.join(_BOX_TASKS)} predict upright boxes")
    arguments = _parse_literal(entries.get("args", "{}"), dict[str, Any])
    # Exports without the key "head" name the model only in their description.
    description = entries.get("description", "").replace("-", "").lower()
    is_transformer = entries["head"] == "RTDETRDecoder" if "head" in entries else "ultralytics rtdetr" in description
    return Metadata(
        "ultralytics",
        _parse_names(entries["names"]),
        _parse_literal(entries.get("imgsz", "None"), tuple[int, int] | None),
        is_transformer=is_transformer,
        has_final_rows=entries.get("end2end") == "True" or bool(arguments.get("nms")),
        has_extra_channels=task != "detect",
    )


def _parse_literal(text: str, value_type: Any) -> Any:
    return msgspec.convert(ast.literal_eval(text), value_type)


def _parse_names(text: str) -> tuple[str, ...]:
    names = _parse_literal(text, dict[_Label, Any] | list[Any])
    return _list_names(names if isinstance(names, dict) else dict(enumerate(names)))


def _list_names(name_by_label: Mapping[int, Any]) -> tuple[str, ...]:
    return tuple(str(name_by_label.get(label, UNUSED_NAME)) for label in range(max(name_by_label) + 1))
