"""A model's expert layers on the GPU kernels, between a router's logits and the experts' sum."""

from collections.abc import Sequence

import torch
from torch import Tensor

from remask.models.architecture import Architecture
from remask.runtimes.gpu.products import Matrix
from remask.runtimes.gpu.weights import DeviceWeights
from remask.runtimes.kernels import Kernels
from remask.runtimes.kernels.arguments import FP8, Router, StepInputs, Weights
from remask.runtimes.kernels.matmul_reference import expanded


class ExpertLayers:
    def __init__(
        self, a: Architecture, weights: DeviceWeights, kernels: Kernels, layers: Sequence[int]
    ) -> None:
        self._kernels, self._gelu = kernels, a.gelu
        self._routers: dict[int, Router] = {}
        self._matrices: dict[int, tuple[Weights, ...]] = {}
        for layer in filter(a.is_sparse, layers):
            assert a.experts
            name, experts = f"layers.{layer}", range(a.experts.count)
            extras = (
                weights.optional(f"{name}.router_{kind}.weight", torch.float32)
                for kind in ("bias", "gains")
            )
            self._routers[layer] = Router(a.experts, *extras)
            self._matrices[layer] = tuple(
                _stacked([weights.matrix(f"{name}.experts.{n}.{module}") for n in experts])
                for module in ("gate_up", "down")
            )

    def __call__(
        self, layer: int, x: Tensor, logits: Tensor, inputs: StepInputs, out: Tensor
    ) -> None:
        routes = self._kernels.route(logits, self._routers[layer], inputs.by_position.slots)
        self._kernels.experts(x, routes, self._matrices[layer], self._gelu, out)


def _stacked(matrices: Sequence[Matrix]) -> Weights:
    plain = [each.weight for each in matrices if each.scales is None]
    if plain:  # a quantiser can leave out some experts, and one launch takes only one form
        dtype = plain[0].dtype
        weights = [
            m.weight if m.scales is None else expanded(m.weights).to(dtype) for m in matrices
        ]
        return Weights(torch.stack(weights))
    scales = torch.stack([each.scales for each in matrices if each.scales is not None])
    if matrices[0].weights.has_four_bits:
        return Weights(torch.stack([each.weight for each in matrices]), scales)
    codes = torch.stack([each.weight.to(FP8).view(torch.uint8) for each in matrices])
    return Weights(codes.view(FP8), scales)
