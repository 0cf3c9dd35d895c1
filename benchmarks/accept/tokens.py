"""Tokens/s through the engine, on the real runtime.

Random weights accept almost no drafts. So for a model that drafts with its own mask token, the
acceptance is scripted: every kernel runs, and then the step overwrites the tokens that it drew.
"""

import argparse
import time
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from benchmarks.accept.passes import describe
from benchmarks.gpu import add_flags, answer_together, request_for, set_up
from remask import Engine
from remask.engine.latency import LatencyModel
from remask.loading.setup import Setup
from remask.runtimes.kernels.arguments import RowInputs, StepInputs
from remask_client import Reply

# Nemotron-8B gave 6.0 tokens a pass in an independent rerun. A draft takes two passes.
_TOKENS_A_DRAFT = 12
_WRONG_TOKEN = _TOKENS_A_DRAFT


def script_acceptance(runtime: Any) -> None:
    """Make the token at position p be p % 12, and have drafts get every twelfth token wrong.

    This happens inside the step's graph, since the device may act on a token before the host has
    seen it.
    """
    # By gate and position. A verifying row predicts the next token, and a mask predicts its own.
    places = np.arange(_TOKENS_A_DRAFT, dtype=np.float32)
    verified, drafted = (places + 1) % _TOKENS_A_DRAFT, np.where(places, places, _WRONG_TOKEN)
    with runtime.device.active():
        script = runtime.device.upload(np.stack([verified, drafted], dtype=np.float32))
    kernels, after_pass = runtime._kernels, runtime.after_pass
    step: StepInputs

    def keep_inputs(inputs: StepInputs, features: Tensor) -> None:
        nonlocal step
        step = inputs
        after_pass(inputs, features)

    def sampling(logits: Tensor, by_row: RowInputs, heap: Tensor, table: Tensor) -> None:
        kernels.sampling(logits, by_row, heap, table)
        at = step.by_position
        table[:, 0] = script[at.gate, at.positions % _TOKENS_A_DRAFT][by_row.logit_indices]

    runtime.after_pass, runtime._kernels = keep_inputs, kernels._replace(sampling=sampling)
    runtime.capture_graphs()


def check_scripted(reply: Reply) -> None:
    """Otherwise the figures would not be those of the acceptance that their label names."""
    ids = reply.token_ids
    if any(later != (token + 1) % _TOKENS_A_DRAFT for token, later in pairwise(ids)):
        raise RuntimeError(f"an answer does not follow the script: {ids}")
    # The prompt's pass comes first, and the first and last drafts may be short.
    if reply.passes > 1 + 2 * (len(ids) // _TOKENS_A_DRAFT + 2):
        raise RuntimeError(
            f"right drafts were rejected: {len(ids)} tokens took {reply.passes} passes"
        )


def time_answers(
    setup: Setup, arguments: argparse.Namespace, strategy: str, acceptance: str
) -> list[Reply]:
    """Prints a row for each number of streams. The time includes the prompts' prefill."""
    latency = LatencyModel.measure(setup.runtime, setup.bundle.architecture)
    all_replies = []
    with Engine(setup.bundle, setup.limits, setup.runtime, latency) as engine:
        engine.generate(strategy=strategy, max_tokens=2, **request_for(engine, 0))
        options: dict[str, Any] = {"strategy": strategy, "max_tokens": arguments.max_tokens}
        for count in arguments.streams:
            first_step, began = engine.stats()["steps"], time.perf_counter()
            replies, rates = answer_together(engine, count, **options)
            step = (time.perf_counter() - began) / (engine.stats()["steps"] - first_step)
            print(f"| {strategy} | {acceptance} | {count} | {1e3 * step:.2f} | {rates} |")
            all_replies += replies
    return all_replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32, 128])
    parser.add_argument("--max-tokens", type=int, default=512)
    arguments = parser.parse_args()
    setup = set_up(arguments, drafter=False, max_context=arguments.max_tokens + 512)
    decoding = setup.bundle.decoding
    print(f"{describe(setup)}\n")
    print("| Strategy | Acceptance | Streams | ms a step | Tokens a pass | Tokens/s |")
    print("|---" * 6 + "|")
    if decoding.mask_id is None or "self_speculation" not in decoding.strategies:
        time_answers(setup, arguments, decoding.strategies[0], "these weights' own")
        return
    time_answers(setup, arguments, "autoregressive", "no drafts")
    script_acceptance(setup.runtime)
    for reply in time_answers(setup, arguments, "self_speculation", "scripted"):
        check_scripted(reply)
    print(
        f"\nScripted acceptance: the times are measured, but {_TOKENS_A_DRAFT / 2:g} tokens a pass "
        "are dictated. Real weights accept more or fewer, depending on the text."
    )


if __name__ == "__main__":
    main()
