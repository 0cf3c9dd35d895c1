"""Who goes first, and who is refused."""

import time
from functools import partial

import pytest

from remask_client import Overloaded, Reply, Request
from tests.probe import held, start_together

LONG = {"max_tokens": 900, "regex": "[a-z]{900}", "width": 1}
SHORT = {"max_tokens": 4, "regex": "[a-z]{4}", "width": 1}


def order_of_starts(engine, requests):
    posts = []
    with held(engine):
        sequences = [
            engine.submit(Request.of(**{"prompt": [1]} | request), partial(posts.append, n))
            for n, request in enumerate(requests)
        ]
    for sequence in sequences:
        Reply.join(sequence.mailbox.follow())
    return list(dict.fromkeys(posts))


def fill_with_long_answers(engine, runtime, count, **options):
    """They are running, and go on for at least 9 s."""
    runtime.before_pass = lambda batch: time.sleep(0.01)
    streams = start_together(engine, [{"prompt": [n], **LONG, **options} for n in range(count)])
    return [(next(stream), stream) for stream in streams]


def test_users_take_turns_in_the_queue(probed):
    engine, _ = probed(max_batch=1)
    requests = [{"user": user, **SHORT} for user in "aaaabbc"]
    assert order_of_starts(engine, requests) == [0, 4, 6, 1, 5, 2, 3]


def test_a_reply_says_how_long_it_queued(probed):
    engine, runtime = probed(max_batch=1)
    runtime.before_pass = lambda batch: time.sleep(0.01)
    first, second = map(Reply.join, start_together(engine, [{"prompt": [1], **SHORT}] * 2))
    assert second.queue_seconds > first.queue_seconds + 0.005 * first.passes


def test_a_lower_priority_goes_first(probed):
    engine, _ = probed(max_batch=1)
    requests = [{"priority": priority, **SHORT} for priority in (1, 0, -5, 0)]
    assert order_of_starts(engine, requests) == [2, 1, 3, 0]


@pytest.mark.parametrize("newcomer", [{"user": "other"}, {"user": "flood", "priority": -1}])
def test_a_flood_gives_way_and_loses_nothing(probed, newcomer):
    engine, runtime = probed(max_batch=4, max_wait=3600)
    running = fill_with_long_answers(engine, runtime, 4, user="flood")
    queued = [engine.stream([9], user="flood", **LONG) for _ in range(50)]

    assert engine.generate([7], **SHORT, **newcomer).completion_tokens == 4

    assert engine.stats()["preemptions"] == 1
    assert sum(engine.load_now().values()) == 54  # it waited for none of them to end
    for stream in queued:
        stream.close()
    runtime.before_pass = lambda batch: None
    first, rest = running[-1]
    assert Reply.join([first, *rest]).token_ids == engine.generate([3], **LONG).token_ids


def test_max_wait_bounds_the_wait_behind_long_answers(probed):
    engine, runtime = probed(max_batch=8, max_wait=0.2)
    running = fill_with_long_answers(engine, runtime, 8)

    waiting = engine.stream([9], **SHORT)
    with pytest.raises(Overloaded, match=r"waited over 0\.2 s"):
        Reply.join(waiting)

    assert engine.load_now() == {"waiting": 0, "running": len(running)}


def test_max_wait_bounds_the_wait_for_pages(probed):
    engine, runtime = probed(pages=32, max_wait=0.2)
    runtime.before_pass = lambda batch: time.sleep(0.01)
    next(running := engine.stream([1] * 500, **LONG))
    with pytest.raises(Overloaded, match=r"waited over 0\.2 s"):
        engine.generate([2] * 600, **SHORT)
    running.close()


def test_a_hopeless_request_is_refused_at_once(probed):
    def admitted(max_tokens):
        engine, _ = probed(max_batch=2, max_wait=2)
        streams = []
        with held(engine), pytest.raises(Overloaded, match="s of work"):
            while True:
                streams.append(engine.stream([1], max_tokens=max_tokens))
        return len(streams)

    assert 2 <= admitted(max_tokens=200) < admitted(max_tokens=20) / 5


def test_no_request_is_refused_while_there_is_a_place_for_it(probed):
    engine, _ = probed(max_batch=8, max_wait=0)
    for _ in range(3):
        streams = start_together(engine, [{"prompt": [n] * 20, **SHORT} for n in range(8)])
        assert all(Reply.join(stream).finish_reason for stream in streams)


def test_a_client_who_waits_for_each_answer_is_never_refused(probed):
    engine, _ = probed(max_batch=1, max_wait=0)
    for _ in range(200):
        assert engine.generate([1], max_tokens=2).finish_reason
        engine.stream([1], **LONG).close()


def test_a_short_queue_is_not_refused_for_a_large_max_tokens(probed):
    """These answers end after 4 tokens, and the queue takes well under a second."""
    engine, _ = probed(max_batch=2)
    request = {"prompt": [1], **SHORT, "max_tokens": 1000}
    streams = start_together(engine, [request] * 24)
    assert all(Reply.join(stream).completion_tokens == 4 for stream in streams)
