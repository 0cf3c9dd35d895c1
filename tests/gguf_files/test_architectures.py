"""Files from llama.cpp's converter give the models that they were converted from."""

import numpy as np
import pytest

from remask import Engine
from remask.loading.selection import choose
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.gguf.architectures import ARCHITECTURES
from remask_export.checkpoint.gguf.header import read_header
from tests.gguf_files.files import CONVERTED
from tests.golden.gguf import make
from tests.goldens import ROOT, expected_of, request_of, result_of, shortest_cases
from tests.passes import run_alone, text_pass
from tests.tiny import VOCAB


def test_every_architecture_has_a_converted_file():
    found = {read_header(path)[0]["general.architecture"] for path in CONVERTED.glob("*.gguf")}
    assert found == set(ARCHITECTURES)


@pytest.mark.parametrize("name", make.GOLDENS.split())
def test_a_golden_has_the_same_weights_and_answers(name):
    original, converted = Checkpoint.open(ROOT / name), Checkpoint.open(CONVERTED / f"{name}.gguf")
    assert (converted.family.name, converted.decoding) == (original.family.name, original.decoding)
    assert converted.weights.shapes == original.weights.shapes
    for weight in original.weights.shapes:
        found, expected = (each.weights.read(weight) for each in (converted, original))
        np.testing.assert_allclose(found, expected, atol=1e-6, err_msg=weight)
    case = shortest_cases(name)[0]
    with Engine.load(CONVERTED / f"{name}.gguf", kv_cache_mb=8) as engine:
        assert result_of(engine.generate(**request_of(case))) == expected_of(case)


@pytest.mark.parametrize("name", make.RANDOM)
def test_logits_match_transformers_on_the_checkpoint(name):
    expected = np.load(CONVERTED / "logits.npz")
    settings = {"kv_cache_mb": 1, "hf_overrides": {"mask_token_id": 0}}  # LLaDA-MoE's is 156,895
    setup = choose(CONVERTED / f"{name}.gguf", **settings)
    assert setup.bundle.family == ("llada-moe" if name == "llada-moe" else "causal")
    logits = run_alone(setup.runtime, text_pass(0, expected["ids"].tolist()))
    # The converter cuts Gemma's embedding to the tokenizer's size.
    np.testing.assert_allclose(logits[-4:, :VOCAB], expected[name][:, :VOCAB], atol=1e-3)
