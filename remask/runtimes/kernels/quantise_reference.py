from torch import Tensor

from remask.runtimes.kernels.arguments import FP8, SMALLEST_PEAK, Activations, Form
from remask_export.linear import FP8_MAX


def run(x: Tensor, form: Form) -> Activations:
    if Form.FP8 not in form:
        return Activations(x)
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK) / FP8_MAX
    return Activations(x, to_fp8(x / scales), scales)


def to_fp8(x: Tensor) -> Tensor:
    """PyTorch's own cast gives NaN beyond the range."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)
