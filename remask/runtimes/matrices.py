"""The `torch` runtime's matrix products: in cuBLAS, or batch-invariant in our own kernel."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from remask.runtimes.kernels import Kernels
from remask.runtimes.kernels.arguments import FP8, Activations, Form
from remask.runtimes.kernels.quantise_reference import to_fp8
from remask_export.linear import FP8_MAX, SMALLEST_FP8_SCALE

_FP8_MULTIPLE = 16  # of both sizes of a matrix, for cuBLAS
_ROUNDED_PARTS = 8  # of a matrix: rounding all of it at once takes 8 more bytes a weight


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [out, in]. Where FP8 is emulated, its codes are held in bf16
    scales: Tensor | None = None  # [1, out] in fp32, if `weight` has FP8 codes
    bias: Tensor | None = None
    adapter: tuple[Tensor, Tensor] | None = None

    @property
    def form(self) -> Form:
        if self.scales is None:
            return Form.PLAIN
        return Form.FP8 | Form.PLAIN if self.adapter else Form.FP8

    def with_codes(self, codes: Tensor, scales: Tensor, has_fp8_products: bool) -> "Matrix":
        if not has_fp8_products or any(size % _FP8_MULTIPLE for size in codes.shape):
            codes = codes.bfloat16()
        return replace(self, weight=codes, scales=scales.float()[None])

    def quantised(self, has_fp8_products: bool) -> "Matrix":
        """As the exporter would write it in FP8."""
        peaks = self.weight.abs().amax(-1).float()
        scales = (peaks / FP8_MAX).clamp(min=SMALLEST_FP8_SCALE).bfloat16()
        codes = torch.empty_like(self.weight, dtype=FP8)
        parts = (each.chunk(_ROUNDED_PARTS) for each in (codes, self.weight, scales.float()))
        for out, rows, own in zip(*parts, strict=True):
            out.copy_(to_fp8(rows / own[:, None]))
        return self.with_codes(codes, scales, has_fp8_products)


class Products:
    def __init__(self, kernels: Kernels, dtype: torch.dtype, batch_invariant: bool) -> None:
        self._kernels, self._dtype, self._batch_invariant = kernels, dtype, batch_invariant

    def project(self, matrix: Matrix, x: Activations, gate: Tensor | None) -> Tensor:
        """`gate` is [positions, 1], and says where the adapter acts."""
        if matrix.scales is None:
            assert x.values is not None
            y = self.plain(x.values, matrix.weight)
        else:
            assert x.codes is not None and x.scales is not None
            y = self._scaled(x.codes, matrix.weight, (x.scales, matrix.scales))
        if matrix.bias is not None:
            y += matrix.bias
        if matrix.adapter:
            assert x.values is not None and gate is not None
            low = self.plain(x.values, matrix.adapter[0]).mul_(gate)
            if self._batch_invariant:
                return y.add_(self.plain(low, matrix.adapter[1]))
            y.addmm_(low, matrix.adapter[1].T)
        return y

    def plain(self, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        out = x.new_empty(len(x), len(weight)) if out is None else out
        if self._batch_invariant:
            return self._kernels.matmul(x, weight, None, out)
        return torch.mm(x, weight.T, out=out)

    def _scaled(self, codes: Tensor, weight: Tensor, scales: tuple[Tensor, Tensor]) -> Tensor:
        codes = codes.to(weight.dtype)
        if self._batch_invariant:
            out = codes.new_empty(len(codes), len(weight), dtype=self._dtype)
            return self._kernels.matmul(codes, weight, scales, out)
        if weight.dtype == FP8:
            return torch._scaled_mm(codes, weight.T, *scales, out_dtype=self._dtype)
        return (codes @ weight.T * scales[0] * scales[1]).to(self._dtype)
