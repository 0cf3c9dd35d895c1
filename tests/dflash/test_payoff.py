"""Counting each source's drafts, and stopping a drafter that doesn't pay."""

from collections import Counter
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from remask.engine import draft_payoff, step_runner
from remask.serving.metrics import Metrics
from tests.dflash.golden import CASES, changed_head, request_of

EVERYWHERE = pytest.mark.parametrize("runtime", ["native", "torch"])
CASE = max(CASES, key=lambda case: len(case["output_ids"]))
FREE = request_of(CASE) | {"width": None}


@pytest.fixture
def short_trials(monkeypatch):
    monkeypatch.setattr(step_runner, "_HOST_SHARE", 1e9)  # no pass is repeated
    for name, value in {"_TRIAL_DRAFTS": 16, "_DRAFTS_A_REQUEST": 4, "_PAUSE_PASSES": 100}.items():
        monkeypatch.setattr(draft_payoff, name, value)


@pytest.fixture
def miswired(tmp_path):
    file = changed_head(tmp_path / "miswired") / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"norm.weight": -tensors["norm.weight"]}, file)
    return file.parent


def gain_of(engine, **request):
    before, reply = Counter(engine.stats()), engine.generate(**request)
    return Counter(engine.stats()) - before, reply


@pytest.mark.parametrize("runtime", ["native", "torch", "torch, with repeated passes"])
@pytest.mark.default_cases("native")
def test_each_source_s_tokens_are_counted(load, monkeypatch, runtime):
    runtime, _, repeats = runtime.partition(",")
    monkeypatch.setattr(step_runner, "_HOST_SHARE", 1e-9 if repeats else 1e9)
    with load(runtime) as engine:
        gain, reply = gain_of(engine, **request_of(CASE) | {"max_tokens": 60, "width": 4})
        assert gain["drafter_accepted_tokens"] == len(reply.token_ids) - reply.passes > 0
        assert reply.passes - 2 <= gain["drafter_drafts"] < reply.passes
        assert gain["drafter_draft_tokens"] >= gain["drafter_accepted_tokens"]
        assert not gain["copy_drafts"]
    with load(runtime, head=False) as engine:
        gain, reply = gain_of(engine, **FREE | {"max_tokens": 30, "prediction": reply.text})
        assert gain["copy_accepted_tokens"] == len(reply.token_ids) - reply.passes > 0
        assert not gain["drafter_drafts"]


def test_prometheus_gets_the_counts_under_the_drafter_s_name(load):
    shown = Counter()

    def family(name, *_, **__):
        def series(labels):
            key = name, labels.get("drafter")
            return SimpleNamespace(increment=lambda n: shown.update({key: n}), set=lambda n: None)

        return series

    with load() as engine:
        gain, _ = gain_of(engine, **request_of(CASE))
        Metrics(engine.describe() | {"drafter": "us/head"}, family).show_stats(engine.stats())
    key = "remask_spec_decode_num_accepted_tokens_total", "us/head"
    assert shown[key] == gain["drafter_accepted_tokens"] > 0


@EVERYWHERE
@pytest.mark.default_cases("native")
def test_a_miswired_head_is_stopped_for_a_while(load, miswired, short_trials, caplog, runtime):
    with load(runtime, miswired) as engine:
        head, runs = engine._drafter.runtime, []
        head.run = lambda batch, run=head.run: (runs.append(batch), run(batch))[1]

        def runs_for(**changes):
            runs.clear()
            gain_of(engine, **FREE | {"max_tokens": 20} | changes)
            return len(runs)

        assert runs_for(max_tokens=60) > 16 and not engine.stats()["drafter_stops"]
        while not engine.stats()["drafter_stops"]:
            assert runs_for()
        assert not runs_for()
        assert runs_for(width=4) and runs_for(tenant="another")
        assert any(runs_for() for _ in range(6))
        for _ in range(4):
            runs_for()
        assert engine.stats()["drafter_stops"] == 2
    [warning] = [each for each in caplog.messages if "Stopped" in each]
    assert "drafter miswired: it gives 1.00 tokens a pass" in warning


@EVERYWHERE
@pytest.mark.default_cases("native")
def test_a_good_head_is_kept(load, short_trials, monkeypatch, runtime):
    monkeypatch.setattr(draft_payoff, "_DRAFTS_A_REQUEST", 64)  # its first drafts often fail
    with load(runtime) as engine:
        for case in CASES[3:10]:
            engine.generate(**request_of(case) | {"width": None})
        assert engine.stats()["drafter_drafts"] > 32 and not engine.stats()["drafter_stops"]
