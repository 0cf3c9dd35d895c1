"""Compiles a published shape with TensorRT-RTX, which needs no GPU, and reports scratch memory.

That sibling of TensorRT can't target an H100, or load what it builds.
"""

import argparse
import importlib
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.random_checkpoint import SHAPES, write_random_bundle
from remask.bundle.bundle import Bundle
from remask.config import GPU
from remask.engine.limits import Limits
from remask.runtimes.gpu.tensorrt import profiles_for
from remask_build import BuildReport, Profiles, compile_bundle, compile_pieces


def compile_without_a_gpu(
    trt: Any, bundle: Bundle, profiles: Profiles, path: Path, whole: bool = False
) -> BuildReport:
    def for_ada(config: Any) -> None:  # the oldest target that has FP8
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM89, 0)

    compile_ = compile_bundle if whole else compile_pieces
    return compile_(trt, bundle, profiles, path, configure=for_ada)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="sdar-1.7b")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--layers", type=int, default=0, help="only the first so many")
    parser.add_argument("--whole", action="store_true", help="one engine, with attention in it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        bundle = write_random_bundle(
            scratch, arguments.shape, arguments.precision, arguments.layers
        )
        limits = Limits(min(8192, bundle.architecture.max_positions), 32, 0, 0, 1)
        profiles = profiles_for(limits.for_runtime(bundle, GPU.token_budget))
        began = time.perf_counter()
        trt = importlib.import_module("tensorrt_rtx")
        report = compile_without_a_gpu(trt, bundle, profiles, scratch / "engine", arguments.whole)
        seconds, size = time.perf_counter() - began, (scratch / "engine").stat().st_size
    print(f"{profiles}\n{size / 1e9:.2f} GB in {seconds:.0f} s: {report}")


if __name__ == "__main__":
    main()
