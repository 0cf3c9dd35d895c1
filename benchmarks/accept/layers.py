"""Whole passes through two layers of a published shape, against the reference kernels.

The reference multiplies in fp32, so this checks cuBLAS's and our FP8 products too. The runtime
under test has its KV cache in the last pages of a large pool, where 32-bit offsets would overflow.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.random_checkpoint import SHAPES, write_random_bundle
from remask.bundle.bundle import Bundle
from remask.config import GPU
from remask.engine.cache.manager import pages_for
from remask.engine.latency import dummy_pass
from remask.forward import ForwardBatch, block_layout
from remask.loading.devices import gpus_for, open_device
from remask.program.caches import PAGE_SIZE
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.hardware import FP8_CAPABILITY, Gpu
from remask.runtimes.kernels import reference_kernels
from remask_client import Request

# The new positions of each stream, step by step. Most steps have an odd number of rows.
_STEPS = [[601], [1], [3], [32], [1, 64, 66], [5, 7, 5], [1] * 33, [31] * 33]
_STREAMS = max(map(len, _STEPS))
_PAGES_A_STREAM = pages_for(sum(map(max, _STEPS)))
_PAGES = _STREAMS * _PAGES_A_STREAM

# For the norm of a row's error, over the norm of the row. Unrelated logits give 1.4. In FP8, a
# difference in a last bit can move an activation to the next code, which is 6 to 12% away.
# On a CPU, an error of 0.3% in attention's output gave up to 0.017 in bf16 and 0.14 in FP8.
_TOLERANCES = {"bf16": 0.05, "fp8": 0.25}


def run_steps(runtime: TorchRuntime, vocab: int) -> Tensor:
    """The logits of all steps. Causal text and blocks take turns, in the pool's last pages."""
    groups = len(runtime.layout.windows)
    pages = range(runtime.limits.pages)[::-1][: _PAGES * groups]
    runtime.clear_pages(pages)
    chance, contexts, found = np.random.default_rng(0), [0] * _STREAMS, []
    for number, counts in enumerate(_STEPS):
        passes = []
        for stream, count in enumerate(counts):
            passes.append(dummy_pass(contexts[stream], count, Request(prompt=[0], temperature=0)))
            passes[-1].ids = chance.integers(vocab, size=count).tolist()
            if number % 2:
                passes[-1].layout = block_layout(count)
            contexts[stream] += count
        tables = [pages[first::_STREAMS] for first in range(len(counts))]
        batch = ForwardBatch.of(passes, tables, groups)
        logits = runtime.run(batch)
        results = runtime.sample(logits, batch.samplings)
        with runtime.device.active():
            found.append(logits.to("cpu", torch.float32, copy=True))
        if not (found[-1].isfinite().all() and all(result.is_finite for result in results)):
            raise ArithmeticError(f"step {number} has logits that are NaN or infinite")
        tokens = [t for result, n in zip(results, counts, strict=True) for t in result.tokens(n)]
        if not torch.equal(found[-1][range(len(tokens)), tokens], found[-1].amax(-1)):
            raise ArithmeticError(f"step {number} has a greedy token without the highest logit")
    return torch.cat(found)


def limits_of(bundle: Bundle, batch_invariant: bool, pages: int = 0) -> RuntimeLimits:
    pages = max(pages, _PAGES * len(bundle.architecture.program.layout.windows))
    slots, budget = _PAGES_A_STREAM * PAGE_SIZE, GPU.token_budget
    return RuntimeLimits(pages, slots, _STREAMS, budget, slots, batch_invariant=batch_invariant)


def reference_logits(bundle: Bundle, gpu: Gpu | None) -> Tensor:
    """In the batch-invariant mode every product goes to a kernel, and so here to its reference."""
    device: Any = copy.copy(open_device(gpu))
    device.kernels, device.has_fp8_products = reference_kernels, False
    runtime = TorchRuntime(bundle, limits_of(bundle, batch_invariant=True), device)
    return run_steps(runtime, bundle.architecture.vocab)


def check(bundle: Bundle, gpu: Gpu | None, expected: Tensor, batch_invariant: bool) -> bool:
    """Prints a row of the table for each comparison, and says whether all of them passed."""
    a, precision, device = bundle.architecture, bundle.recipe.precision, open_device(gpu)
    pages = device.free_memory() // 2 // (2 * a.program.layout.values_a_page)
    runtime = TorchRuntime(bundle, limits_of(bundle, batch_invariant, pages), device)
    launched = run_steps(runtime, a.vocab)
    graphs = runtime.capture_graphs()
    replayed = run_steps(runtime, a.vocab)
    # Graphs pad a step, which must not change a bit where our kernels promise batch invariance.
    is_exact = batch_invariant and runtime.kernels == "triton"
    tolerance, has_passed = _TOLERANCES[precision], True
    for title, found, wanted, limit in (
        ("launches against the references", launched, expected, tolerance),
        (f"{graphs} graphs against launches", replayed, launched, 0 if is_exact else tolerance),
    ):
        errors = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)
        median, worst = float(errors.median()), float(errors.max())
        # A near tie in a router sends a few rows to another expert, which is no fault.
        is_close = (median if a.experts and limit else worst) <= limit
        mode, verdict = "yes" if batch_invariant else "no", "passed" if is_close else "FAILED"
        print(
            f"| {precision} | {mode} | {title} | {median:.4f} | {worst:.4f} | {limit} | {verdict} |"
        )
        has_passed &= is_close
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="nemotron-8b")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    gpu, has_passed = next(iter(gpus_for(arguments.device)), None), True
    print(f"{arguments.shape}: relative errors of {sum(map(sum, _STEPS))} rows of logits\n")
    print("| Precision | Batch-invariant | Comparison | Median | Worst | Limit | Result |")
    print("|---" * 7 + "|")
    for precision in ["bf16"] if gpu and gpu.capability < FP8_CAPABILITY else _TOLERANCES:
        with tempfile.TemporaryDirectory() as scratch:
            bundle = write_random_bundle(Path(scratch), arguments.shape, precision, layers=2)
            expected = reference_logits(bundle, gpu)
            for batch_invariant in (True, False):
                try:
                    has_passed &= check(bundle, gpu, expected, batch_invariant)
                except ArithmeticError as error:
                    print(f"FAILED in {precision}, with {batch_invariant=}: {error}")
                    has_passed = False
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
