"""Checkpoints of published shapes with random weights, for measuring what weights don't change."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from remask_export.recognition import recognise

MASK_ID = 151669

_QWEN3 = {
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "mask_token_id": MASK_ID,
    "model_type": "qwen3",  # so that `transformers` can load it too
}
_NEMOTRON = {
    "architectures": ["NemotronLabsDiffusionModel"],
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 131072,
    "rope_theta": 1e6,
    "max_position_embeddings": 32768,
    "mask_token_id": 100,
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b-bd3lm": {
        **_QWEN3,
        "architectures": ["A2DQwen3LMHeadModel"],
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "tie_word_embeddings": True,
    },
    "sdar-1.7b": {
        **_QWEN3,
        "architectures": ["SDARForCausalLM"],
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "tie_word_embeddings": False,
    },
    "nemotron-8b": {
        **_NEMOTRON,
        "num_hidden_layers": 34,
        "hidden_size": 4096,
        "intermediate_size": 14336,
    },
    "nemotron-toy": {
        **_NEMOTRON,
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "vocab_size": 256,
        "max_position_embeddings": 262144,
    },
}


def write_random_checkpoint(parent: Path, shape: str) -> Path:
    """It has no stop id, so every answer runs to `max_tokens`."""
    folder = parent / shape
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]), encoding="utf-8")
    torch.manual_seed(0)
    tensors = {
        name: torch.empty(size, dtype=torch.bfloat16).normal_(float(len(size) == 1), 0.02)
        for name, size in _tensor_shapes(folder).items()
    }
    save_file(tensors, folder / "model.safetensors")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _tensor_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    family, a, config = recognise(folder, folder.name)
    keys = (a.kv_heads * a.head_dim, a.hidden)
    modules: dict[str, list[tuple[int, ...]]] = {
        "embedding": [(a.vocab, a.hidden)],
        "head": [] if a.tied else [(a.vocab, a.hidden)],
        **{norm: [(a.hidden,)] for norm in ("norm", "attention_norm", "mlp_norm")},
        "qkv": [(a.heads * a.head_dim, a.hidden), keys, keys],
        "out": [a.projections["out"]],
        "gate_up": [(a.mlp, a.hidden)] * 2,
        "down": [a.projections["down"]],
    }
    if config.get("model_type") == "qwen3":
        modules |= {"q_norm": [(a.head_dim,)], "k_norm": [(a.head_dim,)]}
    return {
        f"{name.format(layer)}.weight": size
        for module, sizes in modules.items()
        for name, size in zip(family.tensors[module], sizes, strict=False)
        for layer in range(a.layers)
    }
