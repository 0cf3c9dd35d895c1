"""Checkpoints of published shapes with random weights, for measuring what weights don't change."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from remask_export import Bundle, export
from remask_export.bundle import Fp8Plan
from remask_export.recognition import recognise

MASK_ID = 151669

_BLOCK = 1_000_003  # a prime, so that no two rows of a matrix are the same
_SHARD_VALUES = 1 << 28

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


def write_random_bundle(parent: Path, shape: str, precision: str, layers: int = 0) -> Bundle:
    """In FP8 every matrix is quantised, since a gate on random weights would say nothing."""
    folder = write_random_checkpoint(parent, shape, layers)
    bundle = export(folder, precision=precision, output=parent / "bundle", calibrate=Fp8Plan)
    shutil.rmtree(folder)
    return bundle


def write_random_checkpoint(parent: Path, shape: str, layers: int = 0) -> Path:
    """It has no stop id, so every answer runs to `max_tokens`. `layers` cuts it short."""
    folder = parent / shape
    folder.mkdir()
    config = SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    torch.manual_seed(0)
    shapes, shard_of = _tensor_shapes(folder), dict[str, str]()
    # Shards keep the memory small. A random block is repeated, since drawing 8B values is slow.
    block = torch.randn(_BLOCK).mul_(0.02).bfloat16()
    for number, names in enumerate(_shards(shapes)):
        tensors = {name: _filled(shapes[name], block) for name in names}
        save_file(tensors, folder / f"model-{number}.safetensors")
        shard_of |= dict.fromkeys(names, f"model-{number}.safetensors")
    index = json.dumps({"weight_map": shard_of})
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _shards(shapes: dict[str, tuple[int, ...]]) -> Iterable[list[str]]:
    shards, values = defaultdict(list), 0
    for name, shape in shapes.items():
        shards[(values := values + prod(shape)) // _SHARD_VALUES].append(name)
    return shards.values()


def _filled(shape: tuple[int, ...], block: torch.Tensor) -> torch.Tensor:
    turned = block.roll(int(torch.randint(_BLOCK, ())))[: prod(shape)]
    values = turned.repeat(-(-prod(shape) // _BLOCK))[: prod(shape)].view(shape)
    return values + 1 if len(shape) == 1 else values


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
