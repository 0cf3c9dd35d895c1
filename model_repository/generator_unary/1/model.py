"""Triton's entry point for the unary model."""

from remask.serving.unary import Unary


class TritonPythonModel(Unary):
    pass
