"""Creates, identifies and restores the initial model of a run."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from feedframe.detector.class_replacement import replace_class_count
from feedframe.detector.formats.cfg_parser import parse_cfg, parse_fit, use_pixel_diou
from feedframe.detector.formats.cfg_writer import format_cfg
from feedframe.detector.formats.limits import MAX_TEXT_BYTES
from feedframe.detector.models.loader import Model
from feedframe.detector.models.yolov3_tiny import build_yolov3_tiny_cfg
from feedframe.detector.network.graph import Yolo
from feedframe.detector.network.initialization import initialize_weights
from feedframe.ops.io.files import StrPath, read_text
from feedframe.ops.validation import require_size


def create_random_model(
    cfg: StrPath | None, size: int | tuple[int, int] | None, names: Sequence[str], seed: int
) -> Model:
    """Return the network of `cfg`, by default YOLOv3-tiny, with random weights."""
    origin = str(cfg or "the built-in YOLOv3-tiny")
    text = read_text(cfg, MAX_TEXT_BYTES) if cfg else build_yolov3_tiny_cfg(len(names))
    network = parse_cfg(text, origin, None if size is None else require_size("size", size))
    network = replace_class_count(network, len(names))
    weights = {index: initialize_weights(network, index, seed) for index in network.convolutions}
    return Model(network, weights, tuple(names), parse_fit(text, origin) or "letterbox")


def compute_model_digest(model: Model) -> str:
    """Return the hexadecimal SHA-256 digest that identifies an initial model in run.json."""
    digest = hashlib.sha256(format_cfg(model.network, model.resize_mode).encode())
    for layer in model.weights.values():
        for values in (layer.kernels, layer.biases, *(layer.batch_norm or ())):
            digest.update(values.tobytes())
    return digest.hexdigest()


def restore_run_settings(model: Model, previous_run: Mapping[str, Any] | None) -> Model:
    """Return `model` with the resize mode and NMS settings that `previous_run`, a parsed run.json, started with.

    The run.json can come from a version that letterboxed by default, ran greedynms as plain IoU and
    measured diounms in pixels.
    """
    if not previous_run:
        return model
    recorded_digest = str(previous_run.get("starting_model"))

    def disable_greedy_nms(head: Yolo) -> Yolo:
        return replace(head, nms_kind="default", diou_beta=None) if head.nms_kind == "greedynms" else head

    earlier_model = replace(model, network=use_pixel_diou(model.network.map_heads(disable_greedy_nms)))
    candidates = (model, earlier_model, replace(earlier_model, resize_mode="letterbox"))
    matches = (candidate for candidate in candidates if compute_model_digest(candidate).startswith(recorded_digest))
    return next(matches, model)
