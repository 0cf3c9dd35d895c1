"""Builds the C structures that describe a model, from its packed weights and its KV cache."""

import ctypes

import numpy as np

from remask.runtimes.native import layout
from remask.runtimes.native.packed_weights import PackedWeights
from remask_export import Architecture


class NativeModel:
    """Keeps alive all the memory that `struct` points to."""

    def __init__(self, a: Architecture, weights: PackedWeights, cache: np.ndarray) -> None:
        self._architecture, self._weights, self._cache = a, weights, cache
        matrices, vectors = weights.matrices, weights.vectors
        self._layers = (layout.Layer * a.layers)(*map(self._layer, range(a.layers)))
        head = matrices["embedding.weight" if a.tied else "head.weight"]
        rope = [vectors[f"rope.{n}"] for n in (0, 1)]
        self.struct = layout.Model(
            ctypes.addressof(self._layers),
            layout.Projection(weights=head, norm=vectors["norm.weight"]),
            *(vectors.get(f"rope.q{n}", rope[n]) for n in (0, 1)),
            *rope,
            cache[0].nbytes,
            *(a.layers, a.hidden, a.heads, a.kv_heads, a.head_dim, a.mlp),
            max([m.outputs for name, m in matrices.items() if name.endswith(".a")], default=0),
            layout.FP16 if cache.dtype == np.float16 else layout.FP32,
            a.eps,
        )

    def _layer(self, index: int) -> layout.Layer:
        matrices = self._weights.matrices

        def vector(name: str) -> int | None:
            return self._weights.vectors.get(f"layers.{index}.{name}")

        def projection(module: str, norm: str = "") -> layout.Projection:
            name = f"layers.{index}.{module}"
            low = (matrices.get(f"adapter.{name}.{n}", layout.Matrix()) for n in "ab")
            gains, bias = vector(f"{norm}.weight"), vector(f"{module}.bias")
            return layout.Projection(matrices[f"{name}.weight"], *low, gains, bias)

        return layout.Layer(
            *(projection("qkv", "attention_norm"), projection("out")),
            *(projection("gate_up", "mlp_norm"), projection("down")),
            *(vector("q_norm.weight"), vector("k_norm.weight")),
            *(self._cache[0, 2 * index + n].ctypes.data for n in (0, 1)),
            self._architecture.window_of(index),
        )
