"""Writes a model in the format that the file suffix selects."""

import hashlib
from contextlib import ExitStack
from pathlib import Path

from feedframe.detector.formats.cfg_writer import SIGNATURE, format_cfg
from feedframe.detector.formats.darknet_weights import write_darknet_weights
from feedframe.detector.models.loader import Model
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath, write_atomically
from feedframe.ops.io.overwrite_protection import reject_input_overwrite, reject_unrecognized_file

_SUFFIXES = (".gguf", ".weights", ".onnx")
_COMPANION_KIND = "part of a darknet model"
_DIGEST_PREFIX = "# SHA-256 of the .names file: "


def save_model(model: Model, path: StrPath, *, float16: bool = False) -> list[Path]:
    """Save `model`. See `Detector.save` for the parameters and the result."""
    output_path = Path(path)
    if (suffix := output_path.suffix.lower()) not in _SUFFIXES:
        raise InputError(f"{path}: a model's file name must end in {', '.join(_SUFFIXES)}")
    if float16 and suffix != ".gguf":
        raise InputError(f"{path}: only GGUF can be written in float16")
    companions = _format_companions(model, output_path) if suffix == ".weights" else {}
    reject_input_overwrite(model.files, [output_path, *companions])
    if companions:
        _check_companions(*companions)
    with ExitStack() as stack:  # No file is replaced until all are completely written.
        file = stack.enter_context(write_atomically(output_path, sync=True))
        if suffix == ".gguf":
            from feedframe.detector.formats.gguf_weights import write_gguf

            write_gguf(file, model.network, model.weights, model.names, model.resize_mode, float16=float16)
        elif suffix == ".onnx":
            from feedframe.detector.formats.onnx_export import write_onnx

            write_onnx(file, model.network, model.weights, model.names, model.resize_mode)
        else:
            write_darknet_weights(file, model.weights, model.resize_mode)
        for companion, text in companions.items():
            file.flush()
            file = stack.enter_context(write_atomically(companion, sync=True))
            file.write(text.encode())
    return [output_path, *companions]


def _format_companions(model: Model, weights_path: Path) -> dict[Path, str]:
    for name in model.names:
        if name.strip().splitlines() != [name]:
            raise InputError(f"a .names file has one name per line and cannot store {name!r}; save as GGUF")
    names_text = "".join(f"{name}\n" for name in model.names)
    return {
        weights_path.with_suffix(".cfg"): format_cfg(model.network, model.resize_mode)
        + _format_digest(names_text.encode()),
        weights_path.with_suffix(".names"): names_text,
    }


def _check_companions(cfg_path: Path, names_path: Path) -> None:
    """Raise if `cfg_path` or `names_path` exists and was not written by Feedframe.

    A .names file cannot contain a signature, so the cfg records its digest. A signed cfg without a digest accepts any
    .names file.
    """
    reject_unrecognized_file(cfg_path, _COMPANION_KIND, SIGNATURE.encode())
    if not names_path.is_file():
        return
    cfg = cfg_path.read_text(errors="replace") if cfg_path.is_file() else ""
    if not cfg or (_DIGEST_PREFIX in cfg and _format_digest(names_path.read_bytes()) not in cfg):
        reject_unrecognized_file(names_path, _COMPANION_KIND, SIGNATURE.encode())


def _format_digest(names_content: bytes) -> str:
    return f"{_DIGEST_PREFIX}{hashlib.sha256(names_content).hexdigest()}\n"
