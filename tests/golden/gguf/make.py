"""Remakes this folder: python -m tests.golden.gguf.make LLAMA_CPP_SOURCE"""

import json
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from tests import tiny
from tests.files import edit_json

HERE = Path(__file__).parent
GOLDENS = "dream llada lfm2 qwen3-moe qwen3.5 qwen3.5-moe gemma4-e gemma4-moe"
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
SIZES |= {"vocab_size": 264, "pad_token_id": None}
SHORT = {"rope_theta": 100.0, "original_max_position_embeddings": 32}
YARN = SHORT | {"rope_type": "yarn", "factor": 32.0, "beta_fast": 4.0, "beta_slow": 1.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0, 1.5, 3.0], "long_factor": [9.0] * 3}
MINISTRAL = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
# By the name of the GGUF file: the model's class in transformers, and its settings.
RANDOM = {
    "llama": ("Llama", {"rope_parameters": SHORT | LLAMA3, "attention_bias": True}),
    "mistral3": ("Ministral3", {"head_dim": 8, "rope_parameters": YARN | MINISTRAL}),
    "smollm3": ("SmolLM3", {"no_rope_layer_interval": 2}),
    "granite": (
        "Granite",
        {"embedding_multiplier": 12.0, "attention_multiplier": 0.2}
        | {"residual_multiplier": 0.22, "logits_scaling": 6.0},
    ),
    "phi3": (
        "Phi3",
        {
            "original_max_position_embeddings": 128,
            "rope_parameters": LONGROPE,
            "sliding_window": 11,
        },
    ),
    "qwen2": ("Qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"head_dim": 16}),
    "gemma3": (
        "Gemma3",
        {"num_hidden_layers": 6, "head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 9}
        | {"rope_parameters": GEMMA_ROPES, "final_logit_softcapping": 5.0},
    ),
    "lfm2moe": (
        "Lfm2Moe",
        EXPERTS | {"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    ),
    "llada-moe": ("Qwen3Moe", EXPERTS | {"head_dim": 8, "norm_topk_prob": False}),
}


def convert(folder, name, **options):
    """The converter knows no tiny tokenizer by its hash, so it is told that they are GPT-2's."""
    conversion = import_module("conversion")
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    kind = conversion.get_model_class(architecture)
    kind.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    kind.set_vocab = kind._set_vocab_gpt2
    bf16 = import_module("gguf").LlamaFileType.MOSTLY_BF16
    kind(folder, bf16, HERE / f"{name}.gguf", model_name=name, **options).write()


def fill_vocabulary(folder):
    """A published Gemma 4 has a token for each row. The converter would cut off the other rows."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    rows = json.loads((folder / "config.json").read_text())["text_config"]["vocab_size"]
    tokenizer.add_special_tokens([f"<unused{n}>" for n in range(tokenizer.get_vocab_size(), rows)])
    tokenizer.save(str(folder / "tokenizer.json"))


def main():
    sys.path[:0] = [sys.argv[1], str(Path(sys.argv[1], "gguf-py"))]
    logits = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in GOLDENS.split():
            folder = shutil.copytree(HERE.parent / name, Path(scratch, name))
            edit_json(folder / "config.json", auto_map={})  # the goldens have no code
            if name.startswith("gemma4"):
                fill_vocabulary(folder)
            convert(folder, name, fuse_gate_up_exps=name == "qwen3.5-moe")
        convert(HERE.parent / "dflash" / "target", "dflash-target")
        for name, (body, settings) in RANDOM.items():
            folder = tiny.write_checkpoint(Path(scratch, name), body, **SIZES | settings)
            logits[name] = tiny.oracle_logits(tiny.load_oracle(folder), tiny.random_ids(60))[-4:]
            (folder / "tokenizer_config.json").write_text(
                '{"tokenizer_class": "TokenizersBackend"}'
            )
            if name == "llada-moe":
                edit_json(
                    folder / "config.json",
                    architectures=["LLaDAMoEModel"],
                    expert_intermediate_size=8,
                )
            convert(folder, name, fuse_qkv=name == "qwen3")
    np.savez(HERE / "logits.npz", ids=tiny.random_ids(60), **logits)


if __name__ == "__main__":
    main()
