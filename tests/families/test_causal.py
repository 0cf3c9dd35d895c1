"""The causal models that people bring are right or refused, and never silently wrong."""

import numpy as np
import pytest
import torch
import transformers

from remask.errors import ModelError
from remask.loading.models import prepare_bundle
from remask.loading.selection import choose
from remask_export.checkpoint.checkpoint import Checkpoint
from tests import tiny
from tests.families.layouts import copy_golden
from tests.files import edit_json
from tests.passes import run_alone, text_pass

LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0, 1.5, 3.0], "long_factor": [9.0] * 3}
GEMMA = {"head_dim": 16, "sliding_window": 9, "query_pre_attn_scalar": 7}
GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
}
KINDS = {
    "Mistral": {"sliding_window": 9},
    "Ministral3": {"head_dim": 16, "sliding_window": 20},
    "SmolLM3": {"no_rope_layer_interval": 2},
    "Granite": {
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "rms_norm_eps": 0.5,
    },
    "Gemma3": GEMMA
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": GEMMA_ROPES,
        "final_logit_softcapping": 5.0,
    },
    "Phi3": {"sliding_window": 11},
    "Phi3 longrope": {"original_max_position_embeddings": 128, "rope_parameters": LONGROPE},
}
IDS = tiny.random_ids(60)


def assert_matches(folder, expected, runtimes=("native", "onnxruntime", "torch")):
    for runtime in runtimes:
        opened = choose(folder, runtime=runtime, threads=1, kv_cache_mb=1).runtime
        run_alone(opened, text_pass(0, IDS[:45]))
        logits = run_alone(opened, text_pass(45, IDS[45:]))
        np.testing.assert_allclose(logits, expected[45:], atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_transformers(tmp_path, kind):
    folder = tiny.write_checkpoint(tmp_path, kind.split()[0], pad_token_id=None, **KINDS[kind])
    assert_matches(folder, tiny.oracle_logits(tiny.load_oracle(folder), IDS))
    if "longrope" in kind:
        assert prepare_bundle(folder).architecture.max_positions == 128


@pytest.mark.parametrize(
    ("name", "text"), [("Gemma3", GEMMA), ("Mistral3", {"model_type": "ministral3", "head_dim": 8})]
)
def test_a_model_that_also_sees_images_is_served_as_text(tmp_path, name, text):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    text = (
        sizes
        | {"vocab_size": tiny.VOCAB, "num_key_value_heads": 2, "max_position_embeddings": 256}
        | text
    )
    vision = (
        sizes
        | {"image_size": 16, "patch_size": 4}
        | ({"model_type": "pixtral"} if "Mis" in name else {})
    )
    config = getattr(transformers, f"{name}Config")(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}ForConditionalGeneration")(config).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(tmp_path)
    tiny.byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    assert_matches(tmp_path, tiny.oracle_logits(model, IDS), ["native"])


def test_other_arithmetic_under_llamas_tensor_names_is_refused(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "Helium", head_dim=8, pad_token_id=None)
    with pytest.raises(ModelError, match="unsupported architecture HeliumForCausalLM"):
        prepare_bundle(folder)
    with pytest.raises(ModelError, match="unsupported model_type helium"):
        prepare_bundle(folder, family="causal")


@pytest.mark.parametrize(
    ("name", "given", "size"),
    [
        ("SDAR-8B-Chat-b32", None, 32),
        ("sdar-4b-chat-B64", None, 64),
        ("SDAR-8B-Chat", None, 4),
        ("SDAR-b32", 16, 16),
    ],
)
def test_a_block_size_comes_from_the_config_or_else_the_name(tmp_path, name, given, size):
    folder = copy_golden(tmp_path, "sdar", name)
    edit_json(folder / "config.json", block_size=given)
    assert Checkpoint.open(folder).decoding.block_size == size
