"""Qwen3.5's tower and M-RoPE, and all that the engine does with a prompt that has images."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from remask import Engine
from remask.images.encoder import ImageEncoder
from remask.loading.models import prepare_bundle
from remask_client import (
    Cancelled,
    ContextLengthExceeded,
    DeadlineExceeded,
    InvalidRequest,
    Reply,
    Request,
)
from tests.goldens import ROOT
from tests.gpu.conftest import gpus  # noqa: F401  (a fixture)
from tests.images.common import QWEN, asking, golden_of, noise, request_of, saved
from tests.probe import start_together

GOLDEN = golden_of(QWEN)
CASES = GOLDEN["cases"]
REQUESTS = [request_of(QWEN, case) for case in CASES]
EXPECTED = [case["output_ids"] for case in CASES]
PICTURE = saved(noise(40, 32))


@pytest.fixture(scope="module")
def engine():
    with Engine.load(QWEN, drafter=False) as engine:
        yield engine


def together(engine, **options):
    started = start_together(engine, [each | options for each in REQUESTS])
    return [Reply.join(each).token_ids for each in started]


@pytest.mark.parametrize("runtime", ["native", "onnxruntime", "torch"])
def test_the_golden_matches_alone_from_the_cache_and_in_a_batch(runtime):
    with Engine.load(QWEN, runtime=runtime, drafter=False, max_num_batched_tokens=48) as engine:
        for case, request in zip(CASES, REQUESTS, strict=True):
            assert engine.tokenize(messages=request["messages"]) == case["prompt_ids"]
            reply = engine.generate(**request, logprobs=True)
            assert (reply.token_ids, reply.prompt_tokens) == (
                case["output_ids"],
                len(case["prompt_ids"]),
            )
            np.testing.assert_allclose(
                reply.logprobs, case["logprobs"][: len(reply.logprobs)], atol=2e-3
            )
        hits = engine.stats()["prefix_cache_hits"]
        assert together(engine) == EXPECTED
        assert engine.stats()["prefix_cache_hits"] > hits + 50 * len(CASES)
        assert engine.stats()["images_encoded"] == len(GOLDEN["images"])


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["torch", "onnxruntime-gpu", "tensorrt"])
def test_it_matches_in_a_gpus_graphs_beside_text(gpus, runtime, engine):  # noqa: F811
    text = {"prompt": "a stone", "max_tokens": 40}
    options = {"precision": "fp32", "max_context": 256, "batch_invariant": False, "drafter": False}
    with Engine.load(QWEN, runtime=runtime, **options) as on_gpu:
        found = [
            Reply.join(each).token_ids for each in start_together(on_gpu, [*REQUESTS[:3], text])
        ]
    assert found == [*EXPECTED[:3], engine.generate(**text).token_ids]


@pytest.mark.slow
def test_it_matches_on_two_ranks():
    with Engine.load(QWEN, tensor_parallel_size=2, drafter=False) as engine:
        assert together(engine) == EXPECTED


@pytest.mark.parametrize("drafter", [QWEN, "mtp"])
def test_drafts_leave_the_text_as_it_is(drafter):
    with Engine.load(QWEN, drafter=drafter) as engine:
        assert together(engine, width=6) == EXPECTED
        assert engine.stats()["drafter_draft_tokens"] > 50


def test_accepted_drafts_have_the_positions_that_follow_an_image(engine):
    reply = engine.generate(**REQUESTS[0], prediction=CASES[0]["output_text"], width=8)
    assert reply.token_ids == EXPECTED[0]
    assert reply.passes < len(EXPECTED[0]) / 2


def test_preempted_sequences_resume(engine):
    longer = {"max_tokens": 60, "ignore_eos": True}
    with Engine.load(QWEN, drafter=False, max_context=192, kv_cache_mb=0.9) as small:
        assert together(small, **longer) == together(engine, **longer)
        assert small.stats()["preemptions"]


def test_a_later_turn_neither_encodes_nor_prefills_the_image_again(engine):
    chat = asking(saved(noise(80, 72, seed=5)), "what is it?")
    first = engine.generate(messages=chat, max_tokens=4)
    encoded = engine.stats()["images_encoded"]
    chat += [{"role": "assistant", "content": "a"}, {"role": "user", "content": "and?"}]
    assert engine.generate(messages=chat, max_tokens=1).cached_tokens >= first.prompt_tokens - 1
    assert engine.stats()["images_encoded"] == encoded
    assert engine.generate(messages=chat, max_tokens=1, cache_salt="other").cached_tokens == 0
    assert engine.stats()["images_encoded"] == encoded + 1


def test_a_strategy_that_needs_an_adapter_is_not_offered_without_one(engine):
    assert engine.describe()["strategies"] == ["self_speculation", "autoregressive"]


def test_only_an_image_part_gives_a_placeholder(engine):
    typed = engine.tokenize(messages=asking("<|image_pad|>", PICTURE))
    assert typed.count(GOLDEN["image_token_id"]) == 5 * 4
    for prompt in ([1, GOLDEN["image_token_id"], 2], "a <|image_pad|> b"):
        with pytest.raises(InvalidRequest, match="the placeholder of an image"):
            engine.generate(prompt)


def test_a_tools_result_can_have_an_image(engine):
    call = {"id": "1", "function": {"name": "screenshot", "arguments": "{}"}}
    chat = [{"role": "user", "content": "look"}, {"role": "assistant", "tool_calls": [call]}]
    chat.append(asking("here:", PICTURE)[0] | {"role": "tool", "tool_call_id": "1"})
    spelt = engine.detokenize(engine.tokenize(messages=chat))
    assert f"here:<|vision_start|>{'<|image_pad|>' * 20}<|vision_end|>" in spelt


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"messages": asking(*[PICTURE] * 101)}, ContextLengthExceeded, "the limit is 100"),
        ({"messages": asking(*[PICTURE] * 60)}, ContextLengthExceeded, "the context of 1024"),
        (
            {"messages": asking(PICTURE, PICTURE[:-60])},
            InvalidRequest,
            r"image 2, in messages\[0\], is damaged",
        ),
        ({"messages": asking(saved(noise(402, 2)))}, InvalidRequest, "200 times the other"),
        (
            {"messages": asking({"type": "input_image", "file_id": "f"})},
            InvalidRequest,
            "not stored",
        ),
        ({"messages": asking(PICTURE), "task": "edit"}, InvalidRequest, "task takes no images"),
        ({"messages": asking(PICTURE), "prompt_logprobs": True}, InvalidRequest, "takes no images"),
        (
            {"messages": [asking(PICTURE)[0] | {"role": "system"}]},
            InvalidRequest,
            "only parts of type text",
        ),
    ],
)
def test_bad_input_is_refused_before_any_image_is_encoded(engine, options, error, cause):
    encoded = engine.stats()["images_encoded"]
    with pytest.raises(error, match=cause):
        engine.generate(**options, cache_salt="unseen")
    assert engine.stats()["images_encoded"] == encoded


def test_text_goes_on_while_the_tower_runs_and_an_unwanted_request_stops_it(engine, monkeypatch):
    run, answers = ImageEncoder._run, []

    def slowly(self, *arguments):
        answers.append(engine.generate("a stone", max_tokens=50, ignore_eos=True))
        return run(self, *arguments)

    monkeypatch.setattr(ImageEncoder, "_run", slowly)
    request = Request(messages=asking(*(saved(noise(40, 32, seed)) for seed in range(10, 15))))
    with pytest.raises(Cancelled):
        engine.submit(request, is_cancelled=lambda: len(answers) == 2)
    assert [each.completion_tokens for each in answers] == [50, 50]
    with pytest.raises(DeadlineExceeded):
        engine.submit(replace(request, timeout=0.001))


def test_a_template_that_takes_only_parts_still_shows_text(tmp_path):
    folder = shutil.copytree(QWEN, tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template.replace("{{ m['content'] }}", ""))
    with Engine.load(folder, drafter=False) as engine:
        assert engine.tokenize(messages=REQUESTS[3]["messages"]) == CASES[3]["prompt_ids"]


def test_a_model_without_a_tower_refuses_images(tiny_bundle):
    with Engine.load(tiny_bundle.path) as engine, pytest.raises(InvalidRequest, match="text only"):
        engine.generate(messages=asking(PICTURE))
    assert prepare_bundle(ROOT / "lfm2").vision is None
