"""The latency model, and the drafts that it grants."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest

from remask.decoding.drafters.lookup import TextDrafter
from remask.engine.latency import LatencyModel, Workload, share_positions
from tests import probe


def granted(latency, *gains, leading_drafts=None):
    passes = [
        SimpleNamespace(gains=each, leading_drafts=leading_drafts or 0, context=0) for each in gains
    ]
    return share_positions(passes, Workload(len(passes)), len(passes), 256, latency)


def test_drafts_shrink_to_nothing_under_load():
    latency = LatencyModel({1: 0.020, 8: 0.022, 16: 0.044, 32: 0.088})
    gains = [0.5, 0.3, 0.2, 0.1, 0.1, 0.05, 0.05, 0.05, 0.05]
    assert [granted(latency, *[gains] * streams) for streams in (1, 2, 8)] == [[7], [3, 3], [0] * 8]


def test_positions_go_to_the_best_drafts():
    latency = LatencyModel({1: 0.015, 6: 0.015, 32: 0.08})
    assert granted(latency, [0.9, 0.8, 0.7], [0.1]) == [3, 1]
    assert granted(latency, [0.9, 0.8, 0.7], [0.1], [0.2]) == [3, 0, 0]


def test_masks_must_pay_for_reading_the_adapter():
    seconds = {1: 0.015, 6: 0.015, 32: 0.08}
    assert granted(LatencyModel(seconds), [0.2]) == [1]
    assert granted(LatencyModel(seconds, adapter=0.005), [0.2]) == [0]
    assert granted(LatencyModel(seconds, adapter=0.005), [0.2], leading_drafts=1) == [1]


def test_it_learns_another_curve_and_the_cost_of_context_from_noisy_steps():
    def true_seconds(work):
        return max(0.03, 0.008 * work.positions) + 2e-5 * work.context

    latency = LatencyModel({1: 0.01, 4: 0.01, 8: 0.01, 32: 0.02}, per_slot=1e-6, learns=True)
    chance = random.Random(0)
    for _ in range(5000):
        work = Workload(chance.choice([1, 4, 8, 32]), chance.choice([0, 2000]))
        latency.observe(work, true_seconds(work) * chance.uniform(0.9, 1.1))

    for work in (Workload(1), Workload(8), Workload(32), Workload(4, 2000)):
        assert latency.predict(work) == pytest.approx(true_seconds(work), rel=0.15)


def test_one_stalled_step_changes_little():
    latency = LatencyModel({1: 0.01, 32: 0.02}, learns=True)
    for step in range(32):
        latency.observe(Workload(1), 30.0 if step == 31 else 0.01)
    assert latency.seconds(1) < 0.012


def test_an_engine_feeds_it_every_step(probed, monkeypatch):
    observed = []
    monkeypatch.setattr(LatencyModel, "observe", lambda _, work, seconds: observed.append(work))
    engine, _ = probed()
    engine.generate([1, 2, 3], max_tokens=3, strategy="autoregressive")
    assert [work[:2] for work in observed] == [(3, 0), (1, 3), (1, 4)]


def test_drafting_pauses_while_it_costs_more_than_it_saves(probed, monkeypatch):
    def proposals(latency):
        monkeypatch.setattr(probe, "FIXED_LATENCY", latency)
        engine, _ = probed()
        with mock.patch.object(TextDrafter, "propose", autospec=True, side_effect=propose) as seen:
            reply = engine.generate([1, 2, 3], max_tokens=100, stop_ids=[])
        return seen.call_count, reply.token_ids

    propose, compute_bound = TextDrafter.propose, {1: 0.001, 32: 0.032}
    always, text = proposals(LatencyModel(compute_bound))
    seldom, same = proposals(LatencyModel(compute_bound, per_proposal=1e-4))
    assert (always, same) == (100, text)
    assert 3 <= seldom <= 10
    assert proposals(LatencyModel({1: 0.1, 32: 0.1}, per_proposal=1e-4))[0] > 20
