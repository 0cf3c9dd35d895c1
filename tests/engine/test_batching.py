import random
from functools import partial

import pytest

from remask.engine.costs import Costs
from remask_client import Reply, Request
from remask_export.families import CAUSAL
from tests import tiny
from tests.probe import FIXED_COSTS, start_together


def random_request(chance, context):
    shared = tiny.random_ids(chance.randrange(60), seed=chance.randrange(2))
    own = tiny.random_ids(chance.randint(1, context - 61), seed=chance.randrange(1000))
    return {
        "prompt": shared + own,
        "max_tokens": chance.randint(1, 80),
        "strategy": chance.choice(CAUSAL.decoding.strategies),
        "threshold": 0.02,
        "temperature": chance.choice([0, 0.4]),
        "repetition_penalty": chance.choice([1, 0.5]),
        "width": chance.choice([None, None, 32]),
        "seed": chance.randrange(100),
        "diffusing": chance.random() < 0.2,
    }


@pytest.mark.parametrize("seed", range(4))
def test_mixed_requests_in_shared_passes_get_what_they_get_alone(probed, seed):
    chance = random.Random(seed)
    requests = [random_request(chance, context=160) for _ in range(40)]
    alone, _ = probed(max_context=160, max_batch=1, prefix_cache_mb=0)
    engine, runtime = probed(max_context=160, max_batch=5, prefix_cache_mb=0.1)

    replies = [Reply.join(stream) for stream in start_together(engine, runtime, requests)]

    expected = [alone.generate(**request) for request in requests]
    assert [(r.token_ids, r.text) for r in replies] == [(r.token_ids, r.text) for r in expected]
    assert max(len(batch.input_ids) for batch in runtime.batches) >= 4
    assert any(reply.cached_tokens for reply in replies)


def test_a_stream_moves_between_the_chunks_of_a_long_prompt(probed):
    engine, runtime = probed()
    requests = [
        {"prompt": [1], "max_tokens": 40, "strategy": "autoregressive"},
        {"prompt": tiny.random_ids(900), "max_tokens": 1},
    ]
    for stream in start_together(engine, runtime, requests):
        Reply.join(stream)

    widths = [batch.input_ids.shape[1] for batch in runtime.batches]
    chunks = [at for at, width in enumerate(widths) if width > 1][1:]
    assert len(chunks) >= 6
    assert all(widths[at] <= FIXED_COSTS.prefill_chunk for at in chunks)
    assert all(widths[at - 1] == 1 for at in chunks)


def test_a_long_prompt_gets_in_while_shorter_ones_keep_coming(probed):
    engine, runtime = probed(prefix_cache_mb=0, max_wait=3600)
    prompts = [tiny.random_ids(900), *(tiny.random_ids(200, seed=n) for n in range(40))]
    ends = []
    runtime.may_run.clear()
    jobs = [
        engine.submit(Request.of(prompt=prompt, max_tokens=1), on_post=partial(ends.append, n))
        for n, prompt in enumerate(prompts)
    ]
    runtime.may_run.set()
    for job in jobs:
        assert job.mailbox.take(wait=True)[-1].finish_reason

    assert ends.index(1) < ends.index(0) < 20


@pytest.mark.parametrize(
    ("runs_ahead", "sent_by_each_pass"), [(False, [0, 1, 2, 3, 4]), (True, [0, 1, 1, 2, 3])]
)
def test_text_is_sent_while_a_gpu_runs_the_next_pass(probed, runs_ahead, sent_by_each_pass):
    engine, runtime = probed()
    options = {"prompt": [1], "max_tokens": 5, "strategy": "autoregressive"}
    expected, posts, at_run, at_wait = engine.generate(**options), [], [], []
    predict, runtime.extent = runtime.predict, runtime.extent._replace(runs_ahead=runs_ahead)
    runtime.before_pass = lambda batch: at_run.append(len(posts))
    runtime.predict = lambda *asked: at_wait.append(len(posts)) or predict(*asked)

    job = engine.submit(Request.of(**options), on_post=lambda: posts.append(None))
    updates = job.mailbox.take(wait=True)
    while not updates[-1].finish_reason:
        updates += job.mailbox.take(wait=True)

    assert at_run == sent_by_each_pass
    assert at_wait == [0, 1, 2, 3, 4]
    reply = Reply.join(updates)
    assert (reply.text, reply.token_ids) == (expected.text, expected.token_ids)


def test_a_known_prefix_is_not_computed_again(probed):
    engine, runtime = probed()
    prompt = tiny.random_ids(100)
    first = engine.generate(prompt, max_tokens=20)
    longer = prompt + first.token_ids + [7, 8, 9]
    runtime.batches.clear()

    second = engine.generate(longer, max_tokens=20, strategy="autoregressive")

    assert (first.cached_tokens, second.cached_tokens) == (0, 119)
    assert runtime.batches[0].input_ids.tolist() == [longer[119:]]
    fresh, _ = probed(prefix_cache_mb=0)
    assert second.token_ids == fresh.generate(longer, max_tokens=20).token_ids


def test_the_prefix_store_drops_the_least_recently_used(probed, tiny_bundle):
    token_mb = 4 * tiny_bundle.architecture.cache_values_per_token / 2**20
    engine, _ = probed(prefix_cache_mb=250 * token_mb)

    def reused(first_token):
        return engine.generate([first_token] * 100, max_tokens=1).cached_tokens

    assert [reused(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 99, 0, 99, 0]


def test_passes_narrow_as_load_makes_positions_dear():
    costs = Costs({1: 0.020, 8: 0.022, 16: 0.044, 32: 0.088}, 256)
    gains = [0.5, 0.3, 0.2, 0.1, 0.1, 0.05, 0.05, 0.05, 0.05]
    assert [costs.choose_extra([gains] * rows, rows) for rows in (1, 2, 8)] == [7, 3, 0]
