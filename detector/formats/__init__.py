"""The files that hold a model: darknet, GGUF and ONNX."""
