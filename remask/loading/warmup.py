"""Runs a runtime on the model's own text, and at its largest shapes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from remask.bundle.bundle import Bundle
from remask.engine.core import EngineCore
from remask.engine.draft_model import DraftSetup
from remask.engine.latency import LatencyModel, dummy_batch, dummy_pass
from remask.engine.limits import Limits
from remask.forward import MAX_DRAFT_WIDTH
from remask.runtimes.base import Runtime
from remask_client import ContextLengthExceeded, Reply, Request

SEQUENCES = 4

TASKS = (
    "Explain why the seasons change, for a child of ten.",
    "Write a Python function that merges overlapping intervals.",
    "A tank holds 840 litres and drains at 35 litres a minute. When is it a quarter full?",
    "Return a JSON object with the name, capital and population of three countries.",
    "请用三句话介绍一下长城。",
    "Traduis en français : the meeting has moved to Thursday at 9:30.",
    "Fix this query:\n```sql\nSELECT name, COUNT(*) FROM users WHERE COUNT(*) > 1;\n```",
    "Summarise these notes.\n"
    + "".join(f"- Day {n}: {7 * n} orders, {n % 3} late.\n" for n in range(12)),
)


def exercise(
    bundle: Bundle,
    limits: Limits,
    runtime: Runtime,
    tasks: Sequence[str] = TASKS,
    max_tokens: int = 64,
    strategies: Sequence[str | None] = (None,),
) -> list[list[int]]:
    """Have the model answer some tasks at once, taking `strategies` in turn. Returns the texts."""
    with _patient_engine(bundle, limits, runtime) as engine:
        return _answer(engine, tasks, strategies, max_tokens=max_tokens)


def tokens_a_pass(bundle: Bundle, limits: Limits, runtime: Runtime, drafter: DraftSetup) -> float:
    """With a drafter's drafts alone. They guess the model's own answers, so any model will do."""
    lengths = dict.fromkeys(["min_tokens", "max_tokens"], min(48, limits.max_context // 2))
    with _patient_engine(bundle, limits, runtime, drafter) as engine:
        _answer(engine, TASKS, ["self_speculation"], width=8, copy_guesses=False, **lengths)
    stats = engine.stats()
    return 1 + stats["drafter_accepted_tokens"] / max(stats["drafter_drafts"], 1)


def gpu_latency() -> LatencyModel:
    """With it, drafts are long and share passes wherever they run."""
    return LatencyModel({1: 1.0, 256: 2.0})


def _patient_engine(
    bundle: Bundle, limits: Limits, runtime: Runtime, drafter: DraftSetup | None = None
) -> EngineCore:
    patient = replace(limits, prefix_cache_mb=0, max_wait=float("inf"))
    return EngineCore(bundle, patient, runtime, gpu_latency(), drafter)


def _answer(
    engine: EngineCore, tasks: Sequence[str], strategies: Sequence[str | None], **options: Any
) -> list[list[int]]:
    sequences = []
    for seed, task in enumerate(tasks):
        chat = {"messages": [{"role": "user", "content": task}]}
        given = chat if engine.tokenizer.can_chat else {"prompt": task}
        options |= {"temperature": 0.7 * (seed % 2), "seed": seed}
        options["strategy"] = strategies[seed % len(strategies)]
        try:
            sequences.append(engine.submit(Request.of(**options, **given)))
        except ContextLengthExceeded:
            sequences.append(engine.submit(Request.of(prompt=[seed], **options)))
    for sequence in sequences:
        Reply.join(sequence.mailbox.follow())
    return [sequence.tokens for sequence in sequences]


def warm_up(runtime: Runtime) -> None:
    """Run the largest batches with the costliest sampling, so that memory runs out now or never."""
    limits = runtime.limits
    request = Request(prompt=[0], temperature=1, top_p=0.5, top_logprobs=20)
    most = min(limits.sequences, limits.token_budget)
    shapes = (most, min(MAX_DRAFT_WIDTH, limits.token_budget // most)), (1, limits.widest_pass)
    for sequences, width in shapes:
        step = dummy_pass(limits.slots - width, width, request)
        batch = dummy_batch(runtime, step, sequences)
        batch.positions[:] = 0
        runtime.sample(runtime.run(batch), batch.samplings)
    runtime.clear_pages(range(batch.block_tables.max() + 1))
