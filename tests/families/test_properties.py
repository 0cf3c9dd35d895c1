"""What must hold for every strategy of every family, on seeded random requests."""

import itertools
import random

import numpy as np
import pytest
from scipy import special, stats

from remask.decoding.denoising import even_schedule, time_schedule
from remask.loading.models import prepare_bundle
from remask.models.families import FAMILIES
from remask_client import InvalidRequest, Reply
from tests.goldens import CAUSAL, GOLDENS, ROOT
from tests.probe import most_sequences, start_together

STRATEGIES = {f.name: f.decoding.strategies for f in FAMILIES if f.name in GOLDENS}
FULL = ("llada", "dream", "a2d-mdlm")
VERIFIED = ("autoregressive", "self_speculation")
STRATEGIES |= dict.fromkeys(CAUSAL, VERIFIED)
CONTEXT = 128


def random_request(chance, family, strategy):
    mask = GOLDENS[family]["mask_id"] or 7
    length = chance.choice([1, 2, 31, 32, 33, 100, CONTEXT - 5])
    request = {
        "prompt": [chance.choice([mask, chance.randrange(8, 256)]) for _ in range(length)],
        "strategy": strategy,
        "max_tokens": chance.choice([1, 2, 7, 32, 45]),
        "temperature": chance.choice([0, 0.7, 50]),
        "top_k": chance.choice([0, 1, 20]),
        "repetition_penalty": chance.choice([1, 1.3]),
        "seed": chance.randrange(100),
        "block_size": chance.choice([None, 1, 3, 16, 64]),
        "sub_block_size": chance.choice([None, None, 1, 5]),
        "threshold": chance.choice([None, 0, 0.5, 1]),
        "remask_threshold": chance.choice([0, 0, 0.6, 1]),
        chance.choice(["steps", "steps_per_block"]): chance.choice([None, 1, 3, 200]),
        "logprobs": True,
    }
    return request | ({"suffix": [mask, 70]} if family in FULL and chance.random() < 0.3 else {})


@pytest.mark.parametrize(
    ("family", "strategy"), [(family, s) for family, each in STRATEGIES.items() for s in each]
)
def test_it_ends_leaves_no_mask_and_keeps_the_prompt(golden_engine, family, strategy):
    engine, runtime = golden_engine(family, max_context=CONTEXT)
    chance, golden = random.Random(family + strategy), GOLDENS[family]
    for _ in range(20):
        request = random_request(chance, family, strategy)
        prompt = np.array(request["prompt"])
        room = min(request["max_tokens"], CONTEXT - len(prompt) - len(request.get("suffix", ())))
        runtime.batches.clear()

        frames = list(engine.stream(diffusing=True, **request))

        reply = Reply.join(frames)
        is_cut = len(reply.token_ids) == room or "raise steps" in (reply.warning or "")
        assert reply.finish_reason == ("length" if is_cut else "stop")
        if request.get("steps") and strategy not in VERIFIED:
            assert reply.passes <= request["steps"]
        assert len(reply.logprobs) == len(reply.token_ids) <= room
        assert not {golden["mask_id"], *golden["stop_ids"]} & set(reply.token_ids)
        assert [span.state for span in reply.canvas] == ["settled"]
        for earlier, later in itertools.pairwise(frames):
            assert later.canvas[0].text.startswith(earlier.canvas[0].text)
        for batch in runtime.batches:
            of_prompt = batch.positions < len(prompt)
            assert (batch.input_ids[of_prompt] == prompt[batch.positions[of_prompt]]).all()


@pytest.mark.parametrize("family", GOLDENS)
def test_strategies_lengths_and_phases_share_steps_unharmed(golden_engine, family):
    chance = random.Random(family)
    requests = [
        random_request(chance, family, chance.choice(STRATEGIES[family])) for _ in range(20)
    ]
    alone, _ = golden_engine(family, max_context=CONTEXT, prefix_cache_mb=0)
    pages = 7 * len(prepare_bundle(ROOT / family).program().layout.windows)
    engine, runtime = golden_engine(family, max_context=CONTEXT, max_batch=5, pages=pages)

    replies = [Reply.join(stream) for stream in start_together(engine, requests)]

    assert [r.token_ids for r in replies] == [alone.generate(**r).token_ids for r in requests]
    assert most_sequences(runtime) > 2


@pytest.mark.parametrize(
    ("family", "block_size", "added", "reused"),
    [
        ("nemotron", 8, 5, 42),
        ("sdar", 4, 5, 40),
        ("sdar", 8, 5, 0),  # another grid
        ("fast-dllm-v2", 4, 5, 40),
        ("a2d-bd3lm", 4, 4, 42),
        ("a2d-bd3lm", 4, 5, 0),  # its grid moves with the prompt's end
        ("llada", 4, 4, 0),
        ("llada2", 4, 5, 40),
        ("diffusion-gemma", 8, 5, 42),
    ],
)
def test_a_prefix_is_reused_wherever_that_is_exact(
    golden_engine, family, block_size, added, reused
):
    engine, _ = golden_engine(family)
    prompt = list(range(40, 82))
    engine.generate(prompt, block_size=4, max_tokens=8)
    request = {
        "prompt": prompt + [200] * added,
        "block_size": block_size,
        "max_tokens": 16,
        "seed": 0,
    }

    reply = engine.generate(**request)

    assert reply.cached_tokens == reused
    assert reply.token_ids == golden_engine(family)[0].generate(**request).token_ids


@pytest.mark.parametrize("family", ["sdar", "a2d-bd3lm"])
def test_a_commit_takes_no_pass_of_its_own(golden_engine, family):
    engine, runtime = golden_engine(family)
    options = {"strategy": "threshold", "threshold": 0, "block_size": 4}
    assert engine.generate([70] * 8, max_tokens=12, **options).finish_reason == "length"
    assert [len(batch.input_ids) for batch in runtime.batches] == [12, 8, 8]


def test_nemotron_samples_the_same_text_with_drafts_as_autoregressively(golden_engine):
    engine, _ = golden_engine("nemotron")
    for seed in range(5):
        options = {"temperature": 0.9, "top_p": 0.9, "seed": seed, "max_tokens": 40}
        expected = engine.generate([70, 71], strategy="autoregressive", **options)
        assert engine.generate([70, 71], **options).token_ids == expected.token_ids


def test_a_mask_is_drawn_from_the_models_distribution(golden_engine):
    engine, _ = golden_engine("a2d-bd3lm")
    options = {"prompt": [70, 71], "max_tokens": 1, "temperature": 2, "top_k": 3}
    ids, logprobs = zip(
        *engine.generate(top_logprobs=3, seed=0, **options).top_logprobs[0], strict=True
    )
    drawn = [engine.generate(seed=seed, **options).token_ids for seed in range(1000)]
    expected = 1000 * special.softmax(np.array(logprobs) / 2)
    assert stats.chisquare([drawn.count([id_]) for id_ in ids], expected).pvalue > 0.01


@pytest.mark.parametrize("family", FULL)
def test_infilling_may_start_with_nothing(golden_engine, family):
    reply = golden_engine(family)[0].generate("", suffix="the end", max_tokens=4)
    assert (reply.prompt_tokens, reply.finish_reason is None) == (1, False)


def test_schedules_follow_their_authors():
    assert list(even_schedule(8, 8, 3)) == [3, 3, 2]
    assert list(even_schedule(2, 2, 5)) == [1, 1]
    assert list(time_schedule(4, 4, 4)) == [1, 1, 2]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (
            "llada",
            {"strategy": "self_speculation"},
            "llada has no strategy 'self_speculation': use",
        ),
        ("sdar", {"strategy": "threshold_dual_cache"}, "sdar has no strategy"),
        ("nemotron", {"suffix": [70]}, "needs a full-attention model"),
        ("sdar", {"block_size": 65}, "at most 64"),
        ("llada", {"suffix": "a" * 1023}, "the prompt has 1025 tokens"),
        ("llada", {"suffix": [999]}, "outside the vocabulary"),
    ],
)
def test_what_a_family_cannot_do_is_named(golden_engine, family, options, message):
    with pytest.raises(InvalidRequest, match=message):
        golden_engine(family)[0].generate("hi", **options)


@pytest.mark.parametrize("steps", [1, 2, 5, 12])
@pytest.mark.parametrize("family", [f for f in STRATEGIES if set(STRATEGIES[f]) - set(VERIFIED)])
def test_steps_is_a_maximum(golden_engine, family, steps):
    engine, _ = golden_engine(family)
    for strategy in set(STRATEGIES[family]) - set(VERIFIED):
        options = {"strategy": strategy, "threshold": 1, "remask_threshold": 1, "max_tokens": 100}
        reply = engine.generate([70] * 5, steps=steps, **options)
        assert 1 <= reply.passes <= steps
        if reply.finish_reason == "length" and reply.completion_tokens < 100:
            assert family not in FULL
            assert f"cut after {steps} passes: raise steps or block_size" in reply.warning


@pytest.mark.parametrize("family", GOLDENS)
def test_steps_goes_with_an_update_that_needs_no_pass(golden_engine, family):
    engine, _ = golden_engine(family)
    text = "<|original_code|>a\nc<|/original_code|><|update_snippet|>a\nb\nc<|/update_snippet|>"
    for strategy in STRATEGIES[family]:
        options = {"task": "apply", "strategy": strategy, "steps": 4}
        reply = engine.generate(messages=[{"role": "user", "content": text}], **options)
        assert (reply.text, reply.passes) == ("a\nb\nc", 0)


def test_a_cut_answer_keeps_the_prompts_warning(golden_engine):
    engine, _ = golden_engine("sdar", max_context=256)
    options = {"task": "fim", "suffix": "y = 2\n" * 200, "max_tokens": 40, "steps": 1}
    reply = engine.generate("x = ", ignore_eos=True, **options)
    assert "suffix" in reply.warning
    assert "cut after 1 passes" in reply.warning
