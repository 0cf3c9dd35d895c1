"""A layer's work between its QKV projection and its output projection, on the GPU kernels."""

from collections.abc import Mapping

from torch import Tensor

from remask.runtimes.kernels import Kernels
from remask.runtimes.kernels.arguments import RopeWeights, StepInputs
from remask_export import Architecture


class PagedAttention:
    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Tensor],
        pool: Tensor,  # [2 * layers, slots, kv_heads, head_dim]
        kernels: Kernels,
    ) -> None:
        a, self._pool, self._kernels = architecture, pool, kernels
        of_keys = weights["rope.0"], weights["rope.1"]
        of_queries = (weights["rope.q0"], weights["rope.q1"]) if "rope.q0" in weights else of_keys
        self._windows = list(map(a.window_of, range(a.layers)))
        self._ropes = [
            RopeWeights(
                of_queries,
                of_keys,
                weights.get(f"layers.{layer}.q_norm.weight"),
                weights.get(f"layers.{layer}.k_norm.weight"),
                a.eps,
            )
            for layer in range(a.layers)
        ]

    @staticmethod
    def needs(weight: str) -> bool:
        return weight.startswith("rope.") or weight.endswith((".q_norm.weight", ".k_norm.weight"))

    def __call__(self, layer: int, qkv: Tensor, inputs: StepInputs, out: Tensor) -> None:
        self.store(layer, qkv, inputs)
        keys, values = self._pool[2 * layer : 2 * layer + 2]
        self._kernels.attention(qkv, keys, values, inputs, self._windows[layer], out)

    def store(self, layer: int, qkv: Tensor, inputs: StepInputs) -> None:
        """Write the new keys and values to the cache, and rotate the queries if there are any."""
        keys, values = self._pool[2 * layer : 2 * layer + 2]
        self._kernels.rope(qkv, self._ropes[layer], keys, values, inputs.by_position)
