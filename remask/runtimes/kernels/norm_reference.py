from torch import Tensor
from torch.nn import functional

from remask.runtimes.kernels import quantise_reference
from remask.runtimes.kernels.arguments import Activations, Form


def run(
    residual: Tensor, addend: Tensor | None, gains: Tensor | None, eps: float, form: Form
) -> Activations:
    if addend is not None:
        residual += addend
    normed = functional.rms_norm(residual.float(), residual.shape[1:], eps=eps)
    if gains is not None:
        normed *= gains
    return quantise_reference.run(normed.to(residual.dtype), form)
