"""A layer's work between its QKV projection and its output projection, on the GPU kernels."""

from torch import Tensor

from remask.models.architecture import Architecture
from remask.runtimes.gpu.weights import DeviceWeights
from remask.runtimes.kernels import Kernels
from remask.runtimes.kernels.arguments import Activations, Cache, Rope, RopeWeights, StepInputs


class PagedAttention:
    def __init__(
        self,
        architecture: Architecture,
        weights: DeviceWeights,
        pool: Tensor,  # [2 * layers, slots, cache width]
        scales: Tensor | None,  # of an FP8 pool: [layers, heads, 2]
        arrivals: Tensor,  # the attention kernel's counters
        kernels: Kernels,
    ) -> None:
        a, self._a, self._kernels = architecture, architecture, kernels
        self._ropes, self._pool = list[RopeWeights](), pool
        self._scales, self._arrivals = scales, arrivals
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

    def rope(self, layer: int, inputs: StepInputs) -> Rope:
        """What rotates the layer's queries, and writes its new keys and values to the cache."""
        return Rope(self._ropes[layer], self.cache(layer), inputs.by_position)

    def attend(self, layer: int, queries: Tensor, inputs: StepInputs, out: Activations) -> None:
        cache, window = self.cache(layer), self._a.window_of(layer)
        scale = self._a.attention_scale or cache.keys.shape[2] ** -0.5
        self._kernels.attention(queries, cache, inputs, window, scale, self._arrivals, out)

    def cache(self, layer: int) -> Cache:
        """The view is not kept, since the pool moves when it is resized."""
        kv_heads, size, _ = self._a.heads_of(layer)
        own = self._pool[2 * layer : 2 * layer + 2, :, : kv_heads * size]
        keys, values = own.unflatten(2, (kv_heads, size))
        return Cache(keys, values, None if self._scales is None else self._scales[layer, :kv_heads])
