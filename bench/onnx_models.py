"""The ONNX models of the suites E1 to E3."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.config import SIZE, BenchmarkConfig
from feedframe.detector.models.coco_names import COCO_CATEGORY_NAMES


def get_yolox_path(config: BenchmarkConfig) -> Path:
    return config.data / "onnx" / "yolox_nano.onnx"


def export_yolov3_tiny(config: BenchmarkConfig, directory: str) -> Path:
    return config.detector().save(Path(directory) / "yolov3-tiny.onnx")[0]


def write_ultralytics_layout(config: BenchmarkConfig, directory: str) -> Path:
    """Give YOLOX-Nano the input, output and metadata of a YOLOv8 export, so that Ultralytics runs a trained model."""
    model = onnx.load(get_yolox_path(config))
    graph = model.graph
    for node in graph.node:
        node.input[:] = ["bgr_levels" if name == "images" else name for name in node.input]
    cells = np.array([(x, y, step) for step in (8, 16, 32) for y in range(SIZE // step) for x in range(SIZE // step)])
    constants = {"reversed": np.array([2, 1, 0]), "max_level": np.array(255, np.float32)}
    constants |= {"cells": cells[:, :2].astype(np.float32), "strides": cells[:, 2:].astype(np.float32)}
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    nodes = [
        helper.make_node("Gather", ["images", "reversed"], ["bgr"], axis=1),
        helper.make_node("Mul", ["bgr", "max_level"], ["bgr_levels"]),
        *graph.node,
        helper.make_node("Split", ["output"], ["xy", "log_wh", "objectness", "classes"], axis=2, split=[2, 2, 1, 80]),
        helper.make_node("Add", ["xy", "cells"], ["cell_xy"]),
        helper.make_node("Mul", ["cell_xy", "strides"], ["centers"]),
        helper.make_node("Exp", ["log_wh"], ["cell_wh"]),
        helper.make_node("Mul", ["cell_wh", "strides"], ["sizes"]),
        helper.make_node("Mul", ["objectness", "classes"], ["scores"]),
        helper.make_node("Concat", ["centers", "sizes", "scores"], ["rows"], axis=2),
        helper.make_node("Transpose", ["rows"], ["output0"], perm=[0, 2, 1]),
    ]
    output = helper.make_tensor_value_info("output0", onnx.TensorProto.FLOAT, (1, 84, len(cells)))
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, [output], graph.initializer))
    metadata = {"task": "detect", "stride": 32, "batch": 1, "imgsz": [SIZE, SIZE], "channels": 3}
    metadata["names"] = dict(enumerate(COCO_CATEGORY_NAMES))
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path := Path(directory) / "yolox_as_yolov8.onnx")
    return path
