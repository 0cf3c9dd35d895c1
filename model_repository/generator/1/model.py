"""Triton's entry point for the streaming model."""

from remask.serving.generator import Generator


class TritonPythonModel(Generator):
    pass
