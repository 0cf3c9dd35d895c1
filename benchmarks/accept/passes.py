"""Milliseconds a step against the bandwidth limit, and one stream's step by kernel."""

import argparse
import statistics
import time
from itertools import product
from typing import Any

import numpy as np
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu import add_flags, floor_seconds, measure_bandwidth, set_up
from remask.engine.cache.manager import pages_for
from remask.engine.latency import dummy_pass
from remask.forward import ForwardBatch
from remask.loading.setup import Setup
from remask.runtimes.base import Runtime
from remask_client import Request

_BLOCK = 32  # positions in Nemotron's drafting and verifying passes
_TARGET = 1.2  # times the bandwidth limit, for one stream
_TOP_P = 0.95
_PROFILED_STEPS, _LISTED_KERNELS = 3, 20


def decoding_batch(
    streams: int, positions: int, context: int, top_p: float = 1, groups: int = 1
) -> ForwardBatch:
    """Each stream has pages of its own, and samples at a temperature."""
    step = dummy_pass(context, positions, Request(prompt=[0], temperature=0.75, top_p=top_p))
    pages = groups * pages_for(step.end)
    tables = [range(first, first + pages) for first in range(0, streams * pages, pages)]
    batch = ForwardBatch.of([step] * streams, tables, groups)
    batch.input_ids[:] = np.arange(streams * positions) % 256  # for other experts
    return batch


def time_step(runtime: Runtime, batch: ForwardBatch, rounds: int) -> tuple[float, float]:
    """The median seconds of a whole step, and of the host's packing and queueing within it."""
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        logits = runtime.run(batch)
        queued = time.perf_counter()
        results = runtime.sample(logits, batch.samplings)
        times.append((time.perf_counter() - began, queued - began))
        if not all(result.is_finite for result in results):
            raise ArithmeticError("the logits are NaN or infinite, so their time means nothing")
    whole, queueing = map(statistics.median, zip(*times, strict=True))
    return whole, queueing


def print_profile(runtime: Any, batch: ForwardBatch) -> None:
    """The profiler sees the kernels inside a CUDA graph. On a CPU it lists PyTorch's operators."""
    is_cuda = runtime.device.torch.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU]) as trace:
        time_step(runtime, batch, _PROFILED_STEPS)
    rows = []
    for event in trace.key_averages():
        if event.device_type == (DeviceType.CUDA if is_cuda else DeviceType.CPU):
            microseconds = event.self_device_time_total if is_cuda else event.self_cpu_time_total
            rows.append(
                (microseconds / 1e3 / _PROFILED_STEPS, event.count / _PROFILED_STEPS, event.key)
            )
    if not rows:
        print("The profiler saw no kernel: this machine may not allow CUPTI.")
        return
    total = sum(row[0] for row in rows), sum(row[1] for row in rows), "All kernels"
    print("| Kernel | Launches a step | ms a step | Share |\n|---|---|---|---|")
    for ms, launches, name in [total, *sorted(rows, reverse=True)[:_LISTED_KERNELS]]:
        print(f"| {name:.70} | {launches:.0f} | {ms:.3f} | {ms / total[0]:.0%} |")


def describe(setup: Setup) -> str:
    mode = "batch-invariant" if setup.limits.batch_invariant else "not batch-invariant"
    layers = setup.bundle.architecture.layers
    return f"{setup.bundle.family} with {layers} layers, {setup.choice}, {mode}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32, 64, 256])
    parser.add_argument("--positions", type=int, nargs="+", default=[1, 4, 16, _BLOCK, 256])
    parser.add_argument("--context", type=int, default=1024, help="cached tokens of each stream")
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()
    context = arguments.context
    bandwidth = arguments.bandwidth or measure_bandwidth(arguments.device)
    longest = context + max(*arguments.positions, _BLOCK)
    setup = set_up(arguments, drafter=False, max_context=longest)
    limits, groups, ratios = setup.runtime.limits, len(setup.bundle.program().layout.windows), {}
    print(f"{describe(setup)}, with {context} cached tokens a stream")
    source = "given" if arguments.bandwidth else "measured"
    print(
        f"The limit reads the weights and the KV cache once, at the {source} {bandwidth:.0f} GB/s\n"
    )
    print(
        "| Streams | Positions | top_p | ms a step | Of that, the host | Limit, ms | Times that |"
    )
    print("|---" * 7 + "|")
    first_rows = [(1, _BLOCK, 1), (1, _BLOCK, _TOP_P)]
    for row in dict.fromkeys([*first_rows, *product(arguments.streams, arguments.positions, [1])]):
        streams, positions, top_p = row
        pages = streams * groups * pages_for(context + positions)
        if streams * positions <= limits.token_budget and pages <= limits.pages:
            batch = decoding_batch(streams, positions, context, top_p, groups)
            whole, host = time_step(setup.runtime, batch, arguments.rounds)
            floor = floor_seconds(setup, streams * context, bandwidth, streams * positions)
            ratios[row] = whole / floor
            numbers = 1e3 * whole, 1e3 * host, 1e3 * floor, ratios[row]
            cells = " | ".join(f"{number:.2f}" for number in numbers)
            print(f"| {streams} | {positions} | {top_p} | {cells} |")
    print(f"\nLeft out: steps over {limits.token_budget} positions, or over the KV cache.")
    ratio = ratios[first_rows[0]]
    verdict = "meets" if ratio <= _TARGET else "MISSES"
    print(
        f"One stream's step of {_BLOCK} positions {verdict} the target of {_TARGET}: {ratio:.2f}.\n"
    )
    print_profile(setup.runtime, decoding_batch(1, _BLOCK, context, groups=groups))


if __name__ == "__main__":
    main()
