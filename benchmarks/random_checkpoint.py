"""Checkpoints of published shapes with random weights, for measuring what weights don't change."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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
SHAPES = {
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
}


def write_random_checkpoint(parent: Path, shape: str) -> Path:
    """It has no stop id, so every answer runs to `max_tokens`."""
    folder = parent / shape
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]), encoding="utf-8")
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(transformers.AutoConfig.from_pretrained(folder))
    torch.manual_seed(0)
    tensors = {
        name: (torch.randn(weight.shape) * 0.02 + ("norm" in name)).to(torch.bfloat16)
        for name, weight in model.named_parameters()
    }
    save_file(tensors, folder / "model.safetensors")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
