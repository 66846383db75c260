"""Writes small ONNX models that have the tensor names, shapes and metadata of real exports."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def write_constant_model(path, outputs, *, inputs=None, metadata=None, nodes=(), constants=None, dtype=np.float32):
    """Write a model that returns the arrays in `outputs`. An output whose value is a shape is computed by `nodes`."""
    inputs = {"images": (1, 3, 64, 96)} if inputs is None else inputs
    arrays = {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}
    image_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [*(helper.make_node("Identity", [f"{name}_value"], [name]) for name in arrays), *nodes],
        "detector",
        [
            helper.make_tensor_value_info(name, image_type if len(shape) == 4 else TensorProto.INT64, shape)
            for name, shape in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [
            *(numpy_helper.from_array(array, f"{name}_value") for name, array in arrays.items()),
            *(numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()),
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    helper.set_model_props(model, {key: str(value) for key, value in (metadata or {}).items()})
    onnx.save(model, path)
    return path


def create_rows(*rows, row_count=20):
    """Return a (1, `row_count`, columns) float32 output: `rows`, and then zeros."""
    output = np.zeros((1, row_count, len(rows[0])), np.float32)
    output[0, : len(rows)] = rows
    return output
