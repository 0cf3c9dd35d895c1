"""Reads checkpoints and writes bundles. Owns the bundle's format and the table of families."""

from remask_export.adapter import Adapter
from remask_export.architecture import Architecture
from remask_export.bundle import Bundle
from remask_export.checkpoint import Checkpoint, Origin
from remask_export.errors import ModelError
from remask_export.families import FAMILIES, Decoding
from remask_export.linear import PRECISIONS
from remask_export.store import export
from remask_export.vocabulary import Vocabulary

__all__ = [
    "FAMILIES",
    "PRECISIONS",
    "Adapter",
    "Architecture",
    "Bundle",
    "Checkpoint",
    "Decoding",
    "ModelError",
    "Origin",
    "Vocabulary",
    "export",
]
