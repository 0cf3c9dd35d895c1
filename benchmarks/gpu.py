"""Whole answers on a GPU: tokens/s, tokens a pass, and a step against the bandwidth limit."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from remask import Engine
from remask.bundle.bundle import Bundle
from remask.bundle.precisions import PRECISIONS
from remask.engine.draft_model import DraftSetup
from remask.engine.latency import LatencyModel
from remask.forward import ForwardBatch
from remask.loading.devices import gpus_for, open_device
from remask.loading.selection import choose
from remask.loading.setup import Setup
from remask.logs import show_our_log
from remask.runtimes.base import AheadRuntime, Runtime
from remask.sampling import SamplingRequest, SamplingResult
from remask_client import Reply

_COPIES = 20
_SHARE_OF_MEMORY = 1 / 64  # over 1 GB on an H100, where the L2 cache has 50 MB
_TASKS = (
    "Write a Python function that finds the {}th prime, with tests.",
    "A shop sells {} boxes of 12 pens at $3 a pen, with 15% off. Work out the total, step by step.",
    "Give {} tips for learning a language, with a reason for each.",
)


class Timed:
    """A runtime that notes when each step starts and ends, and how many cached tokens it reads."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.steps: list[list[float]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)

    def run(self, batch: ForwardBatch) -> Any:
        self._queued = [1, batch.lengths.sum(), len(batch.input_ids), time.perf_counter()]
        return self._runtime.run(batch)

    def repeat(self) -> None:
        self._queued[0] += 1
        cast("AheadRuntime", self._runtime).repeat()

    def sample(self, logits: Any, requests: Sequence[SamplingRequest]) -> list[SamplingResult]:
        return self._ended(self._queued, self._runtime.sample(logits, requests))

    def sample_later(
        self, requests: Sequence[SamplingRequest]
    ) -> Callable[[], list[SamplingResult]]:
        step, wait = self._queued, cast("AheadRuntime", self._runtime).sample_later(requests)
        return lambda: self._ended(step, wait())

    def _ended(self, step: list[float], results: list[SamplingResult]) -> list[SamplingResult]:
        if self.steps:  # a step that was queued ahead starts when the one before it ends
            step[-1] = max(step[-1], self.steps[-1][-1])
        self.steps.append([*step, time.perf_counter()])
        return results


def measure_bandwidth(device_name: str) -> float:
    """GB/s of a copy within the device, counting the bytes read and the bytes written."""
    device = open_device(next(iter(gpus_for(device_name)), None))
    size, times = int(device.free_memory() * _SHARE_OF_MEMORY), []
    with device.active():
        source, target = device.zeros(size).fill_(1), device.zeros(size)
        for _ in range(2):  # the first round also raises the clocks
            began = time.perf_counter()
            for _ in range(_COPIES):
                target.copy_(source)
            device.start_download(target[:1])()
            times.append(time.perf_counter() - began)
    return 2 * size * _COPIES / min(times) / 1e9


def least_bytes(
    bundle: Bundle, cached_tokens: float, kv_cache_dtype: str = "auto", positions: int = 1
) -> float:
    """Every matrix and the live KV cache, read once. Of the embedding, only rows are read.

    Only those experts count that `positions` positions would choose at random.
    """
    a, precision = bundle.architecture, bundle.recipe.precision
    size = PRECISIONS[precision].dtype.bitwidth // 8
    chosen = 1 - (1 - a.experts.chosen / a.experts.count) ** positions if a.experts else 0
    weights = sum(
        x.size * (1 if x.itemsize == 1 else size) * (chosen if ".experts." in name else 1)
        for name, x in bundle.tensors()
        if name.startswith(("layers.", "adapter.")) and not name.endswith(".groups")
    )
    cache = cached_tokens * a.cache_values_per_token * (1 if kv_cache_dtype == "fp8" else size)
    return weights + a.vocab * a.hidden * size + cache


def floor_seconds(
    setup: Setup, cached_tokens: float, gigabytes_a_second: float, positions: int
) -> float:
    read = least_bytes(setup.bundle, cached_tokens, setup.limits.kv_cache_dtype, positions)
    return read / (gigabytes_a_second * 1e9)


def request_for(engine: Engine, index: int) -> dict[str, Any]:
    task = _TASKS[index % len(_TASKS)].format(5 + index)
    chat = {"messages": [{"role": "user", "content": task}]}
    return chat if engine.tokenizer.can_chat else {"prompt": task}


def answer_together(engine: Engine, count: int, **options: Any) -> tuple[list[Reply], str]:
    """The replies, and a table's cells for tokens a pass and tokens/s, prefill included."""
    began = time.perf_counter()
    streams = [engine.stream(**options, **request_for(engine, n)) for n in range(count)]
    replies = list(map(Reply.join, streams))
    seconds, tokens = time.perf_counter() - began, sum(r.completion_tokens for r in replies)
    return replies, f"{tokens / sum(r.passes for r in replies):.2f} | {tokens / seconds:.0f}"


def time_streams(setup: Setup, counts: Sequence[int], max_tokens: int, bandwidth: float) -> None:
    """Prints medians. A step lasts from the end of the one before, so the host's time is in it."""
    timed: Any = Timed(setup.runtime)
    latency, drafter = LatencyModel.measure(timed, setup.bundle.architecture), None
    if setup.drafter:
        own = LatencyModel.measure(setup.draft_runtime, setup.drafter.architecture)
        drafter = DraftSetup(setup.drafter, setup.draft_runtime, own)
    with Engine(setup.bundle, setup.limits, timed, latency, drafter) as engine:
        for count in counts:
            timed.steps, began = [], time.perf_counter()
            _, rates = answer_together(engine, count, max_tokens=max_tokens)
            runs, cached, positions, starts, ends = zip(*timed.steps, strict=True)
            step, between = (
                statistics.median(
                    (b - a) / n for a, b, n in zip([began, *ends], later, runs, strict=False)
                )
                for later in (ends, starts)
            )
            width = statistics.median_low(positions)
            floor = floor_seconds(setup, statistics.fmean(cached), bandwidth, width)
            times = f"{1e3 * step:.2f} | {1e3 * between:.2f} | {step / floor:.2f}"
            print(f"| {count} | {times} | {rates} |", flush=True)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a hub id, a folder or a bundle")
    parser.add_argument("--runtime")
    parser.add_argument("--precision")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch-invariant", action=argparse.BooleanOptionalAction)
    parser.add_argument("--tensor-parallel-size", type=int)
    parser.add_argument("--bandwidth", type=float, help="GB/s (default: measured)")


def loading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = "model", "runtime", "precision", "device", "batch_invariant", "tensor_parallel_size"
    return {name: getattr(arguments, name) for name in names} | {"max_wait": 3600}


def set_up(arguments: argparse.Namespace, **limits: Any) -> Setup:
    show_our_log()
    streams = max(arguments.streams)
    return choose(max_batch=streams, prefix_cache_mb=0, **loading_options(arguments), **limits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32, 256])
    parser.add_argument("--max-tokens", type=int, default=256)
    arguments = parser.parse_args()
    bandwidth = arguments.bandwidth or measure_bandwidth(arguments.device)
    setup = set_up(arguments)
    print(f"{setup.bundle.family}, {setup.choice}\n")
    print("| Streams | ms a step | Between steps | Times the limit | Tokens a pass | Tokens/s |")
    print("|---" * 6 + "|")
    time_streams(setup, arguments.streams, arguments.max_tokens, bandwidth)


if __name__ == "__main__":
    main()
