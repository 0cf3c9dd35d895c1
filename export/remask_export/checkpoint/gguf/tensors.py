"""A GGUF file's tensors under the checkpoint's names, with the converter's changes undone."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import gguf
import numpy as np

from remask.models.families import Family
from remask_export.checkpoint.gguf.architectures import Config, Row, Tensors, row_of
from remask_export.checkpoint.gguf.header import Tensor, Type

# The converter changes these endings before it looks a name up.
_RENAMES = {
    ".dt_bias": ".dt_proj.bias",
    ".expert_bias": ".expert_bias.bias",
    ".layer_scalar": ".layer_scalar.weight",
    ".router.scale": ".router.proj.scale",
    ".router.per_expert_scale": ".experts.down_proj.scale",
}
_ENDINGS = (".weight", ".bias", ".scale")
_ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_EXPERT_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}  # LFM2's. Others have gate_proj and so on


def as_checkpoint(
    metadata: Config, tensors: Tensors, config: Config, family: Family
) -> dict[str, Tensor]:
    """The family says which names a checkpoint can have, and the library what each one became.

    Any other tensor keeps its name, so that the exporter refuses it.
    """
    layers, architecture = config["num_hidden_layers"], metadata["general.architecture"]
    ids = {name: id_ for id_, name in gguf.MODEL_ARCH_NAMES.items()}
    names, row = gguf.get_tensor_name_map(ids[architecture], layers), row_of(metadata)
    own = dict(_unfused(tensors, config, row))
    found, used = {}, set(_ROPE_FACTORS)
    for pattern, layer in product(_patterns(family), range(layers)):
        given = pattern.replace("{}", str(layer), 1)
        if match := re.search(r"\{\}\.(\w+?)(_proj)?(\.\w+)$", given):
            name = f"blk.{layer}.ffn_{_EXPERT_PARTS.get(match[1], match[1])}_exps{match[3]}"
            source, parts = _experts(name, own)
        else:
            renamed = re.sub("|".join(_RENAMES), lambda old: _RENAMES[old[0]], given)
            source = name = names.get_name(renamed, _ENDINGS) or ""
            parts = [own[name]] if name in own else []
        used.add(source)
        # NVFP4 has a second scale for each matrix. Gemma 4's router applies that of its experts.
        factors = own.get(source.replace(".weight", ".scale"))
        is_routers = architecture == "gemma4" and "ffn_down_exps" in name
        for expert, tensor in enumerate(parts):
            if factors and tensor.type == Type.NVFP4 and not is_routers:
                tensor = replace(tensor, restore=partial(np.multiply, factors.read()[expert]))
                used.add(factors.name)
            found[given.format(expert)] = _restored(tensor, name, config, row)
    # Layers after the model's last belong to its drafting head.
    skipped = tuple(f"blk.{n}." for n in range(layers, metadata[f"{architecture}.block_count"]))
    return found | {n: t for n, t in own.items() if n not in used and not n.startswith(skipped)}


def _patterns(family: Family) -> Iterator[str]:
    for part in dict.fromkeys(part for parts in family.tensors.values() for part in parts):
        yield from [part[:-1]] if part.endswith("$") else [f"{part}.weight", f"{part}.bias"]


def _experts(name: str, tensors: Tensors) -> tuple[str, list[Tensor]]:
    """The tensor that has these experts, and each one's rows. Gates and ups can share a tensor."""
    source = name if name in tensors else re.sub("gate|up", "gate_up", name)
    if not (whole := tensors.get(source)):
        return source, []
    experts, rows, columns = whole.shape
    flat, size = replace(whole, shape=(experts * rows, columns)), rows // (1 + (source != name))
    starts = range(rows - size if "_up_" in name else 0, experts * rows, rows)
    return source, [flat.part(start, start + size) for start in starts]


def _unfused(tensors: Tensors, config: Config, row: Row) -> Iterator[tuple[str, Tensor]]:
    """Some converters join matrices that the checkpoint has apart."""
    head_dim, value_heads = config["head_dim"], config.get("linear_num_value_heads", 0)
    keys = head_dim * config.get("num_key_value_heads", config["num_attention_heads"])
    values = value_heads * config.get("linear_value_head_dim", 0)
    # Each part's rows. The first part has all that the others leave.
    fused = {
        "attn_qkv_gate": {"attn_qkv": 0, "attn_gate": values},
        "ssm_beta_alpha": {"ssm_beta": 0, "ssm_alpha": value_heads},
        "attn_qkv": {"attn_q": 0, "attn_k": keys, "attn_v": keys},
    }
    for name, tensor in tensors.items():
        layer, module, ending = [*name.rsplit(".", 2), "", ""][:3]
        is_so_published = row.model_type == "phi3" or f"{layer}.ssm_a" in tensors
        if module not in fused or (module == "attn_qkv" and is_so_published):
            yield name, tensor
            continue
        ends = np.cumsum(list(fused[module].values()))
        bounds = pairwise([0, *(ends + tensor.shape[0] - ends[-1]).tolist()])
        for part, (start, stop) in zip(fused[module], bounds, strict=True):
            yield f"{layer}.{part}.{ending}", tensor.part(start, stop)


def _restored(tensor: Tensor, name: str, config: Config, row: Row) -> Tensor:
    module, (rows, *others) = name.split(".", 2)[-1].partition(".")[0], tensor.shape
    if row.pairs_neighbours and module in ("attn_q", "attn_k"):
        order = np.arange(rows).reshape(-1, config["head_dim"] // 2, 2).transpose(0, 2, 1)
        return replace(tensor, rows=order.ravel())
    if row.adds_one and name.endswith("norm.weight") and module != "ssm_norm":
        return replace(tensor, restore=lambda gains: gains - 1)
    if module == "ffn_gate_inp_shexp":
        return replace(tensor, shape=(1, tensor.shape[-1]))
    if module in ("shortconv", "ssm_conv1d") and re.search(r"conv(1d)?\.weight$", name):
        tensor = replace(tensor, shape=(rows, 1, others[-1]))
    if module == "ssm_a":
        tensor = replace(tensor, restore=lambda rates: np.log(-rates))
    return (
        _with_grouped_heads(tensor, module, config) if "linear_value_head_dim" in config else tensor
    )


def _with_grouped_heads(tensor: Tensor, module: str, config: Config) -> Tensor:
    """In the file, a Gated DeltaNet's value head h uses the key head h mod their number. In the
    checkpoint, those that share a key head are neighbours. The values are always the last rows."""
    heads, keys = config["linear_num_value_heads"], config["linear_num_key_heads"]
    if module in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"):
        width = heads * config["linear_value_head_dim"]
    elif module in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        width = heads
    else:
        return tensor
    order = np.arange(width).reshape(heads // keys, keys, -1).transpose(1, 0, 2).ravel()
    if module == "ssm_out":
        return replace(tensor, columns=order)
    before = tensor.shape[0] - width
    return replace(tensor, rows=np.concatenate([np.arange(before), before + order]))
