"""Each matrix product and attention of a CPU pass, as a share of this machine's measured peaks.

A product's time includes its norm, its quantisation and its activation.
"""

import argparse
import math
import re
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cffi
import numpy as np

from remask.config import CPU
from remask.engine.latency import dummy_batch, dummy_pass
from remask.engine.limits import Limits
from remask.loading.models import DEFAULT_MODEL, prepare_bundle
from remask.program import ops
from remask.runtimes.hardware import lazy_zeros, usable_cores
from remask.runtimes.native import library
from remask.runtimes.native.runtime import NativeRuntime
from remask_client import Request

_BYTES_A_THREAD, _ROUNDS = 1 << 29, 10_000_000

Peaks = Callable[[], tuple[float, float]]


def peak_meter(threads: int) -> Peaks:
    """A function that measures integer operations and bytes a second, with all threads at work."""
    ffi = cffi.FFI()
    ffi.cdef("int32_t integer_work(int64_t, int64_t *); int32_t memory_work(void *, int64_t);")
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("peaks.c"), f"{folder}/peaks.so"
        flags = "-shared", f"-I{Path(library.__file__).parent}", "-o", built
        subprocess.run([*library.compiler(), *flags, source], check=True)
        work, count = ffi.dlopen(built), ffi.new("int64_t *")
    memory = lazy_zeros((threads, _BYTES_A_THREAD), np.uint8, huge_pages=True)
    memory[:] = 1

    def shortest(task: Callable[[int], object]) -> float:
        times = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(3):
                began = time.perf_counter()
                list(pool.map(task, range(threads)))
                times.append(time.perf_counter() - began)
        return min(times)

    def read(thread: int) -> None:
        work.memory_work(ffi.from_buffer(memory[thread]), _BYTES_A_THREAD)

    def measure() -> tuple[float, float]:
        computing = shortest(lambda _: work.integer_work(_ROUNDS, count))
        return threads * count[0] / computing, memory.nbytes / shortest(read)

    return measure


def report(runtime: NativeRuntime, count: int, context: int, peaks: Peaks) -> None:
    """A pass of over 32 positions is a prefill chunk, with one row of logits.

    The peaks are measured after each pass, since a virtual machine's change within seconds.
    """
    step, lowered = dummy_pass(context, count, Request(prompt=[0])), runtime.lowered
    step.logit_indices = range(count) if count <= 32 else [count - 1]
    batch, rounds, measured = dummy_batch(runtime, step), [], []
    for _ in range(9 if count <= 32 else 3):
        rounds.append(lowered.record_seconds())
        runtime.run(batch)
        measured.append(peaks())
    best = np.median(measured, axis=0)
    totals = defaultdict[str, np.ndarray](lambda: np.zeros(3))
    for op, seconds in zip(lowered.origins, np.median(rounds, axis=0), strict=True):
        name, operations, read = "other", 0.0, 0.0
        if isinstance(op, ops.Linear):
            name = re.sub(r"layers\.\d+\.", "", op.name).replace("embedding", "head")
            rows = len(step.logit_indices) if op.out.per_row else count
            operations, read = 2 * rows * math.prod(op.shape), lowered.matrix_bytes(op)
        elif isinstance(op, ops.Attention):
            name, read = "attention", step.end * lowered.slot_bytes(op)
            operations = 4 * count * (context + count / 2) * op.out.width
        for key in (name, "all"):
            totals[key] += seconds, operations, read
    for name, (seconds, operations, read) in sorted(totals.items(), key=lambda x: x[0] == "all"):
        shares = f"{operations / seconds / best[0]:.0%} | {read / seconds / best[1]:.0%}"
        print(f"| {count} after {context} | {name} | {1e3 * seconds:.1f} | {shares} |")
    print(f"| | the peaks | | {best[0] / 1e9:.0f} GOP/s | {best[1] / 1e9:.0f} GB/s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id, a folder or a bundle")
    parser.add_argument("--precision", default="int8")
    usual = ["1:100", "8:100", "8:2000", "256:1000"]
    parser.add_argument("--passes", nargs="+", default=usual, metavar="POSITIONS:CONTEXT")
    arguments = parser.parse_args()
    passes = [[int(n) for n in each.split(":")] for each in arguments.passes]
    bundle = prepare_bundle(arguments.model, precision=arguments.precision)
    limits = Limits.plan(bundle, max_context=max(map(sum, passes)), max_batch=1, kv_cache_mb=600)
    runtime = NativeRuntime(bundle, limits.for_runtime(bundle, CPU.token_budget), usable_cores())
    runtime.clear_pages(range(runtime.limits.pages))  # so that each page has memory of its own
    peaks = peak_meter(usable_cores())
    print("| Positions | Operator | ms | Of the integer peak | Of the bandwidth |")
    print("|---" * 5 + "|")
    for count, context in passes:
        report(runtime, count, context, peaks)


if __name__ == "__main__":
    main()
