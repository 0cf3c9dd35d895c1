"""Milliseconds a step against the bandwidth limit, by streams and by new positions in each."""

import argparse
import statistics
import time
from itertools import product

import numpy as np

from benchmarks.gpu import add_flags, floor_seconds, set_up, time_streams
from remask.engine.kv_cache import pages_for
from remask.engine.latency import dummy_pass
from remask.forward import ForwardBatch
from remask.runtimes.base import Runtime
from remask_client import Request

# At blocks of 32. Nemotron's is from an independent rerun, and LLaDA2.1's is of its Speed preset.
_PUBLISHED_TOKENS_A_PASS = {"nemotron-8b": 6.0, "llada2-mini": 5.34}
_BLOCK = 32


def decoding_batch(streams: int, positions: int, context: int) -> ForwardBatch:
    """Each stream has pages of its own, and samples at a temperature."""
    step = dummy_pass(context, positions, Request(prompt=[0], temperature=0.75))
    pages = pages_for(step.end)
    tables = [range(first, first + pages) for first in range(0, streams * pages, pages)]
    batch = ForwardBatch.of([step] * streams, tables)
    batch.input_ids[:] = np.arange(streams * positions) % 256  # for other experts
    return batch


def time_step(runtime: Runtime, batch: ForwardBatch, rounds: int) -> tuple[float, float]:
    """The median seconds of a whole step, and of the host's packing and queueing within it."""
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        logits = runtime.run(batch)
        queued = time.perf_counter()
        runtime.sample(logits, batch.samplings)
        times.append((time.perf_counter() - began, queued - began))
    whole, queueing = map(statistics.median, zip(*times, strict=True))
    return whole, queueing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--shape", help="the model's, for its published tokens a pass")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32, 64, 256])
    parser.add_argument("--positions", type=int, nargs="+", default=[1, 4, 16, _BLOCK, 256])
    parser.add_argument("--context", type=int, default=1024, help="cached tokens of each stream")
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()
    context = arguments.context
    setup = set_up(
        arguments,
        max_batch=max(arguments.streams),
        max_context=context + max(*arguments.positions, 4 * _BLOCK),
    )
    limits, steps = setup.runtime.limits, {}
    print(f"{setup.choice}, with {context} cached tokens a stream\n")
    print("| Streams | Positions | ms a step | Of that, the host | Limit, ms | Times the limit |")
    print("|---" * 6 + "|")
    for streams, positions in product(arguments.streams, arguments.positions):
        pages = streams * pages_for(context + positions)
        if streams * positions <= limits.token_budget and pages <= limits.pages:
            batch = decoding_batch(streams, positions, context)
            whole, host = steps[streams, positions] = time_step(
                setup.runtime, batch, arguments.rounds
            )
            floor = floor_seconds(
                setup, streams * context, arguments.bandwidth, streams * positions
            )
            cells = (
                f"{each:.2f}" for each in (1e3 * whole, 1e3 * host, 1e3 * floor, whole / floor)
            )
            print(f"| {streams} | {positions} | {' | '.join(cells)} |", flush=True)
    print(f"\nLeft out: steps over {limits.token_budget} positions, or over the KV cache.")
    between = time_streams(setup, [1], 2 * _BLOCK)[0].between_steps
    print(f"Between one stream's steps the engine takes another {1e3 * between:.2f} ms.")
    if (tokens := _PUBLISHED_TOKENS_A_PASS.get(arguments.shape)) and (1, _BLOCK) in steps:
        rate = tokens / (steps[1, _BLOCK][0] + between)
        print(f"Projected, not measured: {rate:.0f} tokens/s at the published {tokens} a pass.")


if __name__ == "__main__":
    main()
