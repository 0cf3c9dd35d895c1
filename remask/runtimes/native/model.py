"""Builds the C structures that describe a model, from its packed weights and its KV cache."""

import ctypes
from typing import Any

import numpy as np

from remask.models.architecture import Architecture
from remask.runtimes.native import layout
from remask.runtimes.native.packed_weights import PackedWeights


class NativeModel:
    """Keeps alive all the memory that `struct` points to."""

    def __init__(self, a: Architecture, weights: PackedWeights, cache: np.ndarray) -> None:
        self._architecture, self._weights, self._cache = a, weights, cache
        matrices, vectors = weights.matrices, weights.vectors
        self._experts: list[Any] = []
        self._layers = (layout.Layer * a.layers)(*map(self._layer, range(a.layers)))
        head = matrices["embedding.weight" if a.tied else "head.weight"]
        rope = [vectors[f"rope.{n}"] for n in (0, 1)]
        self.struct = layout.Model(
            ctypes.addressof(self._layers),
            layout.Projection(weights=head, norm=vectors["norm.weight"]),
            *(vectors.get(f"rope.q{n}", rope[n]) for n in (0, 1)),
            *rope,
            cache[0].nbytes,
            *(a.layers, a.hidden, a.heads, a.kv_heads, a.head_dim),
            max(a.mlp, getattr(a, "shared_width", 0)),
            max([m.outputs for name, m in matrices.items() if name.endswith(".a")], default=0),
            layout.FP16 if cache.dtype == np.float16 else layout.FP32,
            *(a.eps, a.attention_scale or 0, a.gelu, a.value_norm),
        )
        if e := a.experts:
            sizes = e.count, e.chosen, e.width, e.groups, e.chosen_groups
            self.struct.router = layout.Router(*sizes, e.sigmoid, e.normalise, e.scale)
        if a.self_conditioning:
            self.struct.conditioning[:] = self._mlp("conditioning", "conditioning.norm")

    def _layer(self, index: int) -> layout.Layer:
        a, name, vectors = self._architecture, f"layers.{index}", self._weights.vectors
        layer = layout.Layer(
            self._projection(f"{name}.qkv", f"{name}.attention_norm"),
            self._projection(f"{name}.out"),
            window=a.window_of(index),
            **{each: vectors.get(f"{name}.{each}.weight") for each in layout.LAYER_VECTORS},
        )
        layer.keys, layer.values = (self._cache[0, 2 * index + n].ctypes.data for n in (0, 1))
        if "down" in a.matrices(index):
            layer.gate_up, layer.down = self._mlp(name, f"{name}.mlp_norm")
        if (heads := a.heads_of(index)).rope_tables != "rope.":
            layer.kv_heads, layer.head_size = heads.kv_heads, heads.size
            layer.cos, layer.sin = (vectors[f"{heads.rope_tables}{n}"] for n in (0, 1))
        if a.experts and a.is_sparse(index):
            usual = vectors[f"{name}.mlp_norm.weight"]
            layer.router = self._projection(f"{name}.router", f"{name}.router_norm")
            layer.router.norm, layer.experts_norm = (
                layer.router.norm or usual,
                layer.experts_norm or usual,
            )
            own = [p for n in range(a.experts.count) for p in self._mlp(f"{name}.experts.{n}")]
            self._experts.append((layout.Projection * len(own))(*own))
            layer.experts = ctypes.addressof(self._experts[-1])
        return layer

    def _mlp(self, name: str, norm: str = "") -> list[layout.Projection]:
        gate_up, down = self._projection(f"{name}.gate_up", norm), self._projection(f"{name}.down")
        gate_up.inner = down.weights.inputs
        return [gate_up, down]

    def _projection(self, name: str, norm: str = "") -> layout.Projection:
        matrices, vectors = self._weights.matrices, self._weights.vectors
        low = (matrices.get(f"adapter.{name}.{n}", layout.Matrix()) for n in "ab")
        gains, bias = vectors.get(f"{norm}.weight"), vectors.get(f"{name}.bias")
        return layout.Projection(matrices[f"{name}.weight"], *low, gains, bias)
