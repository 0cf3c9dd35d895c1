from torch import Tensor
from torch.nn import functional

from remask.runtimes.kernels import quantise_reference
from remask.runtimes.kernels.arguments import Activations, Form


def run(gate_up: Tensor, form: Form, gelu: bool = False) -> Activations:
    gate, up = gate_up.float().chunk(2, -1)
    opened = functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)
    return quantise_reference.run((opened * up).to(gate_up.dtype), form)
