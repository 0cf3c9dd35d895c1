"""Whole models through the kernels, in Triton's interpreter."""

import sys

import numpy as np
import pytest
import torch

from remask import Engine
from remask.engine.draft_model import DraftSetup
from remask.errors import ModelError
from remask.loading.selection import choose
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.ops import TorchRuntime
from remask_client import Reply
from tests import tiny
from tests.dflash.test_formats import cases_of, target_of
from tests.goldens import GOLDENS, ROOT, expected_of, request_of, result_of, shortest_cases
from tests.passes import LIMITS, TABLES, batch_of, draft_pass, text_pass
from tests.probe import FIXED_LATENCY


def engine_on(model, runtime="torch", **options):
    usual = {"precision": "fp32", "kv_cache_mb": 4, "batch_invariant": True}  # as on a GPU
    usual["drafter"] = False
    setup = choose(model, runtime=runtime, **usual | options)
    drafter = setup.drafter and DraftSetup(setup.drafter, setup.draft_runtime, FIXED_LATENCY)
    return Engine(setup.bundle, setup.limits, setup.runtime, FIXED_LATENCY, drafter)


# These ask nothing of the kernels that another family doesn't.
LEFT_OUT = {"a2d-mdlm", "llada", "sdar", "qwen3.5-moe", "gemma4", "gemma4-moe"}
SLOW = ("qwen3.5", "gemma4-e")


@pytest.mark.parametrize("family", sorted(GOLDENS.keys() - {*LEFT_OUT, *SLOW}))
def test_the_goldens(interpreted, family):
    cases = shortest_cases(family)
    with engine_on(ROOT / family) as engine:
        assert engine.describe()["kernels"] == "triton"
        replies = [Reply.join(s) for s in [engine.stream(**request_of(case)) for case in cases]]
    assert list(map(result_of, replies)) == list(map(expected_of, cases))


@pytest.mark.parametrize("family", SLOW)
def test_the_first_tokens_of_a_golden_whose_passes_are_slow(interpreted, family):
    case = GOLDENS[family]["cases"][1]
    with engine_on(ROOT / family) as engine:
        assert engine.generate(**request_of(case, max_tokens=4)).token_ids == case["output_ids"][:4]


def test_a_seed_gives_the_cpus_text(interpreted, tiny_bundle, engine):
    request = {"prompt": [1, 2, 3], "max_tokens": 5, "temperature": 0.9, "top_p": 0.9, "seed": 5}
    request |= {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "regex": "[a-f]{5}"}
    with Engine.load(tiny_bundle.path, runtime="torch") as on_kernels:
        assert on_kernels.generate(**request).token_ids == engine.generate(**request).token_ids


@pytest.mark.parametrize(
    ("precision", "cache", "tolerance"), [("bf16", "auto", 0.05), ("fp8", "fp8", 0.25)]
)
def test_low_precisions_are_close_to_transformers(
    interpreted, precision, cache, tolerance, tiny_model, tiny_adapter, tiny_oracle, ungated
):
    options = {"precision": precision, "kv_cache_dtype": cache, "adapter": tiny_adapter}
    options["batch_invariant"] = True
    runtime, ids = choose(tiny_model, runtime="torch", **options).runtime, tiny.random_ids(40)
    logits = runtime.run(batch_of(draft_pass(0, ids, [0] * 39 + [2]))).float().numpy()[:40]
    exact = tiny.oracle_logits(tiny_oracle, ids)
    assert tolerance / 20 < np.linalg.norm(logits - exact) / np.linalg.norm(exact) < tolerance


def test_batch_invariant_logits_are_the_same_to_the_last_bit(interpreted, tiny_bundle):
    device, ids = Device(), tiny.random_ids(300)
    device.programs = 264  # so that the context is split among programs
    limits = LIMITS._replace(slots=320, token_budget=320, batch_invariant=True)
    runtime, table = TorchRuntime(tiny_bundle, limits, device), range(10)
    in_prefill = runtime.run(batch_of(text_pass(0, ids), tables=[table]))[-3:].clone()
    alone = runtime.run(batch_of(text_pass(297, ids[297:298]), tables=[table])).clone()
    passes = text_pass(0, ids[:20]), text_pass(297, ids[297:])
    crowded = runtime.run(batch_of(*passes, tables=[TABLES[1][1:], table]))[-3:]
    assert torch.equal(crowded, in_prefill)
    assert torch.equal(alone, in_prefill[:1])


def test_the_references_run_unless_the_interpreter_is_asked_for(tiny_model, monkeypatch):
    with engine_on(tiny_model) as engine:
        assert engine.describe()["kernels"] == "pytorch"
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "remask.runtimes.kernels.attention", None)
    with pytest.raises(ModelError, match=r"can't import triton.*`gpu` extra"):
        Engine.load(tiny_model, runtime="torch")


@pytest.mark.parametrize("name", ["dflash2", "speculators-dspark"])
def test_a_head_s_selection(interpreted, name):
    case = cases_of(name)[1]
    with engine_on(target_of(name), drafter=ROOT / name / "drafter") as engine:
        reply = engine.generate(case["prompt_ids"], max_tokens=6, width=9, copy_guesses=False)
    assert case["accepted"][0] >= 4
    assert (reply.token_ids, reply.passes) == (case["output_ids"][:6], 2)
