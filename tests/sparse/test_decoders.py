"""Decoders that revise tokens, and drafts for a causal model with experts."""

import itertools

import httpx
import pytest

from remask.loading.models import prepare_bundle
from remask_client import Reply
from tests.families.layouts import copy_golden
from tests.goldens import GOLDENS, ROOT, expected_of, request_of, result_of
from tests.servers import serving

EDITING = [case for case in GOLDENS["llada2"]["cases"] if case["strategy"] == "threshold_edit"]


def test_each_pass_reveals_and_edits_what_the_authors_does(golden_engine):
    engine, runtime = golden_engine("llada2", prefix_cache_mb=0)
    compared = 0
    for case in EDITING:
        runtime.batches.clear()
        reply, size = engine.generate(**request_of(case)), case["params"]["block_size"]
        fed = [
            dict(
                zip(batch.positions[-size:].tolist(), batch.input_ids[-size:].tolist(), strict=True)
            )
            for batch in runtime.batches[-reply.passes :]
        ]
        orders = zip(case["reveal_order"], case["edit_order"], strict=True)
        for (before, after), (revealed, edited) in zip(
            itertools.pairwise(fed), orders, strict=False
        ):
            if before.keys() == after.keys():
                changed = {at - len(case["prompt_ids"]) for at in before if before[at] != after[at]}
                assert changed == {*revealed, *edited}
                compared += len(edited)
    assert compared > 20


def test_each_canvas_takes_the_authors_passes(golden_engine):
    engine, _ = golden_engine("diffusion-gemma")
    for case in GOLDENS["diffusion-gemma"]["cases"]:
        assert engine.generate(**request_of(case)).passes == sum(case["steps"])


@pytest.mark.parametrize(
    ("family", "case"),
    [("llada2", EDITING[1]), ("diffusion-gemma", GOLDENS["diffusion-gemma"]["cases"][2])],
)
def test_revisions_show_on_the_canvas_and_never_in_the_text(golden_engine, family, case):
    engine, _ = golden_engine(family)
    streamed = [update.text for update in engine.stream(**request_of(case))]
    frames = [update.canvas for update in engine.stream(diffusing=True, **request_of(case))]

    assert "".join(streamed) == case["output_text"]
    assert all(case["output_text"].startswith(frame[0].text) for frame in frames)
    revised = [
        (old, new)
        for before, after in itertools.pairwise(frames)
        if before[0] == after[0]
        for old, new in zip(before[1:], after[1:], strict=False)
        if old.state == new.state == "guess" and old != new
    ]
    assert revised


@pytest.mark.parametrize(
    ("effort", "threshold", "edit_threshold"),
    [(None, 0.7, 0.5), ("low", 0.5, 0), ("high", 0.95, 0.9)],
)
def test_version_2_1_edits_by_its_presets(tmp_path, probed, effort, threshold, edit_threshold):
    assert prepare_bundle(ROOT / "llada2").decoding.strategies[0] == "threshold"
    engine, _ = probed(prepare_bundle(copy_golden(tmp_path, "llada2", "LLaDA2.1-mini")))
    explicit = {
        "strategy": "threshold_edit",
        "threshold": threshold,
        "edit_threshold": edit_threshold,
    }
    given = engine.generate("Hello", max_tokens=40, **explicit)
    preset = engine.generate("Hello", max_tokens=40, reasoning_effort=effort)
    assert (preset.token_ids, preset.passes) == (given.token_ids, given.passes)


def test_a_canvas_stays_within_the_context(golden_engine):
    engine, runtime = golden_engine("diffusion-gemma", max_context=64)
    reply = engine.generate([70] * 60, block_size=256, steps_per_block=2, seed=0)
    assert reply.finish_reason
    assert max(batch.lengths.max() for batch in runtime.batches) == 128


def test_a_causal_model_with_experts_takes_a_drafter(golden_engine):
    engine, _ = golden_engine(
        "qwen3-moe", drafter=prepare_bundle(ROOT / "qwen3-moe", precision="int8")
    )
    cases = GOLDENS["qwen3-moe"]["cases"]
    streams = [engine.stream(**request_of(case, strategy="self_speculation")) for case in cases[:4]]
    replies = list(map(Reply.join, streams))
    assert list(map(result_of, replies)) == list(map(expected_of, cases[:4]))
    assert sum(r.completion_tokens for r in replies) > 2 * sum(r.passes for r in replies)


@pytest.mark.parametrize("family", ["llada2", "diffusion-gemma", "qwen3-moe"])
@pytest.mark.default_cases("diffusion-gemma")
def test_the_goldens_through_the_gateway(tmp_path, family):
    with (
        serving(tmp_path, ROOT / family) as server,
        httpx.Client(base_url=server.gateway, timeout=60, trust_env=False) as api,
    ):
        for case in GOLDENS[family]["cases"]:
            answer = api.post("/v1/completions", json={"temperature": 0} | request_of(case))
            assert answer.json()["choices"][0]["text"] == case["output_text"]
