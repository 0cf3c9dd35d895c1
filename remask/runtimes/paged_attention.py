"""A layer's work between its QKV projection and its output projection, on the GPU kernels."""

from torch import Tensor

from remask.runtimes.device_weights import DeviceWeights
from remask.runtimes.kernels import Kernels
from remask.runtimes.kernels.arguments import RopeWeights, StepInputs
from remask_export import Architecture


class PagedAttention:
    def __init__(
        self,
        architecture: Architecture,
        weights: DeviceWeights,
        pool: Tensor,  # [2 * layers, slots, cache width]
        kernels: Kernels,
    ) -> None:
        a, self._a, self._kernels = architecture, architecture, kernels
        self._ropes, self._pool = list[RopeWeights](), pool
        for layer in range(a.layers):
            rope = a.heads_of(layer).rope_tables
            of_queries = f"{rope}q" if weights.has(f"{rope}q0") else rope
            self._ropes.append(
                RopeWeights(
                    (weights[f"{of_queries}0"], weights[f"{of_queries}1"]),
                    (weights[f"{rope}0"], weights[f"{rope}1"]),
                    weights.optional(f"layers.{layer}.q_norm.weight"),
                    weights.optional(f"layers.{layer}.k_norm.weight"),
                    a.eps,
                    a.value_norm,
                )
            )

    def __call__(self, layer: int, qkv: Tensor, inputs: StepInputs, out: Tensor) -> None:
        self.store(layer, qkv, inputs)
        keys, values = self._cache(layer)
        scale = self._a.attention_scale or keys.shape[2] ** -0.5
        self._kernels.attention(qkv, keys, values, inputs, self._a.window_of(layer), scale, out)

    def store(self, layer: int, qkv: Tensor, inputs: StepInputs) -> None:
        """Write the new keys and values to the cache, and rotate the queries if there are any."""
        self._kernels.rope(qkv, self._ropes[layer], *self._cache(layer), inputs.by_position)

    def _cache(self, layer: int) -> Tensor:
        """Its keys and values. The view is not kept, since the pool moves when it is resized."""
        kv_heads, size, _ = self._a.heads_of(layer)
        own = self._pool[2 * layer : 2 * layer + 2, :, : kv_heads * size]
        return own.unflatten(2, (kv_heads, size))
