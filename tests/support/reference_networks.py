"""Seeded weights for any network, and OpenCV's darknet importer as the oracle."""

import cv2
import numpy as np
import torch

from feedframe.detector.network.graph import BatchNorm, Convolution, ConvolutionWeights, Yolo
from feedframe.detector.network.torch_module import NetworkModule
from tests.support.darknet_files import write_weights

CFGS = [
    *("yolov3-tiny", "yolov3-tiny_3l", "yolov3", "yolov3-spp", "yolo-fastest-1.1"),
    *("yolov4-tiny", "yolov4", "yolov4-csp", "yolov7-tiny"),
]


def convert_to_input(pixels):
    return torch.tensor(pixels).permute(0, 3, 1, 2) / 255


def create_random_weights(network):
    rng, weights = np.random.default_rng(0), {}
    for index, layer in enumerate(network.layers):
        if isinstance(layer, Convolution):
            filter_count, channel_count = (
                layer.shape.channels,
                network.get_output_shape(index - 1).channels // layer.groups,
            )
            kernels = rng.random((filter_count, channel_count, layer.size, layer.size), np.float32)
            kernels -= 0.5
            kernels *= 3.5 / (layer.size * channel_count**0.5)
            biases, *statistics = rng.uniform(0.5, 1, (4, filter_count)).astype(np.float32)
            batch_norm = BatchNorm(*statistics) if layer.batch_norm else None
            weights[index] = ConvolutionWeights(kernels, biases, batch_norm)
    return weights


def create_calibrated_weights(network, pixels):
    """Create random weights with batch norm statistics from `pixels`. Otherwise the heads would ignore the input."""
    module = NetworkModule(network, create_random_weights(network)).train()
    for submodule in module.modules():
        if isinstance(submodule, torch.nn.BatchNorm2d):
            submodule.momentum = 1
    with torch.no_grad():
        module(convert_to_input(pixels))
    return module.copy_weights()


def write_for_opencv(path, weights):
    values = []
    for layer in weights.values():
        norm = layer.batch_norm
        # OpenCV's epsilon is 1e-6 and Feedframe's is 1e-5.
        values += [layer.biases, *([*norm[:2], norm.variance + 9e-6] if norm else []), layer.kernels.ravel()]
    return write_weights(path, np.concatenate(values))


def compute_opencv_outputs(cfg, weights_file, network, pixels):
    """Return the raw heads, and the decoded rows in DeepStream's order: x, y, w, h, objectness, class scores."""
    cfg_file = weights_file.with_name("opencv.cfg")
    cfg_file.write_text(cfg.replace("[yolo]", "[yolo]\nthresh=0"))
    opencv_network = cv2.dnn.readNetFromDarknet(str(cfg_file), str(weights_file))
    opencv_network.enableWinograd(False)
    opencv_network.setInput(convert_to_input(pixels).contiguous().numpy())
    indices = [index for index, layer in enumerate(network.layers) if isinstance(layer, Yolo)]
    outputs = opencv_network.forward([f"{prefix}_{index}" for prefix in ("permute", "yolo") for index in indices])
    rows = [
        np.concatenate([cell_rows[anchor :: len(head.mask)] for anchor in range(len(head.mask))])
        for head, cell_rows in zip(network.heads, outputs[len(indices) :], strict=True)
    ]
    return [head.transpose(0, 3, 1, 2) for head in outputs[: len(indices)]], np.concatenate(rows)


def assert_rows_match(dense, expected, size):
    """Compare one image's `dense` rows with OpenCV's `expected` rows, whose boxes are normalized by `size`."""
    dense = np.asarray(dense)
    corners = dense[:, :4].reshape(-1, 2, 2) / size[::-1]
    np.testing.assert_allclose(corners.mean(axis=1), expected[:, :2], atol=1e-3)
    np.testing.assert_allclose(corners[:, 1] - corners[:, 0], expected[:, 2:4], rtol=3e-3, atol=1e-4)
    scores = expected[:, 5:]
    np.testing.assert_allclose(dense[:, 4], scores.max(axis=1), atol=1e-3)
    np.testing.assert_allclose(dense[:, 4], scores[range(len(dense)), dense[:, 5].astype(int)], atol=1e-3)
