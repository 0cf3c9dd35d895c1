"""One tenant learns nothing of another's text, and can't starve it."""

import threading
import time
from functools import partial

import pytest

from remask.engine import waiting
from remask.serving.pools import FairPool
from remask.tasks import prompt_builder
from remask.text.grammar import compiler
from remask_client import ContextLengthExceeded, InvalidRequest, Overloaded, Reply
from tests import tiny
from tests.engine.test_scheduler import LONG, SHORT, fill_with_long_answers, order_of_starts
from tests.probe import held, start_together

SCOPES = [
    {},
    {"tenant": "a"},
    {"tenant": "b"},
    {"cache_salt": "a"},
    {"tenant": "a", "cache_salt": "a"},
]


def test_only_one_scope_shares_a_prefix(probed):
    engine, _ = probed()
    prompt = tiny.random_ids(100)
    for expected in (0, 99):
        counts = [engine.generate(prompt, max_tokens=1, **each).cached_tokens for each in SCOPES]
        assert counts == [expected] * len(SCOPES)


def test_no_scope_waits_for_anothers_prefill(probed):
    engine, runtime = probed()
    requests = [{"prompt": tiny.random_ids(40), "max_tokens": 1, **each} for each in SCOPES]
    for stream in start_together(engine, requests):
        Reply.join(stream)
    assert len(runtime.batches[0].lengths) == len(SCOPES)


def test_a_draft_model_shares_a_prefix_only_in_one_scope(probed, tiny_bundle):
    engine, runtime = probed(drafter=tiny_bundle)

    def first_position(tenant):
        runtime.of_drafter.batches.clear()
        engine.generate(tiny.random_ids(100), max_tokens=12, width=4, tenant=tenant)
        return runtime.of_drafter.batches[0].positions[0]

    assert [first_position(tenant) > 0 for tenant in "aab"] == [False, True, False]


def test_passes_do_not_depend_on_what_another_tenant_wrote(probed):
    engine, runtime = probed(prefix_cache_mb=0)

    def first_width(tenant):
        runtime.batches.clear()
        engine.generate([5, 6, 7] * 9, max_tokens=24, prediction="abcdef" * 9, tenant=tenant)
        return len(runtime.batches[0].input_ids)

    fresh = first_width("a")
    assert {first_width("a") for _ in range(4)} != {fresh}
    assert first_width("b") == fresh


def test_each_scope_compiles_a_grammar_for_itself(probed, monkeypatch):
    engine, _ = probed()
    monkeypatch.setattr(compiler, "try_compiling", (tried := []).append)
    for scope in SCOPES * 2:
        engine.generate([1], regex="yes|no", **scope)
    assert len(tried) == len(SCOPES)


@pytest.mark.parametrize(("policy", "order"), [("fair", [1, 3, 2, 0]), ("priority", [1, 2, 0, 3])])
def test_priority_counts_across_tenants_only_by_policy(probed, policy, order):
    engine, _ = probed(max_batch=1, scheduling_policy=policy)
    asked = [("a", 0), ("a", -2), ("a", -1), ("b", 5)]
    requests = [{"tenant": tenant, "priority": priority, **SHORT} for tenant, priority in asked]
    assert order_of_starts(engine, requests) == order


def test_a_flood_of_urgent_users_gives_way_to_another_tenant(probed):
    engine, runtime = probed(max_batch=4, max_wait=3600)
    flood = {"tenant": "flood", "priority": -1}
    running = fill_with_long_answers(engine, runtime, 4, **flood)
    running += [engine.stream([9], user=str(n), **flood, **LONG) for n in range(32)]
    assert engine.generate([7], **SHORT, tenant="other", priority=9).completion_tokens == 4
    assert sum(engine.load_now().values()) == len(running)  # it waited for none of them to end


def test_priority_preempts_its_own_tenant_while_another_is_first_in_the_queue(probed):
    engine, runtime = probed(max_batch=3, max_wait=3600)
    running = fill_with_long_answers(engine, runtime, 2, tenant="a")
    running += fill_with_long_answers(engine, runtime, 1, tenant="b")
    running.append(engine.stream([9], tenant="b", **LONG))
    assert engine.generate([7], **SHORT, tenant="a", priority=-1).completion_tokens == 4
    assert sum(engine.load_now().values()) == len(running)


def test_one_request_that_fills_the_pool_gives_way_to_another_tenant(probed):
    engine, runtime = probed(pages=32, max_wait=3600)
    runtime.before_pass = lambda batch: time.sleep(0.01)
    long = {"prompt": [1] * 800, **LONG, "max_tokens": 150, "tenant": "a"}
    first = next(stream := engine.stream(**long))
    assert engine.generate([2] * 300, **SHORT, tenant="b").completion_tokens == 4
    assert engine.stats()["preemptions"] == 1
    runtime.before_pass = lambda batch: None
    assert Reply.join([first, *stream]).token_ids == engine.generate(**long).token_ids


def test_urgent_prompts_do_not_keep_another_tenants_from_its_prefill(probed):
    engine, _ = probed()
    flood = [{"prompt": [n] * 250, "tenant": "a", "priority": -1} for n in range(1, 9)]
    requests = [each | {"max_tokens": 1} for each in [*flood, {"prompt": [9] * 400, "tenant": "b"}]]
    assert order_of_starts(engine, requests).index(len(flood)) <= 3


def test_a_full_queue_still_takes_another_tenant(probed, monkeypatch):
    monkeypatch.setattr(waiting, "MOST_WAITING", 2)
    engine, _ = probed()
    with held(engine):
        streams = [engine.stream([1], tenant="a", user=str(n)) for n in range(4)]
        streams += [engine.stream([1], tenant="b", user=str(n)) for n in range(2)]
        for tenant in "ab":
            with pytest.raises(Overloaded):
                engine.stream([1], tenant=tenant)


def test_tenants_take_turns_for_a_thread():
    pool, may_start, order = FairPool(1, "test"), threading.Event(), []
    pool.submit("first", may_start.wait)
    jobs = [pool.submit(tenant, partial(order.append, tenant)) for tenant in "aaaabbc"]
    failing = pool.submit("d", partial(int, "x"))
    jobs[3].cancel()
    may_start.set()
    pool.shutdown()
    assert "".join(order) == "abcaba"
    assert isinstance(failing.exception(), ValueError)


def test_a_text_too_long_to_count_is_never_encoded_whole(probed, monkeypatch):
    engine, _ = probed(max_context=64)
    monkeypatch.setattr(prompt_builder, "_ALWAYS_COUNTED", 1000)
    monkeypatch.setattr(prompt_builder, "_PIECE", 100)
    assert 64 < len(engine.tokenize("1 " * 400)) <= 1000
    text, chat = "1 " * 2000, [{"role": "user", "content": "1 " * 2000}]
    calls = [partial(each, text) for each in (engine.tokenize, engine.tokenize_bare)]
    calls += [partial(each, messages=chat) for each in (engine.tokenize, engine.generate)]
    for call in calls:
        with pytest.raises(ContextLengthExceeded, match="the limit is 1000 tokens"):
            call()
    with pytest.raises(InvalidRequest, match="the limit is 1000"):
        engine.detokenize([5] * 1001)
