import random
from functools import partial

import pytest

from remask.config import CPU
from remask.loading.models import prepare_bundle
from remask_client import Reply, Request
from tests import tiny
from tests.probe import most_sequences, random_request, start_together


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.default_cases("0", "1")
def test_mixed_requests_in_shared_passes_get_what_they_get_alone(probed, seed):
    chance = random.Random(seed)
    requests = [random_request(chance, context=160) for _ in range(40)]
    alone, _ = probed(max_context=160, max_batch=1, prefix_cache_mb=0)
    engine, runtime = probed(max_context=160, max_batch=5, pages=9)

    replies = [Reply.join(stream) for stream in start_together(engine, requests)]

    expected = [alone.generate(**request) for request in requests]
    assert [(r.token_ids, r.text) for r in replies] == [(r.token_ids, r.text) for r in expected]
    assert most_sequences(runtime) >= 3
    assert any(reply.cached_tokens for reply in replies)
    assert engine.stats()["preemptions"]


def test_a_stream_moves_between_the_chunks_of_a_long_prompt(probed):
    engine, runtime = probed()
    requests = [
        {"prompt": [1], "max_tokens": 40, "strategy": "autoregressive"},
        {"prompt": tiny.random_ids(900), "max_tokens": 1},
    ]
    for stream in start_together(engine, requests):
        Reply.join(stream)

    decoding = [batch for batch in runtime.batches if batch.lengths.min() in range(2, 41)]
    chunks = [len(batch.input_ids) - 1 for batch in decoding if len(batch.lengths) == 2]
    assert len(chunks) >= 5
    assert max(chunks) <= CPU.token_budget // 2
    assert len(runtime.batches) == 40  # no chunk had a batch of its own


def test_a_long_prompt_gets_in_while_shorter_ones_keep_coming(probed):
    engine, runtime = probed(prefix_cache_mb=0, max_wait=3600)
    prompts = [tiny.random_ids(900), *(tiny.random_ids(200, seed=n) for n in range(40))]
    ends = []
    runtime.may_run.clear()
    sequences = [
        engine.submit(Request.of(prompt=prompt, max_tokens=1), on_post=partial(ends.append, n))
        for n, prompt in enumerate(prompts)
    ]
    runtime.may_run.set()
    for sequence in sequences:
        assert sequence.mailbox.take(wait=True)[-1].finish_reason

    assert ends.index(1) < ends.index(0) < 20


@pytest.mark.parametrize(
    ("is_asynchronous", "sent_by_each_pass"), [(False, [0, 1, 2, 3, 4]), (True, [0, 1, 1, 2, 3])]
)
def test_text_is_sent_while_a_gpu_runs_the_next_pass(probed, is_asynchronous, sent_by_each_pass):
    engine, runtime = probed()
    options = {"prompt": [1], "max_tokens": 5, "strategy": "autoregressive"}
    expected, posts, at_run, at_wait = engine.generate(**options), [], [], []
    sample, runtime.is_asynchronous = runtime.sample, is_asynchronous
    runtime.before_pass = lambda batch: at_run.append(len(posts))
    runtime.sample = lambda *asked: at_wait.append(len(posts)) or sample(*asked)

    sequence = engine.submit(Request.of(**options), on_post=lambda: posts.append(None))
    reply = Reply.join(sequence.mailbox.follow())

    assert at_run == sent_by_each_pass
    assert at_wait == [0, 1, 2, 3, 4]
    assert (reply.text, reply.token_ids) == (expected.text, expected.token_ids)


def test_a_pass_wider_than_the_budget_and_prefill_take_turns(probed, tmp_path):
    model = tiny.write_checkpoint(tmp_path, mask_token_id=0)
    engine, runtime = probed(prepare_bundle(model, family="a2d-bd3lm"), prefix_cache_mb=0)
    wide = {"prompt": [1], "max_tokens": 300, "block_size": 300, "steps": 30}
    prompts = [{"prompt": tiny.random_ids(900, seed=n), "max_tokens": 1} for n in range(4)]
    for stream in start_together(engine, [wide, *prompts]):
        Reply.join(stream)

    is_wide = [len(batch.input_ids) > CPU.token_budget for batch in runtime.batches]
    assert 5 <= sum(is_wide[:20]) <= 15
    assert all(len(b.lengths) == 1 for b in runtime.batches if len(b.input_ids) > CPU.token_budget)
