"""Wrong wiring never changes the text, so these tests compare the drafts."""

import pytest

from remask import Engine
from remask.runtimes.native.runtime import NativeRuntime
from remask.runtimes.onnx import tiling
from remask_client import Client, Reply
from tests.dflash.golden import (
    HEAD,
    LIMITS,
    ON_GPU,
    TARGET,
    cases_of,
    changed_head,
    missing_rounds,
    request_of,
)
from tests.goldens import expected_of, result_of
from tests.probe import start_together
from tests.servers import serving

CASES = cases_of(16)


def at_once(engine, cases):
    return [Reply.join(each) for each in start_together(engine, map(request_of, cases))]


@pytest.mark.parametrize("runtime", ["native", "onnxruntime", *ON_GPU])
@pytest.mark.default_cases("native", "onnxruntime", "tensorrt")
def test_the_goldens_alone_and_at_once(load, drafts, runtime):
    with load(runtime, prefix_cache_mb=0) as engine:
        alone = [engine.generate(**request_of(case)) for case in CASES]
        assert not missing_rounds(CASES, drafts)
        drafts.clear()
        together = at_once(engine, CASES)
        assert not missing_rounds(CASES, drafts)
    for replies in (alone, together):
        assert list(map(result_of, replies)) == list(map(expected_of, CASES))


@pytest.mark.parametrize("runtime", ["onnxruntime", "onnxruntime-gpu"])
def test_a_batch_that_runs_in_parts_keeps_its_features(load, drafts, monkeypatch, runtime):
    monkeypatch.setattr(tiling, "_MAX_GATHERED_SLOTS", 1)
    with load(runtime) as engine:
        at_once(engine, CASES[:3])
    assert not missing_rounds(CASES[:3], drafts)


@pytest.mark.parametrize("block_size", [4, 9])
def test_other_block_sizes(drafts, tmp_path, block_size):
    (case,), head = cases_of(block_size), changed_head(tmp_path / "head", block_size=block_size)
    with Engine.load(TARGET, drafter=head, **LIMITS) as engine:
        assert result_of(engine.generate(**request_of(case))) == expected_of(case)
    assert not missing_rounds([case], drafts)


@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_a_prefix_cache_hit_keeps_the_context(load, drafts, runtime):
    case = max(CASES, key=lambda case: len(case["prompt_ids"]))
    with load(runtime) as engine:
        engine.generate(**request_of(case))
        drafts.clear()
        engine.generate(**request_of(case))
        # Two pages are shared, and a part of the third is copied.
        assert engine.stats()["prefix_cache_hits"] == len(case["prompt_ids"]) - 1
    assert not missing_rounds([case], drafts)


@pytest.mark.parametrize("prefix_cache_mb", [0, None])
def test_preemption_keeps_the_context(load, drafts, prefix_cache_mb):
    """A sequence can resume with a pass that has no draft, so its later anchors aren't golden."""
    with load(kv_cache_mb=0.45, prefix_cache_mb=prefix_cache_mb) as engine:
        replies = at_once(engine, CASES)
        assert engine.stats()["preemptions"]
    assert list(map(result_of, replies)) == list(map(expected_of, CASES))
    crowded = drafts.copy()
    assert len(crowded) > 40
    with load(prefix_cache_mb=0) as engine:
        for text, draft in crowded:
            drafts.clear()
            engine.generate(**request_of({"prompt_ids": list(text[:-1]), "max_tokens": 17}))
            assert (drafts[0][0], drafts[0][1][: len(draft)]) == (text, draft)


@pytest.mark.parametrize(
    ("runtime", "precision"),
    [
        ("native", "int8"),
        ("native", "int4"),
        ("native", "bf16"),
        ("onnxruntime", "int8"),
        ("torch", "bf16"),
    ],
)
def test_a_head_drafts_well_in_its_target_s_precision(load, runtime, precision):
    with load(runtime, precision=precision) as engine:
        replies = at_once(engine, CASES[1:5])
    assert sum(len(r.token_ids) for r in replies) > 4 * sum(r.passes for r in replies)


def test_sampled_text_is_the_target_s_own(load):
    request = request_of(CASES[2]) | {"temperature": 0.9, "seed": 3}
    with load() as engine:
        drafted = engine.generate(**request)
        plain = engine.generate(**request, strategy="autoregressive")
    assert drafted.token_ids == plain.token_ids
    assert drafted.passes < plain.passes


def test_a_head_that_fails_costs_no_answer(load, monkeypatch, caplog):
    monkeypatch.setattr(NativeRuntime, "write_context", lambda *_: 1 / 0)
    with load() as engine:
        assert result_of(engine.generate(**request_of(CASES[1]))) == expected_of(CASES[1])
    assert caplog.text.count("context wasn't written") == 1


def test_through_triton(tmp_path):
    case = CASES[1]
    with serving(tmp_path, TARGET, "--drafter", HEAD) as server:
        reply = Client(server.url("grpc")).generate(**request_of(case))
    assert result_of(reply) == expected_of(case)
    assert reply.passes <= case["passes"]
    assert "Traceback" not in server.output()
