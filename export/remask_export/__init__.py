"""Reads checkpoints, and writes bundles and ONNX graphs."""

from remask.bundle.bundle import Bundle
from remask.errors import ModelError
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.exporter import export

__all__ = ["Bundle", "Checkpoint", "ModelError", "export"]
