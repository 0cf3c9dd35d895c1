"""How much rounding each matrix to FP8 changes the model's predictions, from one backward pass.

For tokens drawn from the model itself, the square of a small change in their loss estimates the KL
divergence that the change causes. A matrix's change is its rounding error times the gradient.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from remask.bundle.bundle import Bundle
from remask.program.ops import LOGITS
from remask.runtimes.autograd import Network, PaddedBatch
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.products import Matrix, Products
from remask.runtimes.gpu.weights import DeviceWeights
from remask.runtimes.kernels import reference_kernels
from remask.runtimes.kernels.arguments import Epilogue

_LONGEST_TEXT = 128  # only this many tokens at the end of each text are used
_MASK_EVERY = 3  # where attention is not causal, only a mask's prediction says anything


def measure_sensitivity(
    bundle: Bundle, device: Device, texts: Sequence[list[int]]
) -> dict[str, float]:
    """`bundle` is in bf16. One layer is loaded at a time, and runs again for its gradients."""
    a, kernels, harm = bundle.architecture, reference_kernels(), dict[str, Tensor]()
    products = Products(kernels, batch_invariant=False)
    weights, matrices = DeviceWeights(bundle, device), dict[str, Matrix]()
    weights.keeps_four_bits = False
    program = a.program
    network = Network(a, {}, device.torch, torch.bfloat16)
    # The residual stream before each layer, and after the last.
    in_layers = (op.out for op in program.ops if op.out.name.startswith("layers."))
    residuals = [program.ops[0].out, *{x.name.split(".")[1]: x for x in in_layers}.values()]

    def run(layer: int, x: Tensor) -> Tensor:
        matrices.clear()
        for name in a.layer_matrices:
            if name.startswith(f"layers.{layer}."):
                matrices[name] = weights.matrix(name)
        network.weights = shared | {f"{name}.weight": m.weight for name, m in matrices.items()}
        return network.compute(program, [residuals[layer + 1]], batch, {residuals[layer]: x})[0]

    def observe(name: str, x: Tensor, y: Tensor) -> None:
        matrix = replace(matrices[name].quantised(device.has_fp8_products), adapter=None)
        with torch.no_grad():
            codes = kernels.quantise(x.flatten(0, 1), matrix.form)
            error = products.project(matrix, codes, Epilogue(y.dtype)).operand.view_as(y) - y

        def weigh(gradient: Tensor) -> None:
            harm[name] = (gradient.float() * error).sum(-1).square().sum()

        y.register_hook(weigh)

    with device.active(), torch.enable_grad():
        names = {*program.weights, *program.ropes} - {f"{n}.weight" for n in a.layer_matrices}
        shared = network.weights = {name: weights[name] for name in names}
        ids, visible, is_scored = (each.to(device.torch) for each in _examples(bundle, texts))
        positions = torch.arange(ids.shape[1], device=device.torch).expand_as(ids)
        batch = PaddedBatch(ids, positions, visible, positions, logit_rows=is_scored)
        streams = network.compute(program, residuals[:1], batch, {})
        for layer in range(a.layers):
            streams.append(run(layer, streams[-1]))
        x = streams.pop().requires_grad_()
        (logits,) = network.compute(program, [program.outputs[LOGITS]], batch, {residuals[-1]: x})
        chance = torch.Generator(device.torch).manual_seed(0)
        drawn = logits.detach().softmax(-1).multinomial(1, generator=chance)[:, 0]
        functional.cross_entropy(logits, drawn, reduction="sum").backward()
        batch = replace(batch, observe=observe)
        for layer in reversed(range(a.layers)):
            gradient, x = x.grad, streams.pop().requires_grad_()
            run(layer, x).backward(gradient)
        return {name: float(value) for name, value in harm.items()}


def _examples(bundle: Bundle, texts: Sequence[list[int]]) -> tuple[Tensor, Tensor, Tensor]:
    """The texts as padded ids, their attention mask, and which positions count in the loss."""
    ends = [torch.tensor(text[-_LONGEST_TEXT:]) for text in texts]
    ids, decoding = pad_sequence(ends, batch_first=True, padding_value=-1), bundle.decoding
    is_real, places = ids >= 0, torch.arange(ids.shape[1])
    is_scored, blocks = is_real, places
    if decoding.mask_id is not None and decoding.strategies[0] != "self_speculation":
        is_mask = places % _MASK_EVERY == _MASK_EVERY - 1
        ids = ids.where(~is_mask, decoding.mask_id)
        is_scored = is_real & is_mask.roll(-decoding.shifted)
        blocks = places // (len(places) if decoding.attention == "full" else decoding.block_size)
    return ids.clamp(min=0), (blocks <= blocks[:, None]) & is_real[:, None], is_scored
