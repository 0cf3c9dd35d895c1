"""Reads checkpoints, and writes bundles and ONNX graphs."""
