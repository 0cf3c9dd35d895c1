"""Random `transformers` models, saved in each family's published layout."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.goldens import ROOT

MASK = tiny.START  # any id will do, as long as the config names it

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 4.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_LLADA_TENSORS = {
    "model.layers": "model.transformer.blocks",
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "lm_head": "model.transformer.ff_out",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.down_proj": "ff_out",
    "mlp.": "",
}
_LLADA_KEYS = {
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "intermediate_size": "mlp_hidden_size",
    "max_position_embeddings": "max_sequence_length",
    "tie_word_embeddings": "weight_tying",
}
_NEMOTRON_TENSORS = {"model.": "encoder.", "lm_head": "diffusion_head"}

# The folder's name: the architecture, the oracle's body and settings, and renames of tensors.
LAYOUTS = {
    "llada": ("LLaDAModelLM", "Llama", {}, _LLADA_TENSORS),
    "stable-diffcoder": ("StableDiffcoderForCausalLM", "Llama", {"head_dim": 16}, {}),
    "dream": ("DreamModel", "Qwen2", {}, {}),
    "fast-dllm-v2": ("Fast_dLLM_QwenForCausalLM", "Qwen2", {"tie_word_embeddings": True}, {}),
    "coder-bd3lm": ("A2DQwen2LMHeadModel", "Qwen2", {}, {}),
    "qwen3-mdlm": ("A2DQwen3LMHeadModel", "Qwen3", {"head_dim": 16}, {}),
    "sdar": ("SDARForCausalLM", "Qwen3", {"head_dim": 16}, {}),
    "nemotron": (
        "NemotronLabsDiffusionModel",
        "Ministral3",
        {"head_dim": 16, "rope_parameters": _YARN, "pad_token_id": None},
        _NEMOTRON_TENSORS,
    ),
}


def write_layout(parent, name):
    """The checkpoint's folder, and the oracle that has the same weights."""
    architecture, body, settings, renames = LAYOUTS[name]
    source = tiny.write_checkpoint(parent / "oracle", body, **settings)
    folder = shutil.copytree(source, parent / name)
    tensors = load_file(source / "model.safetensors")
    for old, new in renames.items():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    if name == "llada":
        config = {_LLADA_KEYS.get(key, key): value for key, value in config.items()}
    config |= {"architectures": [architecture], "mask_token_id": MASK}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, tiny.load_oracle(source)


def logits_under(oracle, ids, blocks):
    """Logits when each position sees all whose entry in `blocks` is at most its own."""
    blocks = torch.tensor(blocks)
    with torch.no_grad():
        visible = (blocks[:, None] >= blocks)[None, None]
        return oracle(torch.tensor([ids]), attention_mask=visible).logits[0]


def copy_golden(parent, family, name=None):
    return shutil.copytree(ROOT / family, parent / (name or family))
