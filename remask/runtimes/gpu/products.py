"""The `torch` runtime's matrices, and the choice of a kernel for each product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from remask.bundle.precisions import FP8_MAX, SMALLEST_FP8_SCALE
from remask.runtimes.kernels import Kernels
from remask.runtimes.kernels.arguments import FP8, Activations, Epilogue, Form, Tiles, Weights
from remask.runtimes.kernels.reference import to_fp8

COUNTERS = 512  # a product with more tiles than this fills the GPU without splitting its inputs
_FP8_MULTIPLE = 16  # cuBLAS needs both sizes of an FP8 matrix to be multiples of this
_ROUNDED_PARTS = 8  # a matrix is rounded in parts: all at once takes 8 more bytes a weight


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # as in `Weights`. Where FP8 is emulated, its codes are held in bf16
    scales: Tensor | None = None
    bias: Tensor | None = None
    adapter: tuple[Tensor, Tensor] | None = None  # a and b, of the adapter and all LoRAs together
    order: Tensor | None = None  # a permutation of the inputs that makes 4-bit groups adjacent

    @property
    def weights(self) -> Weights:
        return Weights(self.weight, self.scales)

    @property
    def form(self) -> Form:
        return self.weights.form | Form.PLAIN if self.adapter else self.weights.form

    def with_codes(self, codes: Tensor, scales: Tensor, has_fp8_products: bool) -> "Matrix":
        if not has_fp8_products or any(size % _FP8_MULTIPLE for size in codes.shape):
            codes = codes.bfloat16()
        return replace(self, weight=codes, scales=scales.float()[None])

    def quantised(self, has_fp8_products: bool) -> "Matrix":
        """This matrix in FP8, rounded as the exporter would round it."""
        peaks = self.weight.abs().amax(-1).float()
        scales = (peaks / FP8_MAX).clamp(min=SMALLEST_FP8_SCALE).bfloat16()
        codes = torch.empty_like(self.weight, dtype=FP8)
        parts = (each.chunk(_ROUNDED_PARTS) for each in (codes, self.weight, scales.float()))
        for out, rows, own in zip(*parts, strict=True):
            out.copy_(to_fp8(rows / own[:, None]))
        return self.with_codes(codes, scales, has_fp8_products)


class Products:
    """If `batch_invariant`, a product's candidates are tilings of our kernel, with equal bits.

    Otherwise cuBLAS is a candidate too. The first candidate is used until a `timer` is set.
    """

    def __init__(
        self, kernels: Kernels, batch_invariant: bool, arrivals: Tensor | None = None
    ) -> None:
        """`arrivals` has `COUNTERS` zeros in int32, and lets programs share a tile."""
        self._kernels, self._batch_invariant = kernels, batch_invariant
        self.timer: Callable[[Sequence[Callable[[], object]]], int] | None = None
        self._fastest: dict[tuple[object, ...], int] = {}
        self._arrivals = arrivals

    def form_in_blocks(self, matrix: Matrix) -> Form:
        """The form that `matrix` needs from a kernel that gives FP8 scales for blocks of a row.

        cuBLAS can't take such scales, so where it is a candidate it needs the plain values too.
        """
        return matrix.form if self._batch_invariant else matrix.form | Form.PLAIN

    def plain(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._multiply(Activations(x), Weights(weight), Epilogue(x.dtype), None).operand

    def project(
        self,
        matrix: Matrix,
        x: Activations,
        epilogue: Epilogue,
        is_unused: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Activations:
        """`is_unused` is [positions, rank]: the rows of the adapter's a that a position skips."""
        addend = None
        if matrix.adapter:
            assert x.values is not None and is_unused is not None
            low = self.plain(x.values, matrix.adapter[0]).masked_fill_(is_unused, 0)
            addend = self.plain(low, matrix.adapter[1])
        if matrix.order is not None:
            x = Activations(x.operand.index_select(1, matrix.order))
        epilogue = epilogue._replace(bias=matrix.bias, addend=addend)
        return self._multiply(x, matrix.weights, epilogue, out)

    def _multiply(
        self, x: Activations, weights: Weights, epilogue: Epilogue, out: Tensor | None
    ) -> Activations:
        candidates = [
            partial(self._kernels.matmul, x, weights, epilogue, tiles, out)
            for tiles in self._tilings(len(x.operand), weights)
        ]
        if not (self._batch_invariant or weights.has_four_bits):
            candidates.insert(0, partial(self._in_cublas, x, weights, epilogue, out))
        weight, fused = weights.weight, (epilogue.activation, epilogue.rope is None)
        key = len(x.operand), weight.shape, weight.dtype, x.block, *fused
        if self.timer and len(candidates) > 1 and key not in self._fastest:
            self._fastest[key] = self.timer(candidates)
        return candidates[self._fastest.get(key, 0)]()

    def _tilings(self, count: int, weights: Weights) -> list[Tiles]:
        """The tilings to try for `count` positions, with the likely fastest first."""
        if count <= 64:
            return [Tiles(max(1 << (count - 1).bit_length(), 16), self._arrivals)]
        shared = [Tiles(64, self._arrivals)] * (count <= 256)
        # Wider tiles of 4-bit or fp32 weights don't fit the registers.
        has_room = not weights.has_four_bits and weights.weight.itemsize <= 2
        return [*shared, *[Tiles(128)] * has_room, Tiles(64)]

    def _in_cublas(
        self, x: Activations, weights: Weights, epilogue: Epilogue, out: Tensor | None
    ) -> Activations:
        weight, scales = weights
        if scales is None:
            y = torch.mm(x.operand, weight.T, out=out)
        else:
            if x.block:
                x = self._kernels.quantise(x.values, Form.FP8)
            codes, of_rows = x.operand.to(weight.dtype), x.scales
            assert of_rows is not None
            if weight.dtype == FP8:
                y = torch._scaled_mm(codes, weight.T, of_rows, scales, out_dtype=epilogue.dtype)
            else:
                y = (codes @ weight.T * of_rows * scales).to(epilogue.dtype)
        for term in (epilogue.bias, epilogue.addend):
            if term is not None:
                y += term
        if epilogue.activation:
            return self._kernels.swiglu(y, epilogue.form, epilogue.activation)
        if epilogue.rope:
            self._kernels.rope(y, epilogue.rope)
        return Activations(y)
