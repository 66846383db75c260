"""Downloads and identifies the official YOLOv3-tiny weights."""

import hashlib
from pathlib import Path

import numpy as np

from feedframe.detector.models.yolov3_tiny import ANCHORS
from feedframe.detector.network.graph import Network, Weights
from feedframe.ops.io.files import get_cache_directory

URLS = (
    "https://huggingface.co/ggml-org/models/resolve/main/yolo/yolov3-tiny.weights",
    "https://pjreddie.com/media/files/yolov3-tiny.weights",
)
SHA256 = "dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c"

PRETRAINED_MASK = (1, 2, 3)
"""The anchors that the second head was trained with. The stock cfg has since changed to 0,1,2."""

_LAST_KERNELS_SHA256 = "9e0857b6439b8658ed3826101aeb33f525549bb6dd5ab677fd66a50d5df7d7fb"


def get_pretrained_weights_path() -> Path:
    from feedframe.detector.models.download import download_file  # urllib3 is slow to import.

    weights_path = get_cache_directory() / "models" / "yolov3-tiny.weights"
    download_file(URLS, SHA256, weights_path)
    return weights_path


def is_pretrained(network: Network, weights: Weights) -> bool:
    """Return whether the last head has the official weights.

    Its kernels are compared in float16, so that a float16 GGUF file also matches. They have no batch norm to fold, and
    any fine-tuning changes them.
    """
    head = network.heads[-1]
    last_layer = weights.get(head.sources[0])
    if last_layer is None or head.anchors != ANCHORS or len(head.mask) != len(PRETRAINED_MASK):
        return False
    with np.errstate(over="ignore"):
        return hashlib.sha256(last_layer.kernels.astype("<f2").tobytes()).hexdigest() == _LAST_KERNELS_SHA256
