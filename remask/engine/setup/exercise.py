"""Puts a runtime through its work: on the model's own text, and at its largest shapes."""

from collections.abc import Sequence
from dataclasses import replace

from remask.decoding.passes import causal_pass
from remask.decoding.predictions import Sampler
from remask.engine.batching import pack
from remask.engine.costs import Costs
from remask.engine.engine import Engine
from remask.engine.limits import Limits
from remask.runtimes.base import NARROW, Runtime
from remask_client import ContextLengthExceeded, Reply, Request
from remask_export import Bundle

ROWS = 4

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
    bundle: Bundle, limits: Limits, runtime: Runtime, tasks: Sequence[str] = TASKS
) -> None:
    """Have the model answer some tasks at once, by its default strategy."""
    # Costs as on a GPU, so that passes are wide and shared wherever this runs.
    costs = Costs({1: 1.0, 256: 2.0}, runtime.extent.positions)
    patient = replace(limits, prefix_cache_mb=0, max_wait=float("inf"))
    with Engine(bundle, patient, runtime, costs) as engine:
        streams = []
        for seed, task in enumerate(tasks):
            chat = {"messages": [{"role": "user", "content": task}]}
            options = {"max_tokens": 64, "temperature": 0.7 * (seed % 2), "seed": seed}
            try:
                streams.append(
                    engine.stream(
                        **options, **(chat if engine.codec.can_chat else {"prompt": task})
                    )
                )
            except ContextLengthExceeded:
                streams.append(engine.stream([seed], **options))
        for stream in streams:
            Reply.join(stream)


def warm_up(runtime: Runtime) -> None:
    """Run the largest batches with the dearest sampling, so that memory runs out now or never."""
    extent = runtime.extent
    sampler = Sampler(Request(prompt=[0], temperature=1, top_p=0.5, top_logprobs=20), 0)
    narrow = min(NARROW, max(extent.positions // extent.rows, 1))
    for rows, new in ((min(extent.rows, extent.positions), narrow), (1, extent.widest)):
        reads = min(new, extent.positions)
        batch = pack(0, [causal_pass(extent.capacity - new, [0] * new, [0] * reads)] * rows)
        batch.positions[:] = 0
        question = sampler.ask([], [], range(reads), hints=1)._replace(entropy=True)
        runtime.predict(runtime.run(batch), [question] * rows)
    for row in range(extent.rows):
        runtime.clear(row)
