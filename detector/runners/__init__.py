"""Runs each kind of model: darknet networks, ONNX files and torch modules."""
