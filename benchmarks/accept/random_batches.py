"""Batches with every kind of attention and of sampling, for the kernels' checks."""

from random import Random
from typing import Protocol

import numpy as np
import torch

from remask import forward
from remask.forward import ForwardBatch, ForwardPass, StateUpdate
from remask.program.caches import PAGE_SIZE
from remask.runtimes.gpu import step_inputs
from remask.runtimes.gpu.attention_plan import AttentionPlanner
from remask.runtimes.gpu.device import Device
from remask.runtimes.kernels.arguments import StepInputs
from remask.sampling import Sampler
from remask_client import Request


class Source(Protocol):
    device: Device
    chance: Random


def attention_batch(chance: Random, pages: int, only_chains: bool = False) -> ForwardBatch:
    """Text, blocks, a tree and masks, after contexts in scattered pages."""
    free, passes, tables = chance.sample(range(pages), pages), [], []
    nothing = Sampler(Request(prompt=[0]), 0).at_offsets([], [], [])
    for kind in chance.sample(range(4), chance.randint(2, 4)):
        context, count = chance.choice([0, 31, 100, chance.randrange(400)]), chance.randint(1, 64)
        layout = (
            forward.text_layout(context, chance.choice([1, count])),
            forward.text_layout(context, count, forward.BlockGrid(8, 3)),
            forward.draft_layout(1, (0,), tuple(map(chance.randrange, range(1, count)))),
            forward.draft_layout(4, (3, 0, 2), (0, 4, 1)),
        )[0 if only_chains else kind]
        passes.append(ForwardPass(context, [0] * layout.shape[1], layout, [], nothing))
        tables.append([free.pop() for _ in range(0, passes[-1].end, PAGE_SIZE)])
    return ForwardBatch.of(passes, tables)


def recurrent_batch(chance: Random) -> ForwardBatch:
    """Short chains, each with a log to replay. They use states 1 to 6."""
    nothing, passes = Sampler(Request(prompt=[0]), 0).at_offsets([], [], []), []
    for source, target in ((5, 2), (1, 6), (3, 4))[: chance.randint(1, 3)]:
        context, count = chance.choice([0, 2, 20]), chance.randint(1, 6)
        start = chance.randint(max(context - 3, 0), context)
        update = StateUpdate(source, start, target, chance.randrange(start, context + count))
        layout = forward.text_layout(context, count)
        passes.append(ForwardPass(context, [0] * count, layout, [], nothing, state_update=update))
    return ForwardBatch.of(passes, [[0]] * len(passes))


def sampling_batch(chance: Random, vocab: int) -> tuple[ForwardBatch, list[int]]:
    """Also the tokens that its penalties and masks are about, which should get high logits."""
    likely, passes = chance.sample(range(vocab), 6), []
    for _ in range(6):
        request = Request(
            prompt=[0],
            seed=chance.getrandbits(64),
            temperature=chance.choice([0, 0.3, 1, 2]),
            top_k=chance.choice([0, 0, 1, 7, 10**6]),
            top_p=chance.choice([1, 1, 0.3, 0.95]),
            min_p=chance.choice([0, 0, 0.2]),
            logit_bias=chance.choice([None, {likely[1]: -100, likely[2]: 1.5}]),
            top_logprobs=chance.choice([0, 0, 3]),
            repetition_penalty=chance.choice([1, 1.5]),
            presence_penalty=chance.choice([0, 1]),
            frequency_penalty=chance.choice([0, -0.3, 0.7]),
        )
        prompt, rows = chance.choices(range(vocab), k=chance.choice([1, 600])), chance.randint(0, 5)
        sampler = Sampler(request, len(prompt), chance.choice([None, likely[0]]))
        tokens, draft = prompt + chance.choices(likely, k=4), chance.choices(likely, k=3)
        bitmasks = [chance.choice([None, chance.randbytes(-(-vocab // 32) * 4)]) for _ in range(2)]
        sampling = sampler.at_offsets(tokens, draft, range(rows), bitmasks[:rows])
        if rows > 2 and sampler.has_penalties:
            sampling = sampling._replace(branch_histories={2: [*tokens, likely[1], likely[1]]})
        passes.append(ForwardPass(0, [0] * 5, forward.block_layout(5), range(rows), sampling))
    return ForwardBatch.of(passes, [[0]] * len(passes)), likely


def step_inputs_of(
    batch: ForwardBatch,
    source: Source,
    heads: int,
    kv_heads: int,
    vocab: int = 1,
    plan: tuple[int, ForwardBatch, int] | None = None,
    states: int = 0,
) -> StepInputs:
    """`plan` has the device's programs, the batch that the planner sees, and the padding."""
    chance = source.chance
    programs, bounds, padding = plan or (chance.choice([0, 24, 264]), batch, chance.randrange(9))
    planner, count = AttentionPlanner(heads, kv_heads, programs), len(batch.input_ids) + padding
    work, rows = planner.most_work(count, len(batch.lengths)), len(batch.logit_indices) + 2
    shape = step_inputs.StepShape(count, work, rows, planner.most_partials(count), len(batch.slots))
    shape = shape._replace(sequences=states and len(batch.lengths) + 1)
    words = step_inputs.pack(batch, planner.plan(bounds), shape, vocab, states=states)
    return step_inputs.views_of(torch.from_numpy(np.copy(words)).to(source.device.torch), shape)
