"""Bundles and heads of format 2 give what they gave in their release, on every runtime."""

import json
from pathlib import Path

import numpy as np
import pytest

from remask import Engine
from remask.bundle.bundle import Bundle
from remask.loading.models import prepare_bundle
from remask.loading.selection import choose
from remask_client import Reply
from tests import tiny
from tests.dflash import golden
from tests.goldens import ROOT
from tests.gpu.conftest import gpus  # noqa: F401  (a fixture)
from tests.passes import draft_pass, run_alone, text_pass

STORED = Path(__file__).parent / "format-2"
LOGITS = dict(np.load(STORED / "logits.npz"))
ANSWERS = json.loads((STORED / "answers.json").read_text())
RUNTIMES = ["native", "onnxruntime", "torch", "onnxruntime-gpu", "tensorrt"]
SMALL = {"threads": 1, "kv_cache_mb": 2, "max_batch": 4}


@pytest.fixture
def runtime(request):
    if request.param in RUNTIMES[3:]:
        request.getfixturevalue("gpus")
    return request.param


def logits_of(name, runtime):
    setup, ids = (
        choose(STORED / name, runtime=runtime, max_context=128, **SMALL),
        tiny.random_ids(40),
    )
    run_alone(setup.runtime, text_pass(0, ids[:38]))
    logits = run_alone(setup.runtime, draft_pass(38, ids[38:], [2 if setup.bundle.masks else 0]))
    return logits if isinstance(logits, np.ndarray) else logits.float().numpy()


@pytest.mark.parametrize("runtime", RUNTIMES, indirect=True)
@pytest.mark.parametrize("name", [name for name in LOGITS if "fp8" not in name])
def test_an_fp32_bundle_gives_its_recorded_logits(name, runtime):
    np.testing.assert_allclose(logits_of(name, runtime), LOGITS[name], atol=1e-3)


def test_the_fp8_bundle_stays_near_its_recorded_logits(gpus):  # noqa: F811
    found, expected = logits_of("qwen2-fp8", "torch"), LOGITS["qwen2-fp8"]
    assert np.linalg.norm(found - expected) < 0.15 * np.linalg.norm(expected)


@pytest.mark.parametrize("runtime", RUNTIMES, indirect=True)
def test_the_bundle_with_experts_gives_its_recorded_answers(runtime):
    cases = ANSWERS["llada2-fp32"] if runtime in RUNTIMES[:2] else ANSWERS["llada2-fp32"][:1]
    with Engine.load(STORED / "llada2-fp32", runtime=runtime, max_context=256, **SMALL) as engine:
        streams = [engine.stream(**case["options"]) for case in cases]
        assert [Reply.join(each).token_ids for each in streams] == [c["token_ids"] for c in cases]


@pytest.mark.parametrize("runtime", RUNTIMES[:2])
@pytest.mark.parametrize("name", ["nemotron-int4", "diffusion-gemma-int8"])
def test_a_quantised_bundle_stays_near_its_recorded_answers(name, runtime):
    """Rounding differs between kernels, and one other token changes those that follow it."""
    with Engine.load(STORED / name, runtime=runtime, threads=1) as engine:
        pairs = [
            pair
            for case in ANSWERS[name]
            for pair in zip(
                engine.generate(**case["options"]).token_ids, case["token_ids"], strict=False
            )
        ]
    assert sum(found == expected for found, expected in pairs) > len(pairs) / 3


@pytest.mark.parametrize("runtime", RUNTIMES, indirect=True)
def test_the_head_drafts_as_its_authors_code_does(runtime):
    case = golden.cases_of(golden.CONFIG["block_size"])[0]
    models = {"model": STORED / "dflash-target", "drafter": STORED / "dflash-head"}
    with Engine.load(**models, runtime=runtime, **golden.LIMITS) as engine:
        reply = engine.generate(**golden.request_of(case))
    assert reply.token_ids == case["output_ids"]
    assert reply.passes <= 2 + len(case["drafts"])


@pytest.mark.parametrize("name", ["llada2-fp32", "diffusion-gemma-int8", "nemotron-int4"])
def test_a_migrated_bundle_equals_one_that_is_exported_today(name):
    family, _, precision = name.rpartition("-")
    old, new = Bundle.open(STORED / name), prepare_bundle(ROOT / family, precision=precision)
    assert (old.format_version, new.format_version) == (2, 3)
    assert old.architecture == new.architecture
    assert old.recipe.origin.fingerprint == new.recipe.origin.fingerprint
    stored = dict(old.tensors())
    # Format 3 quantises in another way. A quantised matrix W is stored as W.codes and more.
    plain = {key: array for key, array in new.tensors() if ".weight." not in key}
    assert {key for key in stored if ".weight." not in key} == plain.keys()
    for key, array in plain.items():  # the last bits of a cosine differ between machines
        np.testing.assert_allclose(array.astype("f"), stored[key].astype("f"), atol=1e-6)
