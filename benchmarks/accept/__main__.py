"""Checks and then times the GPU path: on random weights, and on real ones if they can be had."""

import argparse
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.accept.goldens import GOLDENS
from benchmarks.accept.runner import Part, Runner
from benchmarks.random_checkpoint import PRECISIONS, SHAPES
from remask.bundle.bundle import Bundle
from remask.errors import ModelError
from remask.loading.devices import gpus_for

PARTS = ("kernels", "goldens", "layers", "passes", "tokens", "seeds", "ranks", "tensorrt", "real")
_USERS_OF_THE_BUNDLE = {"passes", "tokens", "seeds", "ranks", "tensorrt"}

# Each module's sizes: in a whole run, and with --quick.
_SIZES = {
    "kernels": ("--seeds 6", "--seeds 1"),
    "passes": ("", "--streams 1 8 --positions 1 32 --context 8 --rounds 2"),
    "tokens": ("", "--streams 1 3 --max-tokens 48"),
    "seeds": ("--crowds 8 40 --max-tokens 64", "--seeds 1 --crowds 2 --max-tokens 3"),
}


class Plan:
    """The parts that the command line asks for."""

    def __init__(self, arguments: argparse.Namespace, bundle: Path) -> None:
        self._arguments, self._bundle = arguments, bundle
        self.wanted = set(arguments.only or PARTS)

    def first_checks(self) -> list[Part]:
        """They time nothing and mostly wait for the compiler, so they can run at once."""
        arguments, parts = self._arguments, []
        if "kernels" in self.wanted:
            parts.append(self._part("Kernels against their references", "kernels"))
        if self.wanted & _USERS_OF_THE_BUNDLE and not Bundle.is_at(self._bundle):
            command = ["-m", "benchmarks.random_checkpoint", str(self._bundle)]
            command += [f"--shape={arguments.shape}", f"--precision={arguments.precision}"]
            command += [f"--layers={arguments.layers}"]
            parts.append(Part("Random weights", command, arguments.timeout))
        if "goldens" in self.wanted:
            families = sorted(path.parent.name for path in GOLDENS.glob("*/golden.json"))
            for family in ["sdar"] if arguments.quick else families:
                parts.append(self._part(f"Goldens of {family}", "goldens", f"--only={family}"))
        return parts

    def on_torch(self) -> list[Part]:
        flags = f"--model={self._bundle}", "--runtime=torch"
        by_name = {
            "layers": [self._part("Two layers", "layers", f"--shape={self._arguments.shape}")],
            "passes": [self._part("Milliseconds a step", "passes", *flags)],
            "tokens": [self._part("Tokens a second", "tokens", *flags)],
            "seeds": [
                self._part(f"Seeds with {mode}", "seeds", *flags, mode)
                for mode in ("--batch-invariant", "--no-batch-invariant")
            ],
        }
        return [part for name, parts in by_name.items() if name in self.wanted for part in parts]

    def on_two_gpus(self) -> list[Part]:
        size = "--tensor-parallel-size=2"
        only = ["--only=sdar"] * self._arguments.quick
        parts = [
            self._part("Goldens on two GPUs", "goldens", size, *only),
            self._part("Tokens a second on two GPUs", "tokens", f"--model={self._bundle}", size),
            self._part("Seeds on two GPUs", "seeds", f"--model={self._bundle}", size),
        ]
        return [Part(part.title, part.arguments) for part in parts]

    def on_tensorrt(self) -> list[Part]:
        """With no timeout, since they build engines."""
        flags = f"--model={self._bundle}", "--runtime=tensorrt", "--no-batch-invariant"
        parts = [
            self._part("Goldens on TensorRT", "goldens", "--runtime=tensorrt"),
            self._part("Milliseconds a step on TensorRT", "passes", *flags),
            self._part("Tokens a second on TensorRT", "tokens", *flags),
            self._part("Seeds on TensorRT", "seeds", *flags),
        ]
        return [Part(part.title, part.arguments) for part in parts]

    def on_real_weights(self) -> list[Part]:
        flag = f"--model={self._arguments.model}"
        parts = [
            Part("Streams of real weights", ["-m", "benchmarks.gpu", flag]),
            Part("Seeds with real weights", ["-m", "benchmarks.accept.seeds", flag]),
            Part("FP8 against bf16", ["-m", "benchmarks.precision", flag]),
            Part("Beside vLLM and SGLang", ["-m", "benchmarks.accept.peers", flag]),
        ]
        if find_spec("pytest") and find_spec("pytriton"):
            tests = ["-m", "pytest", "-q", "-k", "real_gpu or published"]
            parts.append(Part("Through Triton", tests))
        return parts

    def _part(self, title: str, module: str, *flags: str) -> Part:
        whole, quick = _SIZES.get(module, ("", ""))
        sizes = (quick if self._arguments.quick else whole).split()
        command = ["-m", f"benchmarks.accept.{module}", *flags, *sizes]
        return Part(title, command, self._arguments.timeout)


def can_get(model: str) -> bool:
    if Path(model).exists():
        return True
    ask = "import sys, huggingface_hub as hub; hub.model_info(sys.argv[1], timeout=10)"
    return not subprocess.run([sys.executable, "-c", ask, model], capture_output=True).returncode


def check_kept_bundle(arguments: argparse.Namespace) -> None:
    """A bundle from an earlier run must be what the other flags ask for."""
    bundle = Bundle.open(arguments.bundle, verify=False)
    kept = {
        "shape": Path(bundle.recipe.origin.model).name,
        "layers": bundle.architecture.layers,
        "precision": bundle.recipe.precision,
    }
    for flag, value in kept.items():
        if (asked := getattr(arguments, flag)) and asked != value:
            raise ModelError(f"{bundle.path} has {flag} {value}, not {asked}: name a new folder")
    if kept["shape"] in SHAPES:
        arguments.shape = kept["shape"]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accept", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, metavar="PART", help=f"of {', '.join(PARTS)}")
    add("--results", type=Path, default=Path("accept-gpu.md"), help="written after each part")
    add("--bundle", type=Path, help="a folder that keeps the random weights, or has a bundle")
    add("--shape", choices=SHAPES, help="of the random weights (default: nemotron-8b)")
    add("--layers", type=int, default=0, help="of the random weights (default: all)")
    add("--precision", choices=PRECISIONS, help="of the random weights (default: the fastest)")
    add("--model", default="nvidia/Nemotron-Labs-Diffusion-8B", help="real weights")
    add("--timeout", type=float, default=300, help="seconds for a part on `torch` (default: 300)")
    add("--quick", action="store_true", help="the smallest sizes, to see that each part runs")
    return parser


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    if arguments.layers < 0:
        parser.error("--layers can't be negative")
    if "tensorrt" in (arguments.only or ()) and not find_spec("tensorrt"):
        parser.error("--only names tensorrt, which is not installed")
    if "real" in (arguments.only or ()) and not can_get(arguments.model):
        parser.error(f"--only names real, but {arguments.model} can't be downloaded")
    if not (gpus := gpus_for(None)):
        sys.exit("accept-gpu needs an NVIDIA GPU, and the driver shows none")
    try:
        if arguments.bundle and Bundle.is_at(arguments.bundle):
            check_kept_bundle(arguments)
        runner = Runner(gpus[0].name, arguments.results)
    except (ModelError, OSError) as error:
        sys.exit(str(error))
    arguments.shape = arguments.shape or "nemotron-8b"
    arguments.precision = arguments.precision or gpus[0].best_precision

    with tempfile.TemporaryDirectory() as scratch:
        plan = Plan(arguments, (arguments.bundle or Path(scratch, "bundle")).absolute())
        if not find_spec("tensorrt"):
            plan.wanted.discard("tensorrt")
            runner.skip("TensorRT was not run, since it is not installed.")
        if len(gpus) < 2 and "ranks" in plan.wanted:
            plan.wanted.remove("ranks")
            runner.skip("Tensor parallelism was not run, since there is only one GPU.")
        runner.run_together(plan.first_checks(), REMASK_HOME=scratch)
        runner.run_in_turn(plan.on_torch(), REMASK_HOME=scratch)
        if "ranks" in plan.wanted:
            runner.run_in_turn(plan.on_two_gpus(), REMASK_HOME=scratch)
        if "tensorrt" in plan.wanted:
            runner.run_in_turn(plan.on_tensorrt(), REMASK_HOME=scratch)
    if "real" in plan.wanted:
        if can_get(arguments.model):
            runner.run_in_turn(plan.on_real_weights(), REMASK_TEST_MODEL=arguments.model)
        else:
            runner.skip(f"Real weights were not run, since {arguments.model} can't be downloaded.")
    print(f"\n{runner.summary()}\nThe results are in {arguments.results}")
    if runner.failures:
        sys.exit(f"Failed: {'; '.join(runner.failures)}")


if __name__ == "__main__":
    main()
