"""Compiles a bundle for a GPU, with TensorRT."""

from remask_build.compiler import BuildReport, Profiles, compile_bundle, compile_pieces
from remask_build.pieces import BuildError
from remask_build.store import ensure_engine

__all__ = [
    "BuildError",
    "BuildReport",
    "Profiles",
    "compile_bundle",
    "compile_pieces",
    "ensure_engine",
]
