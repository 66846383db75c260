"""Small darknet models for tests, written without the code under test."""

import struct

import numpy as np

SMALL_CFG = """\
[net]
width=64
height=32
[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky
[maxpool]
size=4
stride=4
[convolutional]
filters=14
size=1
activation=linear
[yolo]
mask=1,2
anchors=4,4, 8,12, 20,10
num=3
classes=2
"""


def write_weights(path, values, version=(0, 2, 0)):
    seen_image_count = struct.pack("<q" if version[:2] >= (0, 2) else "<i", 12345)
    path.write_bytes(struct.pack("<3i", *version) + seen_image_count + np.asarray(values, "<f4").tobytes())
    return path


def create_small_weights(classes=2):
    """Return seeded weights for SMALL_CFG, in file order."""
    rng = np.random.default_rng(0)
    statistics = rng.uniform(0.5, 1.5, 4 * 8)
    return np.concatenate([statistics, rng.normal(0, 0.3, 8 * 27 + 2 * (5 + classes) * (1 + 8))])


def write_small_model(directory):
    (directory / "small.cfg").write_text(SMALL_CFG)
    return write_weights(directory / "small.weights", create_small_weights())
