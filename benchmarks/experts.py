"""A CPU pass of a model with experts, beside a dense one with the same active weights.

Both have a few layers of a published shape, with random weights, and take turns. Each pass has new
tokens, so it reads other experts. The vocabulary is small, or the head would hide the layers.
"""

import argparse
import statistics
import tempfile
import time
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.random_checkpoint import write_random_checkpoint
from remask.bundle.bundle import Bundle
from remask.config import CPU
from remask.engine.latency import dummy_batch, dummy_pass
from remask.engine.limits import Limits
from remask.models.architecture import Architecture
from remask.runtimes.hardware import usable_cores
from remask.runtimes.native.runtime import NativeRuntime
from remask_client import Request
from remask_export.checkpoint.detect import recognise
from remask_export.exporter import export

_VOCAB = 1024


def dense_twin(a: Architecture) -> dict[str, Any]:
    """The config of a dense model with as many MLP weights as a position of `a` uses."""
    mlps = sum(prod(shape) for name, shape in a.layer_matrices.items() if name.endswith(".down"))
    active = mlps - a.program.idle_parameters // 3
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "hidden_size": a.hidden,
        "num_attention_heads": a.heads,
        "num_key_value_heads": a.kv_heads,
        "head_dim": a.head_dim,
        "intermediate_size": active // (a.layers * a.hidden),
    }


def time_passes(bundles: list[Bundle], positions: int, rounds: int) -> list[float]:
    limits, chance = Limits(256, 1, 0, 0, 1), np.random.default_rng(0)
    runtimes = [
        NativeRuntime(each, limits.for_runtime(each, CPU.token_budget), usable_cores())
        for each in bundles
    ]
    step, times = dummy_pass(0, positions, Request(prompt=[0])), [list[float]() for _ in bundles]
    for _ in range(2 * rounds):  # the first half pages the weights in
        step.ids = chance.integers(_VOCAB, size=positions).tolist()
        for runtime, own in zip(runtimes, times, strict=True):
            began = time.perf_counter()
            runtime.run(dummy_batch(runtime, step))
            own.append(time.perf_counter() - began)
    return [statistics.median(own[rounds:]) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=("llada2-mini", "qwen3-30b-a3b"), default="llada2-mini")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    arguments = parser.parse_args()
    small = {"num_hidden_layers": arguments.layers, "vocab_size": _VOCAB, "mask_token_id": 0}
    print("| Precision | Positions | ms a pass | Dense | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        sparse = write_random_checkpoint(Path(name), arguments.shape, **small)
        twin = dense_twin(recognise(sparse, sparse.name).architecture)
        dense = write_random_checkpoint(Path(name), "sdar-1.7b", **small, **twin)
        for precision in arguments.precisions:
            bundles = [
                export(each, precision=precision, output=each.with_name(f"{each.name}-{precision}"))
                for each in (sparse, dense)
            ]
            for positions, rounds in ((1, 200), (32, 10)):
                own, other = time_passes(bundles, positions, rounds)
                cells = f"{1e3 * own:.1f} | {1e3 * other:.1f} | {own / other:.2f}"
                print(f"| {precision} | {positions} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
