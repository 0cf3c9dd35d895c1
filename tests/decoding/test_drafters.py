"""A draft model changes how many passes an answer takes, and nothing else."""

import logging
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from remask import Engine
from remask.decoding.drafters import draft_model
from remask.decoding.drafters.base import Draft, DraftToken
from remask.decoding.drafters.draft_model import DenoiserDrafter
from remask.decoding.drafters.lookup import TextDrafter
from remask.engine.latency import LatencyModel
from remask.errors import ModelError
from remask.loading import pairs
from remask.loading.models import prepare_bundle
from remask_client import Client, Reply
from tests import probe, tiny
from tests.files import edit_json
from tests.goldens import ROOT
from tests.probe import most_sequences, poison_page, random_request, start_together
from tests.servers import serving

PROMPT = tiny.random_ids(20)
OPTIONS = [
    {},
    {"temperature": 0.75},
    {"temperature": 1.0, "top_k": 3, "top_p": 0.9},
    {"temperature": 0.4, "repetition_penalty": 0.6, "frequency_penalty": 0.3},
    {"temperature": 0.7, "regex": "([a-m]{2,5} = [0-9]{3}; )+", "presence_penalty": 1},
    {"top_logprobs": 2, "stop": ["zz"]},
]


@pytest.fixture(scope="module")
def near_model(tmp_path_factory, tiny_model):
    """The tiny model with noise on its weights, so that the two agree about two times in three."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("near") / "model")
    tensors, chance = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    noisy = {
        n: t.astype("f") + chance.normal(0, 0.012, t.shape).astype("f") for n, t in tensors.items()
    }
    save_file(noisy, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def near(tmp_path_factory, near_model):
    adapter = tiny.write_adapter(tmp_path_factory.mktemp("adapter"), near_model)
    return prepare_bundle(near_model, adapter=adapter)


def plain(engine, **request):
    return engine.generate(**request | {"strategy": "autoregressive"})


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_text_is_the_autoregressive_one_in_fewer_passes(probed, near, options):
    engine, runtime = probed(drafter=near)
    request = {"prompt": PROMPT, "max_tokens": 150, "seed": 3, "copy_guesses": False, **options}
    expected = plain(engine, **request)
    assert not runtime.of_drafter.batches
    for width in (None, 4):
        reply = engine.generate(width=width, **request)
        assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)
        assert reply.passes < 0.75 * expected.passes


def test_a_draft_model_reads_only_a_window_of_a_long_text(probed, near, monkeypatch):
    monkeypatch.setattr(draft_model, "_WINDOW", 80)
    engine, runtime = probed(drafter=near)
    request = {"prompt": tiny.random_ids(600), "max_tokens": 200, "stop_ids": [], "width": 4}
    reply, expected = engine.generate(copy_guesses=False, **request), plain(engine, **request)
    assert reply.token_ids == expected.token_ids
    assert reply.passes < expected.passes
    batches = runtime.of_drafter.batches
    assert max(batch.lengths.max() for batch in batches) < 2 * 80 + 64
    assert sum(len(batch.input_ids) > 32 for batch in batches) > 1  # the window has moved


@pytest.mark.parametrize("runtime_name", ["native", "onnxruntime", "torch"])
def test_a_model_that_drafts_for_itself_is_always_right(probed, tiny_model, runtime_name):
    """Also when sampled, since the two share their noise."""
    bundle = prepare_bundle(tiny_model)
    engine, _ = probed(bundle, runtime=runtime_name, drafter=bundle)
    options = {"temperature": 1, "seed": 1, "repetition_penalty": 1.2, "copy_guesses": False}
    reply = engine.generate(PROMPT, max_tokens=41, stop_ids=[], width=32, **options)
    assert reply.tokens_per_pass > 6


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_deep_branch_of_a_tree_is_verified_under_its_own_history(engine, monkeypatch, options):
    request = {"prompt": PROMPT, "max_tokens": 40, "seed": 3, **options}
    expected = plain(engine, **request)

    def propose(self, state, most, masks):
        yield from ()
        ahead = expected.token_ids[len(state.tokens) - len(PROMPT) :][: min(most, 4)]
        if len(ahead) < 4:
            return Draft()
        right = [DraftToken(0.9, id_, None) for id_ in ahead]
        wrong = DraftToken(0.9, ahead[1] ^ 1, None)
        branches = [(1, right[1]), (0, wrong), (3, wrong), (3, right[2]), (6, right[3])]
        return Draft([right[0], wrong], branches)

    monkeypatch.setattr(TextDrafter, "propose", propose)
    reply = engine.generate(width=32, **request)
    assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)
    assert reply.passes <= (0.6 if "regex" in options else 0.3) * expected.passes


@pytest.mark.parametrize("pages", [None, 9])
@pytest.mark.default_cases("9")
def test_drafts_are_batched_across_requests_and_leak_no_page(probed, near, pages):
    chance = random.Random(pages)
    requests = [random_request(chance, 160) | {"strategy": None} for _ in range(30)]
    engine, runtime = probed(drafter=near, max_context=160, max_batch=5, pages=pages)

    replies = [Reply.join(stream) for stream in start_together(engine, requests)]

    assert [r.token_ids for r in replies] == [plain(engine, **r).token_ids for r in requests]
    assert most_sequences(runtime.of_drafter) > 1
    pool = engine._draft_model.pages.cache.pool
    assert pool.num_available == pool.size


def test_the_drafter_has_a_prefix_cache_and_delays_no_first_token(probed, near):
    engine, runtime = probed(drafter=near)
    prompt, drafter = tiny.random_ids(700), runtime.of_drafter
    engine.generate(prompt, max_tokens=1)
    assert not drafter.batches
    first = engine.generate(prompt, max_tokens=60, copy_guesses=False)
    assert sum((batch.positions < 700).sum() for batch in drafter.batches) == 700
    drafter.batches.clear()
    second = engine.generate(prompt, max_tokens=60, copy_guesses=False)
    assert min(batch.positions.min() for batch in drafter.batches) >= 700
    assert second.token_ids == first.token_ids
    assert second.tokens_per_pass > 1.5


def test_under_load_it_drafts_nothing(probed, near, monkeypatch):
    monkeypatch.setattr(probe, "FIXED_LATENCY", LatencyModel({1: 0.02, 4: 0.02, 32: 0.16}))
    engine, runtime = probed(drafter=near)
    requests = [{"prompt": [n], "max_tokens": 30, "regex": "[a-z]{30}"} for n in range(8)]
    for stream in start_together(engine, requests):
        Reply.join(stream)
    assert not runtime.of_drafter.batches
    engine.generate(**requests[0])
    assert runtime.of_drafter.batches


@pytest.mark.parametrize("fault", ["pass", "nan", "propose", "observe"])
def test_a_drafter_that_fails_costs_no_answer(probed, near, monkeypatch, caplog, fault):
    engine, runtime = probed(drafter=near)
    drafter = runtime.of_drafter
    requests = [{"prompt": [n] * 40, "max_tokens": 60, "copy_guesses": False} for n in range(3)]

    def spoil(batch):
        if len(drafter.batches) % 3 == 0 and fault == "pass":
            raise MemoryError
        if len(drafter.batches) % 3 == 0 and fault == "nan":
            poison_page(drafter.inner, batch.block_tables[0, 0, 0])

    drafter.before_pass = spoil
    if fault in ("propose", "observe"):
        monkeypatch.setattr(DenoiserDrafter, fault, lambda *_: 1 / 0)
    with caplog.at_level(logging.ERROR):
        replies = [Reply.join(stream) for stream in start_together(engine, requests)]

    assert [r.token_ids for r in replies] == [plain(engine, **r).token_ids for r in requests]
    assert bool(caplog.records) == (fault != "nan")
    drafter.before_pass = lambda batch: None
    monkeypatch.undo()
    assert engine.generate(**requests[0], width=8).tokens_per_pass > 1.5


@pytest.mark.parametrize("family", ["sdar", "fast-dllm-v2", "nemotron"])
def test_a_block_diffusion_model_drafts_too(probed, tmp_path, tiny_model, caplog, family):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "config.json", mask_token_id=0)
    drafter = prepare_bundle(ROOT / family if family == "nemotron" else folder, family=family)
    target = drafter if family == "nemotron" else prepare_bundle(tiny_model)
    engine, runtime = probed(target, drafter=drafter)
    request = {"prompt": [70] * 45, "max_tokens": 50, "copy_guesses": False}
    reply = engine.generate(width=8, **request)
    assert reply.token_ids == plain(engine, **request).token_ids
    assert len(runtime.of_drafter.batches) > 5
    assert "The draft model failed" not in caplog.text


@pytest.mark.parametrize(
    ("target", "drafter", "message"),
    [
        ("tiny", "nemotron", r"another vocabulary.*\d+ of 258 tokens differ.*token \d+ is"),
        ("nemotron", "llada", "llada model would compute the whole text again"),
        ("sdar", "sdar", "sdar model can't verify drafts"),
        ("tiny", "missing/folder/here", "missing/folder/here"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_at_load(tiny_model, target, drafter, message):
    with pytest.raises(ModelError, match=message):
        Engine.load(tiny_model if target == "tiny" else ROOT / target, drafter=ROOT / drafter)


def test_a_known_pair_needs_no_flag(tiny_model, near_model, monkeypatch):
    def drafter_of(**options):
        with Engine.load(tiny_model, **options) as engine:
            return engine.describe()["drafter"]

    assert drafter_of() is None
    monkeypatch.setitem(pairs.PAIRS, f"us/{tiny_model.name}", pairs.Pair([near_model]))
    assert (drafter_of(), drafter_of(drafter=False)) == ("model", None)


def test_through_triton(tmp_path, tiny_model, near_model):
    with (
        serving(tmp_path, tiny_model, f"--drafter={near_model}") as server,
        Client(server.url("grpc")) as client,
    ):
        assert client.describe()["drafter"] == "model"
        request = {"prompt": PROMPT, "max_tokens": 80, "copy_guesses": False}
        reply, expected = client.generate(width=6, **request), plain(client, **request)
    assert reply.token_ids == expected.token_ids
    assert reply.passes < 0.75 * expected.passes
