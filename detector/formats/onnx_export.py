"""Exports ONNX with a dynamic batch size: NCHW RGB floats on the 0..1 scale in, DeepStream-Yolo's layout out."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import BinaryIO

import torch

from feedframe.detector.network.graph import Network, ResizeMode, Weights, fold_batch_norms
from feedframe.detector.network.head_decoding import decode_dense
from feedframe.detector.network.torch_module import NetworkModule
from feedframe.ops.errors import InputError

_FORMAT_VERSION = 1
_OPSET = 18
_MAX_WEIGHT_COUNT = 500_000_000
"""An ONNX file must be smaller than 2 GiB."""


class _DenseNetwork(torch.nn.Module):
    def __init__(self, network: Network, weights: Weights) -> None:
        super().__init__()
        self.body = NetworkModule(network, fold_batch_norms(weights))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = decode_dense(self.body(images), self.body.network)
        return rows


def write_onnx(file: BinaryIO, network: Network, weights: Weights, names: Sequence[str], fit: ResizeMode) -> None:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError('ONNX export requires the onnx extra: run pip install ".[onnx]" in a clone of Feedframe')
    if sum(layer.kernels.size for layer in weights.values()) > _MAX_WEIGHT_COUNT:
        raise InputError(f"an ONNX file holds at most {_MAX_WEIGHT_COUNT:,} weights; save this network as GGUF")
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            _DenseNetwork(network, weights).eval(),
            (torch.zeros(2, *network.input),),  # The exporter treats a batch size of 1 as a constant.
            input_names=["input"],
            output_names=["output"],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # Remove the stack traces, which contain local file paths.
        del node.metadata_props[:]
    metadata = {"format_version": str(_FORMAT_VERSION), "class_names": json.dumps(list(names)), "fit": fit}
    for key, value in metadata.items():
        model.metadata_props.add(key=f"feedframe.{key}", value=value)
    file.write(model.SerializeToString())


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress warnings about torch's internal deprecations and about torchvision operators, which are unused."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
