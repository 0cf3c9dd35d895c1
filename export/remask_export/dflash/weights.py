"""A DFlash head's tensors, under their published names and under ours."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from remask_export.dflash_config import HeadConfig
from remask_export.families import CAUSAL, DFLASH, Decoding, Family
from remask_export.files import replacing
from remask_export.stored_tensors import SINGLE_FILE
from remask_export.weights import Expected, Weights, expected_weights

FC, CONTEXT_NORM = "fc.weight", "hidden_norm.weight"
# Layer 0's key and value projections, then layer 1's, and so on. All have the same input.
CONTEXT_KV = "context_kv.weight"

FAMILY = Family(
    DFLASH,
    (),
    Decoding((), "block"),
    tensors={
        module: tuple(part.removeprefix("model.") for part in parts)
        for module, parts in CAUSAL.tensors.items()
        if module not in ("embedding", "head")
    },
)


def own_weights(head: HeadConfig) -> Iterator[Expected]:
    """Each published tensor is in one of these. The embedding and the LM head are the target's."""
    a = head.architecture
    for name, parts, shape, _ in expected_weights(FAMILY, a):
        if parts and name.endswith(".weight"):
            yield name, parts, shape, True
    yield FC, [FC], (a.hidden, a.hidden * len(head.taps)), True
    yield CONTEXT_NORM, [CONTEXT_NORM], (a.hidden,), True


def open_weights(folder: Path, head: HeadConfig) -> Weights:
    a = head.architecture
    parts = [f"layers.{n}.self_attn.{kind}_proj.weight" for n in range(a.layers) for kind in "kv"]
    context = CONTEXT_KV, parts, (a.cache_values_per_token, a.hidden), True
    return Weights(folder, FAMILY, replace(a, tied=False), [*own_weights(head), context])


def publish(folder: Path, head: HeadConfig, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a head in z-lab's format, from arrays under the names of `own_weights`."""
    a, tensors = head.architecture, dict[str, np.ndarray]()
    qkv_ends = np.cumsum([a.heads, a.kv_heads]) * a.head_dim
    for name, parts, _, _ in own_weights(head):
        pieces = np.split(arrays[name], qkv_ends if ".qkv." in name else len(parts))
        tensors |= {p: x.astype(ml_dtypes.bfloat16) for p, x in zip(parts, pieces, strict=True)}
    with replacing(folder / SINGLE_FILE) as partial:
        save_file(tensors, partial, metadata={"format": "pt"})
    with replacing(folder / "config.json") as partial:
        partial.write_text(json.dumps(head.published(), indent=2) + "\n", encoding="utf-8")
