import math
import time

import pytest

from remask import Engine
from remask.engine.output import OutputProcessor
from remask.errors import ModelError
from remask.program.caches import PAGE_SIZE
from remask_client import (
    ContextLengthExceeded,
    DeadlineExceeded,
    InternalError,
    InvalidRequest,
    Reply,
    Request,
    Unavailable,
)
from tests.probe import poison_page, start_together

PLAIN = {"strategy": "autoregressive", "max_tokens": 20}
BAD_REQUESTS = [
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": None}, "exactly one"),
    ({"prompt": b"bytes"}, "must be a string or a list"),
    ({"prompt": "\udcff"}, "not valid UTF-8"),
    ({"prompt": [1.5]}, "token id in prompt must be an integer"),
    ({"prompt": [-1]}, "token id in prompt"),
    ({"prompt": [258]}, "outside the vocabulary"),
    ({"prompt": None, "messages": "hi"}, "must be a list"),
    ({"prompt": None, "messages": [{"role": "user"}]}, r"messages\[0\].content"),
    ({"prompt": None, "messages": [{"role": "<|end|>", "content": "a"}]}, "role must be"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"max_tokens": "5"}, "max_tokens"),
    ({"max_token": 5}, "did you mean max_tokens"),
    ({"temperature": math.nan}, "temperature"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"timeout": math.inf}, "timeout"),
    ({"seed": 10**400}, "seed"),
    ({"stop": [""]}, "each string in stop"),
    ({"stop": [1]}, "stop must be a string"),
    ({"logprobs": "yes"}, "true or false"),
    ({"strategy": "magic"}, "unknown strategy"),
]


@pytest.mark.parametrize(("options", "message"), BAD_REQUESTS, ids=lambda v: ascii(v)[:50])
def test_a_bad_request_is_refused_at_once_and_by_name(engine, options, message):
    with pytest.raises(InvalidRequest, match=message):
        engine.stream(**{"prompt": "hi"} | options)


@pytest.mark.parametrize("prompt", ["a" * 64, "a" * 10**7, [1] * 64], ids=len)
def test_a_prompt_must_leave_room_for_an_answer(probed, prompt):
    engine, _ = probed(max_context=64)
    with pytest.raises(ContextLengthExceeded, match="64"):
        engine.generate(prompt)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_context": 5000}, "model's limit is 1024"),
        ({"max_batch": 0}, "max_batch must be"),
        ({"max_batch": 10**9}, "not enough memory"),
        ({"kv_cache_mb": 10**9}, "not enough memory"),
        ({"kv_cache_mb": -1}, "kv_cache_mb must be"),
        ({"kv_cache_mb": 0.01}, "kv_cache_mb is 0.01, but the shortest context takes 0.02344 MB"),
        ({"kv_cache_mb": 0.1, "max_context": 1024}, "one context of 1024 tokens takes 0.2656 MB"),
        ({"precision": "fp4"}, "precision must be"),
    ],
)
def test_impossible_settings_are_refused(tiny_model, limits, message):
    with pytest.raises(ModelError, match=message):
        Engine.load(tiny_model, **limits)


def test_threshold_needs_an_adapter(tiny_model):
    with Engine.load(tiny_model) as engine, pytest.raises(InvalidRequest, match="remask adapt"):
        engine.generate("hi", strategy="threshold")


def raise_at_a_position(runtime, batch):
    if 205 in batch.positions:
        raise MemoryError


def poison_at_a_position(runtime, batch):
    for slot in batch.slots[0, batch.positions == 205]:
        poison_page(runtime.inner, slot // PAGE_SIZE)


@pytest.mark.parametrize("fault", [raise_at_a_position, poison_at_a_position])
def test_a_fault_ends_its_own_request_and_leaves_no_trace(probed, fault):
    engine, runtime = probed(max_batch=3)
    requests = [{"prompt": prompt, **PLAIN} for prompt in ([1, 2], [3] * 200, [4], [5] * 9)]
    expected = [probed()[0].generate(**request).token_ids for request in requests]
    runtime.before_pass = lambda batch: fault(runtime, batch)

    streams = start_together(engine, requests)
    with pytest.raises(InternalError):
        Reply.join(streams.pop(1))
    assert [Reply.join(stream).token_ids for stream in streams] == [expected[0], *expected[2:]]

    runtime.before_pass = lambda batch: None
    again = start_together(engine, requests)
    assert [Reply.join(stream).token_ids for stream in again] == expected


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_an_abandoned_stream_ends_at_the_next_step(probed, ending):
    engine, runtime = probed(max_batch=1)
    runtime.may_run.clear()
    stream = engine.stream([1], strategy="autoregressive", max_tokens=500)
    if ending == "close":
        stream.close()
    else:
        del stream
    runtime.may_run.set()
    engine.generate([2], **PLAIN)
    assert len(runtime.batches) <= 21


def test_deadlines_end_running_and_queued_requests(probed):
    engine, runtime = probed(max_batch=1)
    runtime.may_run.clear()
    late = [engine.stream([token], timeout=0.01, **PLAIN) for token in (1, 2)]
    patient = engine.stream([3], **PLAIN)
    time.sleep(0.05)
    runtime.may_run.set()
    for stream in late:
        with pytest.raises(DeadlineExceeded):
            Reply.join(stream)
    assert Reply.join(patient).completion_tokens == 20


@pytest.mark.parametrize("failing_call", [1, 2, 5])
@pytest.mark.parametrize("max_tokens", [5, 20])
def test_a_fault_in_reporting_ends_its_own_request(probed, monkeypatch, failing_call, max_tokens):
    """With 5 tokens, the fifth report is the last."""
    engine, _ = probed()
    options = PLAIN | {"max_tokens": max_tokens}
    expected, take_update = engine.generate([2], **options), OutputProcessor.take_update

    def faulty(output, *arguments):
        if output._state.tokens[0] == 1 and output._state.passes >= failing_call:
            raise ZeroDivisionError
        return take_update(output, *arguments)

    monkeypatch.setattr(OutputProcessor, "take_update", faulty)
    failing, other = start_together(engine, [{"prompt": [n], **options} for n in (1, 2)])

    with pytest.raises(InternalError, match="reporting failed with ZeroDivisionError"):
        Reply.join(failing)
    assert Reply.join(other).token_ids == expected.token_ids


def test_a_reader_whose_callback_raises_still_gets_its_answer(engine):
    sequence = engine.submit(Request.of(prompt=[1], **PLAIN), on_post=lambda: 1 / 0)
    assert Reply.join(sequence.mailbox.follow()).completion_tokens == 20


def test_a_prefix_that_cannot_be_copied_is_computed_again(probed):
    engine, runtime = probed()
    requests = [{"prompt": prompt, **PLAIN} for prompt in ([1], [3] * 45 + [4], [2])]
    expected = [probed()[0].generate(**request).token_ids for request in requests]
    engine.generate([3] * 50, **PLAIN)
    runtime.copy_page = lambda source, target: 1 / 0

    replies = [Reply.join(stream) for stream in start_together(engine, requests)]

    assert [reply.token_ids for reply in replies] == expected
    assert replies[1].cached_tokens == PAGE_SIZE


def test_a_reader_who_stalls_holds_no_one_up_and_loses_nothing(probed):
    engine, _ = probed(max_batch=1)
    options = {"strategy": "autoregressive", "max_tokens": 400, "repetition_penalty": 0.5}
    stalled = engine.stream([1], diffusing=True, **options)
    expected = engine.generate([1], **options)
    frames = list(stalled)
    assert len(frames) < 400
    assert Reply.join(frames).token_ids == expected.token_ids


def test_closing_fails_what_is_left_and_what_comes_later(probed):
    engine, runtime = probed(max_batch=1)
    runtime.before_pass = lambda batch: time.sleep(0.01)
    streams = [engine.stream([1], strategy="autoregressive", max_tokens=900) for _ in range(2)]
    engine.close()
    for stream in streams:
        with pytest.raises(Unavailable):
            Reply.join(stream)
    with pytest.raises(Unavailable):
        engine.generate([1])
