import torch
from torch import Tensor

from remask.runtimes.kernels import matmul_reference, quantise_reference
from remask.runtimes.kernels.arguments import Epilogue, Weights


def run(
    x: Tensor,
    routes: tuple[Tensor, Tensor],
    matrices: tuple[Weights, Weights],
    gelu: bool,
    out: Tensor,
) -> None:
    (ids, shares), total = routes, torch.zeros_like(out, dtype=torch.float32)
    for expert in ids[ids < len(matrices[0].weight)].unique().tolist():
        gate_up, down = (of_expert(each, expert) for each in matrices)
        rows, ranks = torch.where(ids == expert)
        gating = Epilogue(x.dtype, activation="gelu" if gelu else "silu", form=down.form)
        inner = matmul_reference.run(quantise_reference.run(x[rows], gate_up.form), gate_up, gating)
        outputs = matmul_reference.run(inner, down, Epilogue(x.dtype)).operand
        total[rows] += outputs * shares[rows, ranks, None]
    out.copy_(total)


def of_expert(stacked: Weights, expert: int) -> Weights:
    weight, scales = stacked
    return Weights(weight[expert], None if scales is None else scales[expert])
