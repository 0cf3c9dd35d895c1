from torch import Tensor


def run(x: Tensor, weight: Tensor, scales: tuple[Tensor, Tensor] | None, out: Tensor) -> Tensor:
    product = x.float() @ weight.float().T
    return out.copy_(product * scales[0] * scales[1] if scales else product)
