import torch
from torch import Tensor

from remask.runtimes.kernels import quantise_reference, rope_reference, swiglu_reference
from remask.runtimes.kernels.arguments import (
    GATED_BLOCK,
    Activations,
    Epilogue,
    Form,
    Tiles,
    Weights,
)


def run(
    x: Activations,
    weights: Weights,
    epilogue: Epilogue,
    tiles: Tiles | None = None,
    out: Tensor | None = None,
) -> Activations:
    rows = x.operand.float()
    if x.scales is not None:
        rows = rows * quantise_reference.by_column(x.scales, x.block, rows.shape[1])
    y = rows @ expanded(weights).T
    for term in (epilogue.bias, epilogue.addend):
        if term is not None:
            y += term
    y = y.to(epilogue.dtype)
    if epilogue.activation:
        inner = swiglu_reference.run(y, Form.PLAIN, epilogue.activation == "gelu").operand
        return quantise_reference.run(inner, epilogue.form, GATED_BLOCK)
    if epilogue.rope:
        rope_reference.run(y, epilogue.rope)
        y = y[:, : -2 * epilogue.rope.cache.keys[0].numel()]
    return Activations(y if out is None else out.copy_(y))


def expanded(weights: Weights) -> Tensor:
    """One matrix in fp32."""
    weight, scales = weights
    if scales is None:
        return weight.float()
    if not weights.has_four_bits:
        return weight.float() * scales.T
    codes = torch.cat([weight & 15, weight >> 4], 1).unflatten(1, (len(scales), -1))
    words = scales.T[:, :, None]
    return ((codes - (words & 15)) * (words & -16).view(torch.float32)).flatten(1)
