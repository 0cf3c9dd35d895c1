"""Milliseconds a pass against the memory floor, and tokens/s at 1, 8 and 32 streams.

With `--shape` and `--runtime torch` it needs no network and no install, only torch, numpy,
safetensors, tokenizers, jinja2 and onnx-ir:

    PYTHONPATH=.:export:build:client python benchmarks/gpu.py --shape nemotron-8b --runtime torch
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.random_checkpoint import SHAPES, write_random_checkpoint
from remask import Engine
from remask.engine.latency import LatencyModel
from remask.forward import ForwardBatch
from remask.loading.selection import Setup, choose
from remask.logs import show_our_log
from remask.runtimes.base import Runtime
from remask.sampling import SamplingRequest, SamplingResult
from remask_client import Reply
from remask_export import PRECISIONS

_TASKS = (
    "Write a Python function that finds the {}th prime, with tests.",
    "A shop sells {} boxes of 12 pens at $3 a pen, with 15% off. Work out the total, step by step.",
    "Give {} tips for learning a language, with a reason for each.",
)


class Timed:
    """A runtime that notes when each pass ends, and how many slots of the KV cache it read."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.name, self.limits = runtime, runtime.name, runtime.limits
        self.is_asynchronous = runtime.is_asynchronous
        self.copy_page, self.clear_pages = runtime.copy_page, runtime.clear_pages
        self.ends: list[float] = []
        self.cached: list[int] = []

    def run(self, batch: ForwardBatch) -> Any:
        self.cached.append(int(batch.lengths.sum()))
        return self._runtime.run(batch)

    def sample(self, logits: Any, requests: Sequence[SamplingRequest]) -> list[SamplingResult]:
        results = self._runtime.sample(logits, requests)
        self.ends.append(time.perf_counter())
        return results


def floor_seconds(setup: Setup, cached_tokens: float, bandwidth: float) -> float:
    """The time to read every matrix and the live cache once. PyTorch holds FP8 as bf16."""
    a, (runtime, name, _) = setup.bundle.architecture, setup.choice
    size, head = PRECISIONS[name].dtype.bitwidth / 8, a.vocab * a.hidden
    layers = a.layers * sum(outputs * inputs for outputs, inputs in a.projections.values())
    weight = 1 if (runtime, name) == ("tensorrt", "fp8") else size
    return (layers * weight + (head + cached_tokens * a.cache_values_per_token) * size) / bandwidth


def ask(engine: Engine, streams: int, max_tokens: int) -> list[Reply]:
    started = []
    for index in range(streams):
        task = _TASKS[index % len(_TASKS)].format(5 + index)
        chat = {"messages": [{"role": "user", "content": task}]}
        started.append(
            engine.stream(
                max_tokens=max_tokens, **(chat if engine.tokenizer.can_chat else {"prompt": task})
            )
        )
    return [Reply.join(stream) for stream in started]


def report(setup: Setup, arguments: argparse.Namespace) -> None:
    timed = Timed(setup.runtime)
    print(f"{setup.bundle.family}, {setup.choice}, up to {setup.limits.max_batch} sequences\n")
    print("| Streams | ms a pass | Floor, ms | Times the floor | Tokens a pass | Tokens/s |")
    print("|---|---|---|---|---|---|")
    latency = LatencyModel.measure(timed, setup.bundle.architecture)
    with Engine(setup.bundle, setup.limits, timed, latency) as engine:
        for streams in arguments.streams:
            for _ in range(2):  # shapes are captured at their second use
                ask(engine, streams, arguments.max_tokens)
            timed.ends, timed.cached = [], []
            began = time.perf_counter()
            replies = ask(engine, streams, arguments.max_tokens)
            seconds, tokens = time.perf_counter() - began, sum(r.completion_tokens for r in replies)
            # From one pass's end to the next one's, so that the host's time is in it.
            each = statistics.median(b - a for a, b in itertools.pairwise([began, *timed.ends]))
            floor = floor_seconds(setup, statistics.mean(timed.cached), arguments.bandwidth * 1e9)
            print(
                f"| {streams} | {1000 * each:.2f} | {1000 * floor:.2f} | {each / floor:.2f} "
                f"| {tokens / sum(r.passes for r in replies):.2f} | {tokens / seconds:.0f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="a hub id, a folder or a bundle")
    source.add_argument(
        "--shape", choices=SHAPES, help="random weights, whose drafts are all rejected"
    )
    parser.add_argument("--runtime")
    parser.add_argument("--precision")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--max-context", type=int)
    parser.add_argument("--bandwidth", type=float, default=3350, help="GB/s (default: H100 SXM)")
    arguments = parser.parse_args()
    show_our_log()
    names = ("runtime", "precision", "device", "max_context")
    options = {name: getattr(arguments, name) for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        model = arguments.model
        if arguments.shape:
            os.environ["REMASK_HOME"] = scratch
            model = write_random_checkpoint(Path(scratch), arguments.shape)
        report(choose(model, max_wait=3600, prefix_cache_mb=0, **options), arguments)


if __name__ == "__main__":
    main()
