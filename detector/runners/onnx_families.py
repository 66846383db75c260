"""Identifies the layout of an ONNX detector from its tensor names and metadata, or from `family`."""

from typing import Literal, get_args

from feedframe.detector.runners import onnx_decoders as decoders
from feedframe.detector.runners.onnx_decoders import Decoder
from feedframe.detector.runners.onnx_metadata import Metadata
from feedframe.detector.runners.onnx_session import OnnxSession
from feedframe.ops.errors import InputError

Family = Literal["feedframe", "yolov5", "yolov8", "yolo11", "yolo26", "yolox", "rf-detr", "d-fine", "rt-detr"]
FAMILIES: tuple[Family, ...] = get_args(Family)

TARGET_SIZES_INPUT = "orig_target_sizes"

_ULTRALYTICS_FAMILIES = ("yolov8", "yolo11", "yolo26", "yolov5")
"""The `ultralytics` package exports its YOLOv5 models in the layout of YOLOv8."""
_DECODERS: dict[Family, type[Decoder]] = {
    "feedframe": decoders.FeedframeDecoder,
    "yolov5": decoders.Yolov5Decoder,
    "yolov8": decoders.Yolov8Decoder,
    "yolo11": decoders.Yolov8Decoder,
    "yolo26": decoders.Yolov8Decoder,
    "yolox": decoders.YoloxDecoder,
    "rf-detr": decoders.RfDetrDecoder,
    "d-fine": decoders.RtDetrDecoder,
    "rt-detr": decoders.RtDetrDecoder,
}


class UnknownFamilyError(InputError):
    """The file does not identify its family, and `family` is None."""


def select_decoder(session: OnnxSession, metadata: Metadata, family: Family | None) -> tuple[type[Decoder], str]:
    """Return the decoder's class and the family's name. `family` must not contradict the file."""
    if identified := _identify_layout(session, metadata):
        decoder, families = identified
        if family not in (None, *families):
            raise InputError(f"{session.path} is a {families[0]} model, not {family}; omit family (--family)")
        return decoder, family or families[0]
    if family is None:
        raise UnknownFamilyError(
            f"{session.path}: its tensor names and metadata do not identify the model ({describe_tensors(session)}). "
            f"Pass family= (--family) as one of {', '.join(FAMILIES)}, or wrap the model in a DetectionModel"
        )
    has_final_rows = family == "yolo26" and _get_first_shape(session)[-1:] == (6,)
    return decoders.FinalRowDecoder if has_final_rows else _DECODERS[family], family


def describe_tensors(session: OnnxSession) -> str:
    inputs, outputs = (", ".join(map(str, tensors.values())) for tensors in (session.inputs, session.outputs))
    return f"inputs: {inputs:.200}; outputs: {outputs:.200}"


def _identify_layout(session: OnnxSession, metadata: Metadata) -> tuple[type[Decoder], tuple[str, ...]] | None:
    """Return the decoder and the families that use it, or None if the file does not determine them."""
    if metadata.exporter == "feedframe":
        return decoders.FeedframeDecoder, ("feedframe",)
    if metadata.exporter == "ultralytics" and metadata.is_transformer:
        return decoders.UltralyticsDetrDecoder, ("rt-detr",)
    if metadata.exporter == "ultralytics":
        return decoders.FinalRowDecoder if metadata.has_final_rows else decoders.Yolov8Decoder, _ULTRALYTICS_FAMILIES
    if metadata.exporter == "yolov5" and metadata.names and len(shape := _get_first_shape(session)) == 3:
        # Forks of YOLOv5, such as YOLOv9, write the same metadata for the layout of YOLOv8.
        is_yolov5, is_yolov8 = shape[2] == 5 + len(metadata.names), shape[1] == 4 + len(metadata.names)
        if is_yolov5 != is_yolov8:
            families: tuple[Family, ...] = ("yolov5",) if is_yolov5 else ("yolov8", "yolo11")
            return _DECODERS[families[0]], families
    if TARGET_SIZES_INPUT in session.inputs and set(decoders.RtDetrDecoder.output_names) <= session.outputs.keys():
        return decoders.RtDetrDecoder, ("rt-detr", "d-fine")
    if list(session.inputs) == ["input"] and set(decoders.RfDetrDecoder.output_names) <= session.outputs.keys():
        # MMDeploy uses the same names, with integer labels.
        return (decoders.RfDetrDecoder, ("rf-detr",)) if "float" in session.outputs["labels"].type else None
    return None


def _get_first_shape(session: OnnxSession) -> tuple[int | None, ...]:
    return next((output.shape for output in session.outputs.values()), ())
