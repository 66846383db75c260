"""Loads a network, its weights and its class names from files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from feedframe.detector.formats.cfg_parser import parse_cfg, parse_fit
from feedframe.detector.formats.cfg_writer import SIGNATURE
from feedframe.detector.formats.companion_files import check_default_cfg, find_companion_file
from feedframe.detector.formats.convolution_parameters import check_values
from feedframe.detector.formats.darknet_weights import DarknetWeights
from feedframe.detector.formats.limits import MAX_TEXT_BYTES
from feedframe.detector.models.coco_names import COCO_NAMES
from feedframe.detector.models.pretrained import PRETRAINED_MASK, get_pretrained_weights_path, is_pretrained
from feedframe.detector.models.yolov3_tiny import build_yolov3_tiny_cfg
from feedframe.detector.network.graph import Network, ResizeMode, Weights
from feedframe.detector.network.initialization import initialize_weights
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath, read_lines, read_text
from feedframe.ops.log import logger
from feedframe.ops.validation import require_size

if TYPE_CHECKING:
    from feedframe.detector.formats.gguf_weights import GgufWeights


_BUILT_IN_ORIGIN = "the built-in YOLOv3-tiny"
_ZIP_SIGNATURE = b"PK\x03\x04"
"""`torch.save` writes a zip archive."""
_FOREIGN_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".engine", ".tflite", ".pb", ".h5")


@dataclass(frozen=True)
class Model:
    network: Network
    weights: Weights
    names: tuple[str, ...]
    resize_mode: ResizeMode = "letterbox"
    initialized_layers: tuple[int, ...] = ()
    """The indices of the convolutions that were missing from the file and initialized randomly."""
    files: tuple[Path, ...] = ()
    """The source files, which `save_model` must not overwrite."""


def load_model(
    weights: StrPath | None = None,
    cfg: StrPath | None = None,
    names: StrPath | Sequence[str] | None = None,
    size: int | tuple[int, int] | None = None,
    mask: Sequence[int] | None = None,
    fit: ResizeMode | None = None,
    partial: bool = False,
) -> Model:
    """Load a model. See `Detector.load` for the parameters."""
    input_size = None if size is None else require_size("size", size)
    if fit not in (None, *get_args(ResizeMode)):
        raise InputError(f"fit must be {' or '.join(get_args(ResizeMode))}, not {fit!r}")
    path = get_pretrained_weights_path() if weights is None else Path(weights)
    weights_file = _open_weights(path)
    cfg = cfg or (None if weights_file.cfg else find_companion_file(path, "cfg"))
    names = (weights_file.names or find_companion_file(path, "names")) if names is None else names
    provided_names = None if names is None else read_names(names)
    if cfg:
        origin, text = str(cfg), read_text(cfg, MAX_TEXT_BYTES)
    elif weights_file.cfg:
        origin, text = f"the cfg in {path}", weights_file.cfg
    else:
        coco_network = parse_cfg(build_yolov3_tiny_cfg(len(COCO_NAMES)), _BUILT_IN_ORIGIN)
        class_count = weights_file.infer_class_count(coco_network)
        origin, text = _BUILT_IN_ORIGIN, build_yolov3_tiny_cfg(class_count or len(provided_names or COCO_NAMES))
    network = parse_cfg(text, origin, input_size)
    loaded_weights = weights_file.read(network, origin, partial)
    check_values(loaded_weights, path, origin)
    if origin == _BUILT_IN_ORIGIN and not is_pretrained(network, loaded_weights):
        check_default_cfg(path)
    names_origin = names if isinstance(names, str | os.PathLike) else path
    class_names = _resolve_names(provided_names, names_origin, network)
    has_other_mask = mask is None and not text.startswith(SIGNATURE) and network.heads[-1].mask != PRETRAINED_MASK
    if has_other_mask and is_pretrained(network, loaded_weights):
        logger.warning("These are the official YOLOv3-tiny weights: using mask 1,2,3, which they were trained with")
        mask = PRETRAINED_MASK
    missing_layers = [index for index in network.convolutions if index not in loaded_weights]
    if missing_layers:
        logger.warning("%s has no weights for layers %s, so they are initialized randomly", path, missing_layers)
    return Model(
        network if mask is None else _replace_last_mask(network, tuple(mask)),
        {**loaded_weights, **{index: initialize_weights(network, index) for index in missing_layers}},
        class_names,
        fit or parse_fit(text, origin) or weights_file.default_resize_mode,
        tuple(missing_layers),
        tuple(Path(source).absolute() for source in (path, cfg, names) if isinstance(source, str | os.PathLike)),
    )


def is_onnx_path(path: StrPath) -> bool:
    """ONNX has no file signature, so the suffix identifies it."""
    return Path(path).suffix.lower() == ".onnx"


def _open_weights(path: Path) -> DarknetWeights | GgufWeights:
    with path.open("rb") as file:
        signature = file.read(4)
    if signature == b"GGUF":
        from feedframe.detector.formats.gguf_weights import GgufWeights

        return GgufWeights(path)
    if is_onnx_path(path):
        raise InputError(f"{path}: an ONNX model cannot be trained or converted; pass darknet weights or a GGUF file")
    if signature == _ZIP_SIGNATURE or path.suffix.lower() in _FOREIGN_SUFFIXES:
        raise InputError(
            f"{path} is not darknet weights, GGUF or ONNX. Export the model to ONNX, or load it with its own library "
            "and pass the module to Detector.from_torch"
        )
    return DarknetWeights(path)


def read_names(names: StrPath | Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str | os.PathLike):
        return tuple(name for _, name in read_lines(names, MAX_TEXT_BYTES))
    return tuple(map(str, names))


def _resolve_names(names: tuple[str, ...] | None, origin: StrPath, network: Network) -> tuple[str, ...]:
    class_count = network.heads[0].classes
    if names is None:
        return COCO_NAMES if class_count == len(COCO_NAMES) else tuple(map(str, range(class_count)))
    if len(names) != class_count:
        raise InputError(f"{origin}: found {len(names)} class names, but the network has {class_count} classes")
    return names


def _replace_last_mask(network: Network, mask: tuple[int, ...]) -> Network:
    head = network.heads[-1]
    if len(mask) != len(head.mask) or not set(mask) <= set(range(len(head.anchors))):
        raise InputError(f"mask must have {len(head.mask)} indices from 0 to {len(head.anchors) - 1}, not {mask}")
    layers = (replace(head, mask=tuple(map(int, mask))) if layer is head else layer for layer in network.layers)
    return replace(network, layers=tuple(layers))
