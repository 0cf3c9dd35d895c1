from torch import Tensor
from torch.nn import functional

from remask.runtimes.kernels import quantise_reference
from remask.runtimes.kernels.arguments import Activations, Form


def run(gate_up: Tensor, form: Form) -> Activations:
    gate, up = gate_up.float().chunk(2, -1)
    return quantise_reference.run((functional.silu(gate) * up).to(gate_up.dtype), form)
