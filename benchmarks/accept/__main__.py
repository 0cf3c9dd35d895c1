"""Checks and times the GPU path: on random weights, and on real ones if they can be had.

Each part has a process of its own, so that it gets the GPU's whole memory and a fault ends only it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.random_checkpoint import SHAPES, write_random_bundle
from remask.loading.devices import gpus_for
from remask_export import ModelError

Part = tuple[str, list[str]]  # its title, and the arguments of Python


def offline_parts(bundle: Path, shape: str, runtimes: list[str]) -> list[Part]:
    parts = [("Kernels against their references", ["-m", "benchmarks.accept.kernels"])]
    for runtime in runtimes:
        flags = [f"--model={bundle}", f"--runtime={runtime}"]
        parts += [
            (f"Goldens on {runtime}", ["-m", "benchmarks.accept.goldens", flags[1]]),
            (
                f"Passes on {runtime}",
                ["-m", "benchmarks.accept.passes", *flags, f"--shape={shape}"],
            ),
            (f"Seeds on {runtime}", ["-m", "benchmarks.accept.seeds", *flags]),
        ]
    invariant = ["-m", "benchmarks.accept.seeds", f"--model={bundle}", "--batch-invariant"]
    return [*parts, ("Seeds with --batch-invariant", invariant)]


def online_parts(model: str) -> list[Part]:
    flag = f"--model={model}"
    parts = [
        ("Streams of real weights", ["-m", "benchmarks.gpu", flag]),
        ("Seeds with real weights", ["-m", "benchmarks.accept.seeds", flag]),
        ("FP8 against bf16", ["-m", "benchmarks.precision", flag]),
        ("Beside vLLM and SGLang", ["-m", "benchmarks.accept.peers", flag]),
    ]
    if find_spec("pytest") and find_spec("pytriton"):
        parts.append(("Through Triton", ["-m", "pytest", "-q", "-k", "real_gpu or published"]))
    return parts


def can_get(model: str) -> bool:
    if Path(model).exists():
        return True
    ask = "import sys, huggingface_hub as hub; hub.model_info(sys.argv[1], timeout=10)"
    return not subprocess.run([sys.executable, "-c", ask, model], capture_output=True).returncode


def failures_of(parts: list[Part], **environment: str) -> list[str]:
    failed = []
    for title, arguments in parts:
        print(f"\n## {title}\n", flush=True)
        if subprocess.run([sys.executable, *arguments], env=os.environ | environment).returncode:
            failed.append(title)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="nemotron-8b")
    parser.add_argument("--model", default="nvidia/Nemotron-Labs-Diffusion-8B", help="real weights")
    parser.add_argument("--precision", help="of the random weights (default: the GPU's fastest)")
    arguments = parser.parse_args()
    try:
        gpu = gpus_for("cuda")[0]
    except ModelError:
        sys.exit("accept-gpu needs an NVIDIA GPU, and the driver shows none")
    runtimes = ["torch", *["tensorrt"] * bool(find_spec("tensorrt"))]
    with tempfile.TemporaryDirectory() as scratch:
        print(
            f"# {gpu.name}\n\nWriting random weights of {arguments.shape} to {scratch}", flush=True
        )
        precision = arguments.precision or gpu.best_precision
        bundle = write_random_bundle(Path(scratch), arguments.shape, precision)
        parts = offline_parts(bundle.path, arguments.shape, runtimes)
        failed = failures_of(parts, REMASK_HOME=scratch)
    if can_get(arguments.model):
        failed += failures_of(online_parts(arguments.model), REMASK_TEST_MODEL=arguments.model)
    else:
        print(f"\nReal weights were not run, since {arguments.model} can't be downloaded")
    if failed:
        sys.exit(f"\nFailed: {'; '.join(failed)}")
    print("\nEvery part passed")


if __name__ == "__main__":
    main()
