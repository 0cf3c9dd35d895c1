"""A bundle's weights on a device, each loaded when it is first asked for."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from remask.bundle.bundle import Bundle
from remask.bundle.loras import stacked
from remask.bundle.shards import ShardedTensors, sharded_low_ranks
from remask.program.ops import Program
from remask.runtimes.autograd import dtype_of, to_tensor
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.products import Matrix
from remask.runtimes.kernels.arguments import FP8, Weights
from remask.runtimes.kernels.reference import expanded, nibbles
from remask.runtimes.memory import are_adjacent, is_mxfp4, stays_in_four_bits

_EXPANDED_PARTS = 16  # a matrix is expanded in parts: all at once takes 12 more bytes a weight


class DeviceWeights(dict[str, Tensor]):
    """The weights that have been loaded so far, by name, in the type of the activations."""

    def __init__(self, bundle: Bundle, device: Device, program: Program | None = None) -> None:
        """If `program` is one rank's, it has only that rank's share."""
        self._device, self._dtype, self._owners = device, dtype_of(bundle), dict[bytes, Tensor]()
        self._stored: Mapping[str, np.ndarray]
        if program and program.slices:
            self._stored = ShardedTensors(bundle, program)
            self._low_ranks = sharded_low_ranks(bundle, program)
        else:
            self._stored, self._low_ranks = dict(bundle.tensors()), bundle.low_ranks()
        self.keeps_four_bits = bool(device.programs)  # a CPU would expand them for each product

    def __missing__(self, name: str) -> Tensor:
        with torch.inference_mode(False):  # FP8's gate takes gradients through them
            self[name] = self._load(name).to(self._dtype)
        return self[name]

    def has(self, name: str) -> bool:
        return name in self._stored

    def optional(self, name: str | None) -> Tensor | None:
        return self[name] if name and self.has(name) else None

    def in_fp32(self, name: str) -> Tensor:
        return self._load(name).float()

    def matrix(self, name: str) -> Matrix:
        """With its bias and low-rank changes. The weight itself is freed with the `Matrix`."""
        weight, adapter = f"{name}.weight", self._adapter(name, self._dtype)
        rest = None, self.optional(f"{name}.bias"), adapter
        if weight in self:  # a tied LM head
            return Matrix(self[weight], *rest)
        if self.has(f"{weight}.codes"):
            codes, scales = (self._load(f"{weight}.{kind}") for kind in ("codes", "scales"))
            return Matrix(codes, *rest).with_codes(codes, scales, self._device.has_fp8_products)
        if self.keeps_four_bits and stays_in_four_bits(self._stored, weight):
            return self._in_four_bits(weight, Matrix(self._load(f"{weight}.packed"), *rest))
        return Matrix(self._load(weight).to(self._dtype), *rest)

    def exact_matrix(self, name: str) -> Matrix:
        weight, adapter = self.in_fp32(f"{name}.weight"), self._adapter(name, torch.float32)
        return Matrix(weight, None, self.optional(f"{name}.bias"), adapter)

    def owners(self, name: str) -> Tensor:
        """Of the rows of a matrix's low-rank a. Matrices with equal owners get one tensor."""
        owners = stacked(self._low_ranks[name])[1].astype(np.int32)
        return self._owners.setdefault(owners.tobytes(), to_tensor(owners).to(self._device.torch))

    def stacked(self, names: list[str]) -> tuple[Weights, Tensor | None]:
        """One matrix of each of a layer's experts in one tensor, and any biases in another."""
        weights = self._stack([self.matrix(name).weights for name in names])
        biases = [self.pop(f"{name}.bias") for name in names if self.has(f"{name}.bias")]
        return weights, torch.stack(biases) if biases else None

    def _adapter(self, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        if name not in self._low_ranks:
            return None
        a, b = (
            to_tensor(x.copy()).to(self._device.torch, dtype)
            for x in stacked(self._low_ranks[name])[0]
        )
        return a, b

    def _stack(self, matrices: list[Weights]) -> Weights:
        scales = [each.scales for each in matrices if each.scales is not None]
        if len(scales) < len(matrices):  # a quantiser can skip experts, but a launch takes one form
            plain = [
                m.weight if m.scales is None else expanded(m).to(self._dtype) for m in matrices
            ]
            return Weights(torch.stack(plain))
        if matrices[0].has_four_bits:
            return Weights(torch.stack([each.weight for each in matrices]), torch.stack(scales))
        codes = torch.stack([each.weight.to(FP8).view(torch.uint8) for each in matrices])
        return Weights(codes.view(FP8), torch.stack(scales))

    def _in_four_bits(self, name: str, stored: Matrix) -> Matrix:
        """Repack a 4-bit matrix into the layout that `Weights` describes."""
        if is_mxfp4(self._stored, name):
            return replace(stored, scales=self._load(f"{name}.group_scales").T.contiguous())
        bits = self._load(f"{name}.group_scales").float().view(torch.int32)
        matrix = replace(stored, scales=(bits & -16 | self._load(f"{name}.zeros")).T.contiguous())
        if are_adjacent(self._stored[f"{name}.groups"]):
            return matrix
        order = self._load(f"{name}.groups").argsort(stable=True)  # GPTQ's activation order
        low, high = nibbles(stored.weight)[:, order].chunk(2, 1)
        return replace(matrix, weight=(low | high << 4).contiguous(), order=order)

    def _load(self, name: str) -> Tensor:
        if self.has(name):
            return to_tensor(np.array(self._stored[name], order="C")).to(self._device.torch)
        return self._expanded(name)

    def _expanded(self, name: str) -> Tensor:
        """Dequantise a checkpoint's own AWQ, GPTQ, MXFP4 or FP8 matrix."""
        codes, scales, groups = (
            self._load(f"{name}.{kind}") for kind in ("packed", "group_scales", "groups")
        )
        if is_mxfp4(self._stored, name):
            return expanded(Weights(codes, scales.T)).to(self._dtype)
        zeros = self._load(f"{name}.zeros") if self.has(f"{name}.zeros") else None
        out = codes.new_empty(len(codes), len(groups), dtype=self._dtype)
        step = -(-len(codes) // _EXPANDED_PARTS)
        for first in range(0, len(codes), step):
            rows = slice(first, first + step)
            if zeros is None:
                values = codes[rows].float()
            else:
                values = nibbles(codes[rows]).float() - zeros[rows][:, groups]
            out[rows] = values * scales[rows].float()[:, groups]
        return out
