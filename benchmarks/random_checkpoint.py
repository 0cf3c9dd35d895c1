"""Checkpoints of published shapes with random weights, for measuring what weights don't change."""

import argparse
import json
import tempfile
from copy import deepcopy
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from remask.bundle.bundle import Bundle
from remask.bundle.files import read_json
from remask.bundle.precisions import FP8_MAX
from remask.program.ops import Attention
from remask_export.checkpoint.detect import recognise
from remask_export.checkpoint.tensors import SINGLE_FILE
from remask_export.checkpoint.weights import tensors_of
from remask_export.exporter import export
from remask_export.weights_writer import WeightsWriter
from remask_export.writer import Fp8Plan

MASK_ID = 151669
PRECISIONS = ("fp8", "bf16", "fp16", "fp32")  # of a random bundle

_BLOCK = 1_000_003  # a prime, so that no two rows of a matrix are the same
_WEIGHT_STD, _CODE_STD = 0.02, FP8_MAX / 4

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
_GEMMA_TEXT = {
    "num_hidden_layers": 30,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 2,
    "global_head_dim": 512,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "sliding_window": 1024,
    "vocab_size": 262144,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_theta": 1e6,
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
        },
    },
}
_GEMMA = {"architectures": ["DiffusionGemmaForBlockDiffusion"], "canvas_length": 256}
# It is not among the shapes, since no random checkpoint is written in its layout.
GPT_OSS_120B: dict[str, Any] = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 36,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b-bd3lm": {
        **_QWEN3,
        "architectures": ["A2DQwen3LMHeadModel"],
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "tie_word_embeddings": True,
    },
    "qwen3.5-0.8b": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
        "rms_norm_eps": 1e-6,
        "vocab_size": 248320,
        "max_position_embeddings": 32768,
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
    "llada2-mini": {
        "architectures": ["LLaDA2MoeModelLM"],
        "num_hidden_layers": 20,
        "hidden_size": 2048,
        "intermediate_size": 5120,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_shared_experts": 1,
        "moe_intermediate_size": 512,
        "first_k_dense_replace": 1,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "partial_rotary_factor": 0.5,
        "vocab_size": 157184,
        "max_position_embeddings": 32768,
    },
    "qwen3-30b-a3b": {
        **_QWEN3,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "diffusion-gemma": {**_GEMMA, "text_config": _GEMMA_TEXT},
    "diffusion-gemma-toy": {
        **_GEMMA,
        "canvas_length": 16,
        "text_config": {
            **_GEMMA_TEXT,
            **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 32),
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "head_dim": 8,
            "num_global_key_value_heads": 1,
            "global_head_dim": 16,
            "num_experts": 10,
            "sliding_window": 12,
            "vocab_size": 256,
            "max_position_embeddings": 2048,
        },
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


@cache
def _random_block(dtype: ir.DataType) -> np.ndarray:
    """It is there twice, so that a whole block can start at any offset."""
    values = np.random.default_rng(0).standard_normal(_BLOCK, np.float32)
    values *= _CODE_STD if dtype.bitwidth == 8 else _WEIGHT_STD
    return np.tile(values.clip(-FP8_MAX, FP8_MAX).astype(dtype.numpy()), 2)


def _random_values(
    shape: tuple[int, ...], dtype: ir.DataType, chance: np.random.Generator
) -> list[np.ndarray]:
    """A tensor, in pieces. A matrix repeats one block, since drawing 8B values is slow."""
    if len(shape) == 1:
        return [chance.normal(1, _WEIGHT_STD, shape).astype(dtype.numpy())]
    block = _random_block(dtype)[chance.integers(_BLOCK) :][:_BLOCK]
    return [block[:left] for left in range(prod(shape), 0, -_BLOCK)]


class _RandomWriter(WeightsWriter):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._chance = np.random.default_rng(0)

    def _write_fp8(self, name: str) -> None:
        shape, fp8 = self._weights.shapes[name], ir.DataType.FLOAT8E4M3FN
        self.write(f"{name}.codes", shape, _random_values(shape, fp8, self._chance), fp8)
        scales = self._chance.uniform(0.5, 1.5, shape[0]) * _WEIGHT_STD / _CODE_STD
        self.write(f"{name}.scales", scales.shape, [scales], ir.DataType.BFLOAT16)

    def _write_plain(self, name: str, dtype: ir.DataType) -> None:
        shape = self._weights.shapes[name]
        self.write(name, shape, _random_values(shape, dtype, self._chance), dtype)


def write_random_bundle(
    parent: Path, shape: str, precision: str, layers: int = 0, output: Path | None = None
) -> Bundle:
    """In FP8 every matrix is quantised, since a gate on random weights would say nothing.

    The exporter reads only shapes from its checkpoint, which is a sparse file of zeros.
    """
    if precision not in PRECISIONS:
        raise ValueError(f"a random bundle can't be in {precision}: use {', '.join(PRECISIONS)}")
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        folder = _write_settings(Path(scratch), shape, layers)
        _write_tensors(folder, chance=None)
        with mock.patch("remask_export.writer.WeightsWriter", _RandomWriter):
            output = output or parent / "bundle"
            return export(folder, precision=precision, output=output, calibrate=Fp8Plan)


def write_random_checkpoint(parent: Path, shape: str, layers: int = 0, **changes: Any) -> Path:
    """It has no stop id, so every answer runs to `max_tokens`. `layers` cuts it short."""
    folder = _write_settings(parent, shape, layers, **changes)
    _write_tensors(folder, np.random.default_rng(0))
    return folder


def _write_settings(parent: Path, shape: str, layers: int, **changes: Any) -> Path:
    """A checkpoint's folder, with its config and tokenizer."""
    folder = parent / shape
    folder.mkdir()
    config = deepcopy(SHAPES[shape]) | changes
    if layers:
        text = config.get("text_config", config)
        text["num_hidden_layers"] = layers
        if "layer_types" in text:  # the last ones, so that both kinds are there
            text["layer_types"] = text["layer_types"][-layers:]
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _write_tensors(folder: Path, chance: np.random.Generator | None) -> None:
    """A safetensors file, written piece by piece. Without `chance` it is a sparse file of zeros."""
    shapes, entries, end = _tensor_shapes(folder), {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)  # aligns the tensors
    with (folder / SINGLE_FILE).open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
        if chance:
            for shape in shapes.values():
                pieces = _random_values(shape, ir.DataType.BFLOAT16, chance)
                file.writelines(piece.tobytes() for piece in pieces)


def _tensor_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    family, a, _ = recognise(folder, folder.name)
    if a.experts or "qwen3" in read_json(folder / "config.json").get("model_type", ""):
        a = replace(a, optional=["q_norm.weight", "k_norm.weight"])
    attentions = {op.cache.layer: op for op in a.program.ops if isinstance(op, Attention)}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, weight in a.program.weights.items():
        parts, (rows, *others) = tensors_of(family, name, weight), weight.shape
        sizes = [rows // len(parts)] * len(parts)
        if ".qkv." in name and len(parts) == 3:
            op = attentions[weight.numbers[0]]
            sizes = [rows - 2 * op.cache.width, op.cache.width, op.cache.width]
        shapes |= {part: (size, *others) for part, size in zip(parts, sizes, strict=True)}
    return shapes


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a bundle of random weights.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="nemotron-8b")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp8")
    parser.add_argument("--layers", type=int, default=0, help="default: all")
    arguments = parser.parse_args()
    bundle = write_random_bundle(Path(tempfile.gettempdir()), **vars(arguments))
    size = sum(path.stat().st_size for path in bundle.path.iterdir())
    print(f"{arguments.shape} in {arguments.precision}: {size / 1e9:.1f} GB in {bundle.path}")


if __name__ == "__main__":
    main()
