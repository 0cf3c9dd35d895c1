"""Compiles a bundle for a GPU, with TensorRT."""

from remask_build.compiler import BuildError, BuildReport, compile_bundle
from remask_build.profiles import Profiles
from remask_build.store import ensure_engine

__all__ = ["BuildError", "BuildReport", "Profiles", "compile_bundle", "ensure_engine"]
