"""Recurrent state as a cache: no pass leaves a trace, and prompts are not computed twice."""

import random

import numpy as np
import pytest

from remask.config import SettingError
from remask.engine.limits import Limits
from remask.forward import StateUpdate
from remask.loading.models import prepare_bundle
from remask.runtimes.native.runtime import NativeRuntime
from remask_client import InternalError, Reply
from tests import tiny
from tests.families.layouts import copy_golden
from tests.goldens import ROOT
from tests.passes import LIMITS, TABLES, batch_of, text_pass
from tests.probe import start_together

# As Qwen's: the generation prompt opens a thought, and earlier answers are shown without theirs.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n\n{% endif %}"
)


@pytest.fixture(scope="module")
def hybrid():
    return prepare_bundle(ROOT / "qwen3.5")


def ids(count, seed=0):
    return [token % 256 for token in tiny.random_ids(count, seed)]


def positions_run(runtime):
    count = sum(len(batch.input_ids) for batch in runtime.batches)
    runtime.batches.clear()
    return count


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_no_bit_depends_on_chunks_rejected_drafts_or_the_batch(precision):
    runtime = NativeRuntime(prepare_bundle(ROOT / "qwen3.5", precision=precision), LIMITS, 3)
    text, chance = ids(100), random.Random(0)
    whole = runtime.run(batch_of(text_pass(0, text)))
    done, source, start = 0, 0, 0
    while done < len(text):
        kept = text[done : done + chance.choice([1, 2, 9, 30])]
        step = text_pass(done, kept + ids(chance.randrange(8), done))
        target, fold = 2 + (source == 2), chance.randint(max(start, step.end - 64), done)
        step.state_update = StateUpdate(source, start, target, fold)
        others = [text_pass(0, ids(5, done))] * chance.randrange(2)
        logits = runtime.run(batch_of(step, *others, tables=TABLES))
        np.testing.assert_array_equal(logits[: len(kept)], whole[done : done + len(kept)])
        done, source, start = done + len(kept), target, fold


@pytest.mark.parametrize("update", [(1, 0, 1, 0), (0, 0, 99, 0), (1, 6, 2, 6), (1, 0, 2, 9)])
def test_a_state_that_is_out_of_range_is_refused(hybrid, update):
    step = text_pass(5, [1, 2])
    step.state_update = StateUpdate(*update)
    with pytest.raises(IndexError, match="recurrent state"):
        NativeRuntime(hybrid, LIMITS, 1).run(batch_of(step))


def test_each_turn_of_a_thinking_chat_prefills_only_what_is_new(probed, tmp_path):
    folder = copy_golden(tmp_path, "qwen3.5", "thinker")
    (folder / "chat_template.jinja").write_text(THINKING)
    (engine, _), (uncached, _) = (
        probed(prepare_bundle(folder), **limits) for limits in ({}, {"prefix_cache_mb": 0})
    )
    messages, earlier = [{"role": "system", "content": "Be brief. " * 6}], 0
    for turn in range(10):
        messages.append({"role": "user", "content": f"Question {turn}?"})
        reply = engine.generate(messages=messages, max_tokens=12)
        assert reply.token_ids == uncached.generate(messages=messages, max_tokens=12).token_ids
        assert reply.cached_tokens >= earlier
        earlier = reply.prompt_tokens - len("<think>\n\n</think>\n\n")
        messages.append({"role": "assistant", "content": f"Answer {turn}."})


def test_a_long_system_turn_is_computed_once(probed, hybrid):
    engine, _ = probed(hybrid)
    system = {"role": "system", "content": "Follow the rules. " * 10}
    replies = [
        engine.generate(messages=[system, {"role": "user", "content": word * 30}], max_tokens=2)
        for word in ("one ", "two ")
    ]
    assert replies[1].cached_tokens > len(system["content"])


def test_a_text_that_goes_on_from_an_answer_computes_none_of_it_again(probed, hybrid):
    engine, _ = probed(hybrid)
    text = ids(40) + engine.generate(ids(40), max_tokens=70, ignore_eos=True).token_ids
    assert engine.generate([*text, 5, 6], max_tokens=1).cached_tokens == len(text) - 1


def test_where_two_prompts_part_a_third_finds_a_snapshot(probed, hybrid):
    engine, _ = probed(hybrid)
    prompts = [ids(150) + ids(80, seed) for seed in (1, 2, 3)]
    hits = [engine.generate(prompt, max_tokens=2).cached_tokens for prompt in prompts]
    assert hits == [0, 0, 150]
    other = engine.generate(prompts[0], max_tokens=2, cache_salt="other")
    assert other.cached_tokens == 0


def test_a_long_prompt_leaves_snapshots_on_the_way(probed, hybrid):
    engine, _ = probed(hybrid)
    engine.generate(ids(900), max_tokens=1)
    assert engine.generate(ids(900)[:600] + ids(80, 1), max_tokens=1).cached_tokens == 512


def test_prompts_that_arrive_together_share_one_prefill(probed, hybrid):
    engine, runtime = probed(hybrid)
    requests = [{"prompt": ids(200) + ids(50, n), "max_tokens": 1} for n in range(1, 5)]
    replies = [Reply.join(stream) for stream in start_together(engine, requests)]
    assert positions_run(runtime) == 200 + 4 * 50
    alone, _ = probed(hybrid, prefix_cache_mb=0)
    assert [r.token_ids for r in replies] == [alone.generate(**r).token_ids for r in requests]


@pytest.mark.parametrize("runtime", ["native", "torch"])  # which runs a step ahead
def test_random_loads_give_the_same_text_and_leak_no_state(probed, hybrid, runtime, monkeypatch):
    monkeypatch.setattr("remask.engine.limits._MOST_SNAPSHOTS", 3)
    chance = random.Random(0)
    requests = [
        {
            "prompt": ids(chance.randrange(90), chance.randrange(2))
            + ids(chance.randint(1, 40), n),
            "max_tokens": chance.randint(1, 40),
            "width": chance.choice([None, 32]),
            **chance.choice([{}, {}, {"prompt_logprobs": True}, {"regex": "[a-c]{3}or[a-z]{5}"}]),
        }
        for n in range(24)
    ]
    engine, probe = probed(hybrid, runtime=runtime, max_batch=4, max_context=192, pages=12)
    replies = [Reply.join(stream) for stream in start_together(engine, requests)]
    alone, _ = probed(hybrid, prefix_cache_mb=0)
    expected = [alone.generate(**r | {"strategy": "autoregressive"}) for r in requests]
    assert [r.token_ids for r in replies] == [r.token_ids for r in expected]
    states = engine._cache.states
    assert (states.num_cached, len(states._free)) == (3, probe.limits.states - 4)


def test_a_state_with_a_nan_is_never_read_again(probed, hybrid):
    engine, runtime = probed(hybrid, prefix_cache_mb=0)
    expected = engine.generate(ids(20), max_tokens=5).token_ids

    def poison(batch):
        for pool in runtime.inner._states:
            pool[1:] = np.nan

    runtime.before_pass = poison
    with pytest.raises(InternalError, match="NaN"):
        engine.generate(ids(20), max_tokens=5)
    runtime.before_pass = lambda batch: None
    assert engine.generate(ids(20), max_tokens=5).token_ids == expected


def test_a_page_that_is_not_copied_is_computed_again_with_its_state(probed, hybrid):
    engine, runtime = probed(hybrid)
    text = ids(10) + engine.generate(ids(10), max_tokens=45, ignore_eos=True).token_ids
    runtime.copy_page = lambda source, target: 1 / 0
    expected = probed(hybrid)[0].generate(text, max_tokens=8).token_ids
    assert engine.generate(text, max_tokens=8).token_ids == expected


def test_states_come_out_of_the_memory(hybrid):
    a_state = hybrid.program().layout.state.bytes_a_state(4)
    plan = Limits.plan(hybrid, 100 * a_state, taken=0)
    assert (plan.max_batch, plan.snapshots, plan.state_bytes) == (20, 15, 56 * a_state)
    assert plan.kv_cache_mb * 2**20 <= 44 * a_state
    with pytest.raises(SettingError, match=r"max_batch is 60, .* for its recurrent state"):
        Limits.plan(hybrid, 100 * a_state, taken=0, max_batch=60)
