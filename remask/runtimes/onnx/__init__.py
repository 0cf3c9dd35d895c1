"""The runtimes that run the whole ONNX graph on ONNX Runtime."""
