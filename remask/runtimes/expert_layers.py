"""A model's expert layers on the GPU kernels, between a router's logits and the experts' sum."""

from collections.abc import Sequence

import torch
from torch import Tensor

from remask.runtimes.device_weights import DeviceWeights
from remask.runtimes.kernels import Kernels
from remask.runtimes.kernels.arguments import FP8, ExpertMatrices, Router, StepInputs
from remask.runtimes.matrices import Matrix
from remask_export import Architecture


class ExpertLayers:
    def __init__(
        self, a: Architecture, weights: DeviceWeights, kernels: Kernels, layers: Sequence[int]
    ) -> None:
        self._kernels, self._gelu = kernels, a.gelu
        self._routers: dict[int, Router] = {}
        self._matrices: dict[int, tuple[ExpertMatrices, ...]] = {}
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


def _stacked(matrices: Sequence[Matrix]) -> ExpertMatrices:
    scales = [each.scales for each in matrices if each.scales is not None]
    if not scales:
        return ExpertMatrices(torch.stack([each.weight for each in matrices]), None)
    codes = torch.stack([each.weight.to(FP8).view(torch.uint8) for each in matrices])
    return ExpertMatrices(codes.view(FP8), torch.stack(scales))
