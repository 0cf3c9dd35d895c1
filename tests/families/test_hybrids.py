"""Qwen3.5, Gemma 4 and LFM2: their goldens under every load, and their other layouts."""

import numpy as np
import pytest

from remask.errors import ModelError
from remask.loading.drafters import prepare_drafter
from remask.loading.models import prepare_bundle
from remask.loading.selection import choose
from remask_client import Reply
from tests import tiny
from tests.families.layouts import copy_golden
from tests.families.test_causal import IDS, assert_matches
from tests.files import edit_json
from tests.goldens import CAUSAL, GOLDENS, ROOT, expected_of, request_of, result_of
from tests.passes import run_alone, text_pass
from tests.probe import start_together

# tests/gpu has the other two, which share the `torch` runtime's steps or ONNX Runtime's graph.
RUNTIMES = ["native", "onnxruntime", "torch"]


def drafted(case):
    """With a prediction that is wrong at every fifth token, so some drafts are rejected."""
    wrong = "".join("?" if n % 5 == 4 else char for n, char in enumerate(case["output_text"]))
    return request_of(case, strategy="self_speculation", prediction=wrong, width=8)


def check_under_load(engine, cases, requests):
    replies = [Reply.join(stream) for stream in start_together(engine, requests)]
    assert list(map(result_of, replies)) == list(map(expected_of, cases))
    return replies


@pytest.mark.parametrize("family", CAUSAL)
def test_logits_match_the_authors(family):
    runtime = choose(ROOT / family, threads=1, kv_cache_mb=4).runtime
    for check in GOLDENS[family]["logit_checks"]:
        logits = run_alone(runtime, text_pass(0, check["context_ids"]))
        assert logits.argmax(-1).tolist() == check["argmax"]
        np.testing.assert_allclose(logits[-1], check["last_logits"], atol=1e-3)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("family", CAUSAL)
@pytest.mark.default_cases(*(f"{family}-native" for family in CAUSAL), "qwen3.5-onnxruntime")
def test_with_drafts_from_cached_prefixes_and_after_preemption(golden_engine, family, runtime):
    cases = GOLDENS[family]["cases"]
    engine, probe = golden_engine(family, runtime=runtime, max_batch=2)
    first, second = (engine.generate(**drafted(case)) for case in cases[4:6])
    assert [result_of(first), result_of(second)] == list(map(expected_of, cases[4:6]))
    assert second.cached_tokens == 129
    assert first.passes < first.completion_tokens

    urgent = []

    def interrupt(batch):
        if len(probe.batches) % 7 == 0:
            urgent.append(engine.stream([9], max_tokens=1, priority=-1))

    probe.before_pass = interrupt
    check_under_load(engine, cases, map(drafted, cases))
    assert engine.stats()["preemptions"] > 2


@pytest.mark.parametrize("runtime", ["native", "torch"])
@pytest.mark.parametrize("drafter", ["qwen3.5", "qwen3.5-moe"])  # always right, and seldom
@pytest.mark.default_cases("qwen3.5-native", "qwen3.5-moe-native")
def test_a_recurrent_model_can_draft(probed, drafter, runtime):
    bundle, cases = prepare_bundle(ROOT / "qwen3.5"), GOLDENS["qwen3.5"]["cases"][1:6]
    own = prepare_drafter(ROOT / drafter, bundle, on_cpu=True)
    engine, probe = probed(bundle, runtime=runtime, drafter=own)
    requests = [request_of(case, strategy="self_speculation", width=6) for case in cases]
    replies = check_under_load(engine, cases, requests)
    assert probe.of_drafter.batches
    assert (min(each.tokens_per_pass for each in replies) > 3) == (drafter == "qwen3.5")


DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
DELTA |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20}  # neither fills a vector
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
GEMMA = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 9, "pad_token_id": 0}
GEMMA |= {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LFM = {
    "layer_types": ["conv", "full_attention"],
    "num_dense_layers": 1,
    "routed_scaling_factor": 2.0,
}
TEXT_ONLY = {
    "Qwen3_5": DELTA,
    "Qwen3_5Moe": DELTA | EXPERTS | {"shared_expert_intermediate_size": 24},
    "Gemma4": GEMMA,
    "Gemma4Unified": GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "Lfm2Moe": LFM | EXPERTS,
}


@pytest.mark.parametrize("kind", TEXT_ONLY)
def test_a_text_model_that_transformers_saved_matches_it(tmp_path, kind):
    folder = tiny.write_checkpoint(tmp_path, kind, **TEXT_ONLY[kind])
    expected = tiny.oracle_logits(tiny.load_oracle(folder), IDS)
    if "Qwen" not in kind:
        return assert_matches(folder, expected)
    for name in RUNTIMES:
        runtime = choose(folder, runtime=name, threads=1, kv_cache_mb=1).runtime
        np.testing.assert_allclose(run_alone(runtime, text_pass(0, IDS)), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "model_type", "nearest"),
    [
        ("Qwen3NextForCausalLM", "qwen3_next", "Qwen3.5"),
        ("Qwen3_5ForConditionalGeneration", "qwen4_exp", "Qwen3.5"),
        ("Lfm3ForCausalLM", "lfm3", "LFM2.5"),
        ("Gemma3nForConditionalGeneration", "gemma3n", "Gemma 4"),
        ("MixtralForCausalLM", "mixtral", "Mistral"),
    ],
)
def test_a_refusal_names_the_nearest_model(tmp_path, architecture, model_type, nearest):
    folder = copy_golden(tmp_path, "qwen3.5", "model")
    edit_json(folder / "config.json", architectures=[architecture], model_type=model_type)
    with pytest.raises(ModelError, match=f"unsupported .*nearest model that works is {nearest}"):
        prepare_bundle(folder)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type sigmoid"),
        ("qwen3.5", {"layer_types": ["mamba"] * 4}, "linear_attention or full_attention"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "multiple of linear_num_key_heads"),
        ("gemma4-e", {"num_kv_shared_layers": 7}, "leaves no cache to share"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ],
)
def test_a_config_that_we_cannot_build_is_refused(family, changes, message):
    with pytest.raises(ModelError, match=message):
        prepare_bundle(ROOT / family, hf_overrides={"text_config": changes})
