import torch
from torch import Tensor

from remask.runtimes.kernels import matmul_reference, quantise_reference, swiglu_reference
from remask.runtimes.kernels.arguments import ExpertMatrices, Form


def run(
    x: Tensor,
    routes: tuple[Tensor, Tensor],
    matrices: tuple[ExpertMatrices, ExpertMatrices],
    gelu: bool,
    out: Tensor,
) -> None:
    (ids, shares), (gate_up, down) = routes, matrices
    total = torch.zeros_like(out, dtype=torch.float32)
    for expert in ids[ids < len(gate_up.weights)].unique().tolist():
        rows, ranks = torch.where(ids == expert)
        inner = swiglu_reference.run(_multiply(x[rows], gate_up, expert), Form.PLAIN, gelu).values
        assert inner is not None
        total[rows] += _multiply(inner, down, expert) * shares[rows, ranks, None]
    out.copy_(total)


def _multiply(x: Tensor, own: ExpertMatrices, expert: int) -> Tensor:
    weight = own.weights[expert]
    if own.scales is None:
        return x @ weight.T
    _, codes, scales = quantise_reference.run(x, Form.FP8)
    assert codes is not None and scales is not None
    return matmul_reference.run(
        codes, weight, (scales, own.scales[expert]), x.new_empty(len(x), len(weight))
    )
