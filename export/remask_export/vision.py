"""Each family's vision tower and image settings, from a checkpoint to a bundle's files."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from remask.bundle.bundle import TOWER_FILE, TOWER_WEIGHTS_FILE
from remask.bundle.files import read_json
from remask.errors import ModelError
from remask.models.vision import GemmaVision, QwenVision, SmolVlmVision, Vision
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.tensors import list_tensors
from remask_export.onnx.tower import Tower

log = logging.getLogger(__name__)

Config = Mapping[str, Any]
# From config.json and the image processor's settings. The value has the embeddings.
_Build = Callable[[Tower, Config, Config], tuple[Vision, ir.Value]]

_HALVES = (0.5, 0.5, 0.5)
# Published configs leave out what equals these defaults of transformers.
_SMOLVLM = {"hidden_size": 1152, "num_attention_heads": 16}


def write_vision(checkpoint: Checkpoint, folder: Path) -> Vision | None:
    """None if the checkpoint has no tower that we can use. Its text model is still served."""
    if checkpoint.weights.is_gguf:
        return None
    source = checkpoint.weights.folder
    config, stored = read_json(source / "config.json"), list_tensors(source)
    build = _TOWERS.get(str(config.get("model_type")))
    if not (build and any(".vis" in name for name in stored)):
        return None
    processor = read_json(source / "preprocessor_config.json", required=False)
    processor |= read_json(source / "processor_config.json", required=False).get(
        "image_processor", {}
    )
    try:
        with (folder / TOWER_WEIGHTS_FILE).open("wb") as file:
            vision, embeddings = build(t := Tower(stored, file), config, processor)
    except (KeyError, TypeError, ValueError, ModelError) as error:
        cause = f"its configs lack {error}" if isinstance(error, KeyError) else error
        log.warning("%s won't read images: %s", checkpoint.origin.model, cause)
        (folder / TOWER_WEIGHTS_FILE).unlink()
        return None
    t.output(embeddings, "embeddings", t.dtype, ["tokens", checkpoint.architecture.hidden])
    ir.save(t.model(), folder / TOWER_FILE)
    return vision


def _smolvlm(t: Tower, config: Config, processor: Config) -> tuple[Vision, ir.Value]:
    own, body = _SMOLVLM | config["vision_config"], "model.vision_model"
    width, heads, eps = own["hidden_size"], own["num_attention_heads"], 1e-6
    kernel = t.read(f"{body}.embeddings.patch_embedding.weight").transpose(0, 2, 3, 1)
    x = t.patches(patch := kernel.shape[1], *_statistics(processor))
    x = t.linear(x, f"{body}.embeddings.patch_embedding", kernel.reshape(width, -1))
    x = t.op("Add", x, t.put(f"{body}.embeddings.position_embedding.weight"))
    for layer in _layers(t, f"{body}.encoder.layers"):
        y = t.layer_norm(x, f"{layer}.layer_norm1", eps)
        qkv = [t.linear(y, f"{layer}.self_attn.{each}_proj") for each in "qkv"]
        y = t.attention(qkv, heads, (width / heads) ** -0.5)
        x = t.op("Add", x, t.linear(y, f"{layer}.self_attn.out_proj"))
        y = t.gelu(t.linear(t.layer_norm(x, f"{layer}.layer_norm2", eps), f"{layer}.mlp.fc1"))
        x = t.op("Add", x, t.linear(y, f"{layer}.mlp.fc2"))
    merge = config.get("scale_factor", 2)
    x = t.merged(t.layer_norm(x, f"{body}.post_layernorm", eps), merge, width)
    vision = SmolVlmVision(
        placeholder=config["image_token_id"],
        side=patch * merge,
        tile=processor["max_image_size"]["longest_edge"],
        longest_side=processor["size"]["longest_edge"],
        splits=processor.get("do_image_splitting", True),
    )
    return vision, t.linear(x, "model.connector.modality_projection.proj")


def _qwen(t: Tower, config: Config, processor: Config) -> tuple[Vision, ir.Value]:
    own, body, eps = config["vision_config"], "model.visual", 1e-6
    width, heads, merge = own["hidden_size"], own["num_heads"], own["spatial_merge_size"]
    # The kernel spans two frames of a video, and an image is both of them.
    kernel = t.read(f"{body}.patch_embed.proj.weight").astype(np.float32).sum(2)
    x = t.patches(own["patch_size"], *_statistics(processor))
    x = t.linear(x, f"{body}.patch_embed.proj", kernel.transpose(0, 2, 3, 1).reshape(width, -1))
    x = t.op("Add", x, t.interpolated(f"{body}.pos_embed.weight", width))
    rates = _rates(10000, size := width // heads)
    angles = t.angles(np.kron([1, 0, 1, 0], rates), np.kron([0, 1, 0, 1], rates))
    for layer in _layers(t, f"{body}.blocks"):
        y = t.linear(t.layer_norm(x, f"{layer}.norm1", eps), f"{layer}.attn.qkv")
        q, k, v = t.split(y, [width] * 3, axis=1)
        y = t.attention([*(t.rotated(e, angles, size, size) for e in (q, k)), v], heads, size**-0.5)
        x = t.op("Add", x, t.linear(y, f"{layer}.attn.proj"))
        y = t.gelu(t.linear(t.layer_norm(x, f"{layer}.norm2", eps), f"{layer}.mlp.linear_fc1"))
        x = t.op("Add", x, t.linear(y, f"{layer}.mlp.linear_fc2"))
    x = t.merged(t.layer_norm(x, f"{body}.merger.norm", eps), merge, width)
    x = t.op("Gelu", t.linear(x, f"{body}.merger.linear_fc1"))
    areas, rope = processor.get("size") or {}, config["text_config"].get("rope_parameters") or {}
    vision = QwenVision(
        placeholder=config["image_token_id"],
        side=own["patch_size"] * merge,
        around=[config["vision_start_token_id"], config["vision_end_token_id"]],
        least_area=processor.get("min_pixels") or areas.get("shortest_edge", 2**16),
        most_area=processor.get("max_pixels") or areas.get("longest_edge", 2**24),
        rope_sections=rope.get("mrope_section", [11, 11, 10]),
    )
    return vision, t.linear(x, f"{body}.merger.linear_fc2")


def _gemma(t: Tower, config: Config, processor: Config) -> tuple[Vision, ir.Value]:
    is_diffusion, own = config["model_type"] == "diffusion_gemma", config["vision_config"]
    model, eps = "model.encoder" if is_diffusion else "model", own.get("rms_norm_eps", 1e-6)
    side, text = own["patch_size"] * own["pooling_kernel_size"], config["text_config"]
    if config["model_type"] == "gemma4_unified":
        x = _gemma_embedder(t, side)
    else:
        x = _gemma_tower(t, own, f"{model}.vision_tower", eps)
    projection = f"{model}.embed_vision.embedding_projection"
    x = t.rms_norm(x, None, t.read(f"{projection}.weight").shape[1], eps)
    two_way_layers = "all" if is_diffusion else "sliding"
    vision = GemmaVision(
        placeholder=config["image_token_id"],
        side=side,
        around=[config["boi_token_id"], config["eoi_token_id"]],
        most_tokens=processor.get("max_soft_tokens")
        or config.get("vision_soft_tokens_per_image", 280),
        pad_id=text.get("pad_token_id") or 0,
        two_way_layers=two_way_layers if text.get("use_bidirectional_attention") else "none",
    )
    return vision, t.linear(x, projection)


def _gemma_tower(t: Tower, own: Config, body: str, eps: float) -> ir.Value:
    width, heads, size = own["hidden_size"], own["num_attention_heads"], own["head_dim"]
    if own.get("num_key_value_heads", heads) != heads:
        raise ModelError("its tower has grouped heads")

    def linear(x: ir.Value, module: str) -> ir.Value:
        """The E series clamps the input and the output."""
        x = _clamped(t, x, f"{module}.input")
        return _clamped(t, t.linear(x, f"{module}.linear"), f"{module}.output")

    x = t.linear(
        t.patches(own["patch_size"], _HALVES, _HALVES), f"{body}.patch_embedder.input_proj"
    )
    of_columns, of_rows = t.read(f"{body}.patch_embedder.position_embedding_table")
    x = t.op("Add", x, t.by_place(t.put("rows", of_rows), t.put("columns", of_columns), width))
    rates = _rates((own.get("rope_parameters") or {}).get("rope_theta", 100), size)
    angles = t.angles(np.kron([0, 0, 1, 1], rates), np.kron([1, 1, 0, 0], rates))
    for layer in _layers(t, f"{body}.encoder.layers"):
        y, attention = t.rms_norm(x, f"{layer}.input_layernorm", width, eps), f"{layer}.self_attn"
        q, k, v = (
            t.rms_norm(linear(y, f"{attention}.{each}_proj"), gains, size, eps)
            for each, gains in (
                ("q", f"{attention}.q_norm"),
                ("k", f"{attention}.k_norm"),
                ("v", ""),
            )
        )
        y = t.attention([*(t.rotated(e, angles, size, size // 2) for e in (q, k)), v], heads, 1.0)
        y = linear(y, f"{attention}.o_proj")
        x = t.op("Add", x, t.rms_norm(y, f"{layer}.post_attention_layernorm", width, eps))
        y = t.rms_norm(x, f"{layer}.pre_feedforward_layernorm", width, eps)
        y = t.op(
            "Mul", t.gelu(linear(y, f"{layer}.mlp.gate_proj")), linear(y, f"{layer}.mlp.up_proj")
        )
        y = linear(y, f"{layer}.mlp.down_proj")
        x = t.op("Add", x, t.rms_norm(y, f"{layer}.post_feedforward_layernorm", width, eps))
    squares = t.reshape(t.merged(x, own["pooling_kernel_size"], width), 0, -1, width)
    x = t.op("Mul", t.op("ReduceMean", squares, t.ints([1]), keepdims=0), t.floats(width**0.5))
    if own.get("standardize"):
        x = t.op("Mul", t.op("Sub", x, t.put(f"{body}.std_bias")), t.put(f"{body}.std_scale"))
    return x


def _gemma_embedder(t: Tower, side: int) -> ir.Value:
    """Gemma 4 12B has no tower. It projects each square of pixels by itself."""
    body, eps = "model.vision_embedder", 1e-5
    x = t.layer_norm(t.patches(side, (0, 0, 0), (1, 1, 1)), f"{body}.patch_ln1", eps)
    x = t.layer_norm(t.linear(x, f"{body}.patch_dense"), f"{body}.patch_ln2", eps)
    of_columns, of_rows = t.read(f"{body}.pos_embedding").swapaxes(0, 1)
    places = t.by_place(t.put("rows", of_rows), t.put("columns", of_columns), of_rows.shape[1])
    return t.layer_norm(t.op("Add", x, places), f"{body}.pos_norm", eps)


def _clamped(t: Tower, x: ir.Value, name: str) -> ir.Value:
    if f"{name}_min" not in t.stored:
        return x
    return t.op("Clip", x, *(t.floats(t.read(f"{name}_{end}")) for end in ("min", "max")))


def _layers(t: Tower, body: str) -> list[str]:
    numbers = {name.split(".")[body.count(".") + 1] for name in t.stored if name.startswith(body)}
    return [f"{body}.{index}" for index in range(len(numbers))]


def _rates(theta: float, head_size: int) -> np.ndarray:
    """Rope's frequencies for one axis, which turns a quarter of a head against another."""
    return theta ** -(np.arange(0, head_size, 4) / head_size)


def _statistics(processor: Config) -> tuple[Any, Any]:
    return processor.get("image_mean", _HALVES), processor.get("image_std", _HALVES)


_TOWERS: dict[str, _Build] = {
    **dict.fromkeys(["idefics3", "smolvlm"], _smolvlm),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _qwen),
    **dict.fromkeys(["gemma4", "gemma4_unified", "diffusion_gemma"], _gemma),
}
