"""A GPU runs a step ahead of the host, and that changes no answer."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from remask.forward import MOST_REPEATS
from remask.loading.drafters import prepare_drafter
from remask.loading.models import prepare_bundle
from remask.runtimes import kernels
from remask.runtimes.gpu.device import Device
from remask.runtimes.kernels import results
from remask.sampling import Sampler
from remask.tasks import prepare
from remask.text.grammar.constraint import Constraint, Thinking
from remask_client import InternalError, Reply, Request
from tests import tiny
from tests.dflash import golden
from tests.goldens import ROOT
from tests.probe import probed_engine, start_together

PROMPTS = [[8 + n % 200 for n in tiny.random_ids(5 + 9 * seed, seed)] * 2 for seed in range(4)]
SAMPLINGS = [
    {"temperature": 0, "logprobs": True},
    {"temperature": 0.3, "seed": 1, "min_tokens": 9},
    {"temperature": 0.2, "seed": 2, "repetition_penalty": 0.6, "frequency_penalty": 0.05},
    {"temperature": 0.7, "seed": 3, "top_k": 2},
]
# The model, its drafter, and the requests' options.
DECODERS = {
    "plain": (golden.TARGET, None, {"strategy": "autoregressive"}),
    "lookup": (golden.TARGET, None, {}),
    "head": (golden.TARGET, golden.HEAD, {}),
    "draft-model": (golden.TARGET, golden.TARGET, {"copy_guesses": False}),
    "own-masks": (ROOT / "nemotron", None, {"block_size": 4}),
    "own-masks-drafter": (ROOT / "nemotron", ROOT / "nemotron", {}),
    "blocks": (ROOT / "sdar", None, {"strategy": "threshold", "block_size": 16, "threshold": 0.99}),
    "shifted": (ROOT / "fast-dllm-v2", None, {"block_size": 16, "sub_block_size": 16}),
    "full": (ROOT / "llada", None, {"strategy": "threshold_dual_cache", "block_size": 16}),
    "entropy": (ROOT / "dream", None, {"strategy": "entropy", "steps": 12}),
}
MASKED = ("blocks", "shifted", "full", "entropy")


@pytest.fixture
def open_engine():
    engines = []

    def open_(decoder, runtime="torch", **limits):
        model, drafter, _ = DECODERS[decoder]
        bundle = prepare_bundle(model)
        drafter = drafter and prepare_drafter(drafter, bundle, on_cpu=True)
        limits = {"max_context": 192, "max_batch": 4, "batch_invariant": True} | limits
        engines.append(probed_engine(bundle, runtime, drafter=drafter, **limits))
        return engines[-1]

    yield open_
    for engine, _ in engines:
        engine.close()


def answers(engine, decoder, max_tokens=40, **options):
    options = DECODERS[decoder][2] | {"max_tokens": max_tokens, "ignore_eos": True} | options
    requests = [{"prompt": p, **s, **options} for p, s in zip(PROMPTS, SAMPLINGS, strict=True)]
    if decoder in MASKED:  # few at a time, since all wait whenever one is near the end of its block
        groups = (
            start_together(engine, group) for group in (requests[:1], requests[1:2], requests[2:])
        )
        return [Reply.join(each) for group in groups for each in group]
    return [Reply.join(each) for each in start_together(engine, requests)]


def ids_of(replies):
    return [each.token_ids for each in replies]


def is_ahead(batch):
    return any(each.carry and each.carry.is_ahead for each in batch.samplings)


@pytest.mark.parametrize("decoder", DECODERS)
def test_answers_are_those_of_a_runtime_that_waits(open_engine, decoder):
    is_masked = decoder in MASKED
    engine, runtime = open_engine(decoder)
    options = {"repetition_penalty": 1, "frequency_penalty": 0} if is_masked else {}
    found = answers(engine, decoder, **options)
    expected = answers(open_engine(decoder, "native")[0], decoder, **options)
    assert ids_of(found) == ids_of(expected)
    assert found[0].logprobs == pytest.approx(expected[0].logprobs, abs=1e-3)
    assert sum(map(is_ahead, runtime.batches)) > len(runtime.batches) / (8 if is_masked else 2)
    if is_masked:
        assert [each.passes for each in found] == [each.passes for each in expected]


@pytest.mark.parametrize("decoder", ["head", "draft-model"])
def test_drafts_on_the_device_are_accepted_as_often(open_engine, decoder):
    options = {"width": 4, "copy_guesses": False, "repetition_penalty": 1, "frequency_penalty": 0}
    found, expected = (
        [each.passes for each in answers(open_engine(decoder, runtime)[0], decoder, **options)]
        for runtime in ("torch", "native")
    )
    assert found == expected
    assert min(found) < 30


@pytest.fixture
def prepared_with(monkeypatch):
    """Changes fields of every prepared prompt, which need no tokenizer then."""

    def change(fields_for):
        def changed(request, model):
            prepared = prepare(request, model)
            return replace(prepared, **fields_for(prepared))

        monkeypatch.setattr("remask.engine.core.prepare", changed)

    return change


@pytest.mark.parametrize("decoder", ["lookup", "own-masks"])
def test_a_prediction_is_found_on_the_device(open_engine, prepared_with, decoder):
    engine, _ = open_engine(decoder)
    request = {"max_tokens": 90, "temperature": 2, "seed": 0, "ignore_eos": True, "block_size": 16}
    ids = engine.generate(PROMPTS[1], **request).token_ids
    prepared_with(lambda _: {"prediction": ids[:40] + ids[43:]})
    predicted = engine.generate(PROMPTS[1], copy_guesses=False, **request)
    assert predicted.token_ids == ids
    assert predicted.passes < 30


@pytest.mark.parametrize("decoder", ["plain", "draft-model", "own-masks", "blocks"])
def test_a_stop_or_a_forced_token_discards_the_step_ahead(open_engine, prepared_with, decoder):
    engines = [open_engine(decoder, runtime)[0] for runtime in ("torch", "native")]
    stop = answers(engines[1], decoder, repetition_penalty=1, frequency_penalty=0)[3].token_ids[3]
    thinking = Thinking(9, 10, is_open=True, budget=7)
    for fields_for in (
        lambda _: {"stop_ids": {stop}},
        lambda _: {"constraint": Constraint(256, (), thinking=thinking)},
        lambda _: {},  # on the pages that those left in the prefix cache
    ):
        prepared_with(fields_for)
        found, expected = (
            ids_of(answers(each, decoder, 20, repetition_penalty=1, frequency_penalty=0))
            for each in engines
        )
        assert found == expected


@pytest.mark.parametrize("decoder", ["plain", "lookup", "head"])
def test_repeated_batches_give_the_same_answers(open_engine, prepared_with, monkeypatch, decoder):
    """On a CPU the host never waits for a pass, so it asks for as many repeats as it can have."""
    monkeypatch.setattr(Device, "most_repeats", MOST_REPEATS)
    engines = [open_engine(decoder, each, max_context=768)[0] for each in ("torch", "native")]
    options = {"repetition_penalty": 1, "frequency_penalty": 0}
    if decoder == "head":  # then both runtimes make the same drafts
        options |= {"width": 4, "copy_guesses": False}
    found, expected = (answers(each, decoder, 100, **options) for each in engines)
    assert ids_of(found) == ids_of(expected)
    assert found[0].logprobs == pytest.approx(expected[0].logprobs, abs=1e-3)
    if decoder != "lookup":
        assert [each.passes for each in found] == [each.passes for each in expected]
    assert engines[0]._runner.further_runs > 4
    with_penalties = [ids_of(answers(each, decoder, 24)) for each in engines]
    assert with_penalties[0] == with_penalties[1]

    stop = max(ids := expected[3].token_ids[:40], key=ids.index)  # the one that is first seen last
    thinking = Thinking(9, 10, is_open=True, budget=27)
    for fields_for in (
        lambda _: {"stop_ids": {stop}},
        lambda _: {"constraint": Constraint(256, (), thinking=thinking)},
    ):
        prepared_with(fields_for)
        ours, theirs = (ids_of(answers(each, decoder, **options)) for each in engines)
        assert ours == theirs


def test_a_nan_in_a_rejected_row_of_a_repeat_fails_its_own_sequence():
    sampling = Sampler(Request(prompt=[0]), 0).at_offsets([], [], range(2))
    tables = np.zeros((2, 4, results.SOFT_EMBEDDING), np.float32)
    tables[:, :, 0] = [[5, 6, 7, 8], [1, 2, 3, 4]]
    tables[:, :, results.INPUT] = [[9, 5, 9, 0], [6, 0, 7, 3]]
    tables[0, 3, 3] = np.nan
    first, second = results.split_tables(list(tables), [sampling] * 2)
    assert (first.tokens(9), first.kept(), first.is_finite) == ([5, 6, 1], [2, 1], True)
    assert (second.tokens(9), second.kept(), second.is_finite) == ([7, 3, 4], [1, 2], False)


def test_a_fault_in_queueing_a_step_ahead_changes_no_answer(open_engine):
    engine, runtime = open_engine("head")
    expected = ids_of(answers(engine, "head"))

    def fail_now_and_then(batch):
        if is_ahead(batch) and not len(runtime.batches) % 3:
            raise MemoryError

    runtime.before_pass = fail_now_and_then
    assert ids_of(answers(engine, "head")) == expected


def test_a_request_that_cannot_be_packed_fails_alone(open_engine):
    engine, runtime = open_engine("plain")
    expected = engine.generate(PROMPTS[0], max_tokens=20, temperature=0).token_ids

    def fail(batch):
        if any(each.sampler.seed == 5 and each.noise_keys[0] > 8 for each in batch.samplings):
            raise MemoryError

    runtime.before_pass = fail
    request = {"prompt": PROMPTS[0], "max_tokens": 20, "temperature": 0}
    good, bad = start_together(engine, [request, request | {"seed": 5}])
    assert Reply.join(good).token_ids == expected
    with pytest.raises(InternalError):
        Reply.join(bad)


@pytest.mark.parametrize("decoder", ["lookup", "draft-model", "shifted", "entropy"])
def test_the_kernels_equal_their_references(open_engine, interpreted, monkeypatch, decoder):
    """Each runs on a copy of what its reference gets, at every step of real decoding."""
    monkeypatch.delenv("TRITON_INTERPRET")
    ours, theirs, steps = kernels.triton_kernels(), kernels.reference_kernels(), []

    def compared(name):
        def run(inputs, texts, last):
            steps.append(name)
            buffers = [inputs.heap._base, texts, *([last] if name == "accept" else [])]
            before = [each.clone() for each in buffers]
            with monkeypatch.context() as patch:
                patch.setenv("TRITON_INTERPRET", "1")
                getattr(ours, name)(inputs, texts, last)
            found = [each.clone() for each in buffers]
            for each, old in zip(buffers, before, strict=True):
                each.copy_(old)
            getattr(theirs, name)(inputs, texts, last)
            torch.testing.assert_close(found, buffers, atol=0, rtol=0, equal_nan=True)

        return run

    engine, runtime = open_engine(decoder)
    for each in filter(None, (runtime, runtime.of_drafter)):
        each.inner._kernels = theirs._replace(
            resolve=compared("resolve"), accept=compared("accept")
        )
    options = (
        {"width": 4}
        if decoder in ("lookup", "draft-model")
        else {"frequency_penalty": 0, "repetition_penalty": 1}
    )
    answers(engine, decoder, 12, **options)
    assert any(map(is_ahead, runtime.batches))
    assert steps.count("resolve") == steps.count("accept") >= len(runtime.batches)
