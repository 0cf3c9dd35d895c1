import torch
from torch import Tensor

from remask.bundle.precisions import FP8_MAX
from remask.runtimes.kernels.arguments import FP8, SMALLEST_PEAK, Activations, Form


def run(x: Tensor, form: Form, block: int = 0) -> Activations:
    """Only other references pass a `block`."""
    if Form.FP8 not in form:
        return Activations(x)
    parts = x.float().split(block or x.shape[1], 1)
    peaks = torch.stack([part.abs().amax(1) for part in parts], 1)
    scales = peaks.clamp(min=SMALLEST_PEAK) / FP8_MAX
    return Activations(x, to_fp8(x / by_column(scales, block, x.shape[1])), scales, block)


def by_column(scales: Tensor, block: int, width: int) -> Tensor:
    return scales.repeat_interleave(block, 1)[:, :width] if block else scales


def to_fp8(x: Tensor) -> Tensor:
    """PyTorch's own cast gives NaN beyond the range."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)
