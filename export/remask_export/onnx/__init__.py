"""Writes a `Program` as an ONNX graph."""
