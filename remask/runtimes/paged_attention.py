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
        self._ropes, self._caches = list[RopeWeights](), list[Tensor]()
        for layer in range(a.layers):
            kv_heads, size, rope = a.heads_of(layer)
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
            own = pool[2 * layer : 2 * layer + 2, :, : kv_heads * size]
            self._caches.append(own.unflatten(2, (kv_heads, size)))

    def __call__(self, layer: int, qkv: Tensor, inputs: StepInputs, out: Tensor) -> None:
        self.store(layer, qkv, inputs)
        keys, values = self._caches[layer]
        scale = self._a.attention_scale or keys.shape[2] ** -0.5
        self._kernels.attention(qkv, keys, values, inputs, self._a.window_of(layer), scale, out)

    def store(self, layer: int, qkv: Tensor, inputs: StepInputs) -> None:
        """Write the new keys and values to the cache, and rotate the queries if there are any."""
        self._kernels.rope(qkv, self._ropes[layer], *self._caches[layer], inputs.by_position)
