"""The matrix product for 16-bit, FP8 and 4-bit weights, with an activation or RoPE fused after it.

The operands are swapped: weights fill the 64-row side of Hopper's matrix instruction, so a few
positions pad only to 16. A matrix with too few outputs to occupy the GPU is also split along its
inputs. Those splits depend on the matrix alone and are added up in order, by one program or by the
last of several, so no sum depends on the batch or on the `Tiles`.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common, rope
from remask.runtimes.kernels.arguments import GATED_BLOCK, Activations, Epilogue, Tiles, Weights
from remask.runtimes.kernels.common import arrives_last, narrow, operand, store_blocks
from remask.runtimes.kernels.rope import rotate
from remask.runtimes.kernels.swiglu import gated

_COLUMNS = 2 * GATED_BLOCK  # outputs of one program
_STEP_BYTES = 128  # of each row of weights, that one step of the inner loop reads
_SCALED_STEP = 64  # the most inputs in a step that has its own scales. More would spill registers
# Inputs are split to reach this many programs, into at most 16 parts of at least 4 steps.
_PROGRAMS, _MOST_SPLITS, _SHORTEST_SPLIT = 128, 16, 4
_PIPELINE_BYTES = 96 << 10  # of shared memory, so that two programs fit on a multiprocessor


def run(
    x: Activations,
    weights: Weights,
    epilogue: Epilogue,
    tiles: Tiles,
    out: Tensor | None = None,
    groups: tuple[Tensor, Tensor] | None = None,
) -> Activations:
    """`x` times the weights transposed, into `out` if that is given. `groups` is for `experts.py`.

    With RoPE, a head has at most 128 dimensions.
    """
    (weight, scales), source = weights, x.operand
    outputs, inputs = weight.shape[-2], source.shape[1]
    count = len(groups[1]) if groups else len(source)
    width, column_tiles, of_rope = outputs, triton.cdiv(outputs, _COLUMNS), {}
    if epilogue.activation:
        width, column_tiles = outputs // 2, triton.cdiv(outputs // 2, GATED_BLOCK)
    elif epilogue.rope:
        of_rope = rope.arguments_of(epilogue.rope, outputs)
        head_size = 2 * of_rope["HALF"]
        width, column_tiles = of_rope["HEADS"] * head_size, outputs // head_size
    like = source.new_empty(count, 0, dtype=epilogue.dtype)
    result = Activations(out)
    if out is None:
        result = Activations.empty(like, width, epilogue.form, GATED_BLOCK)

    steps = _steps(x, weights, tiles.rows)
    splits = min(triton.cdiv(_PROGRAMS, column_tiles), steps["STEPS"] // _SHORTEST_SPLIT)
    splits = 1 if groups else min(max(splits, 1), _MOST_SPLITS)
    row_tiles = len(groups[0]) if groups else triton.cdiv(count, tiles.rows)
    arrivals, partials = tiles.arrivals, None
    if arrivals is not None and splits > 1 and row_tiles * column_tiles <= len(arrivals):
        size = row_tiles * column_tiles * splits * _COLUMNS * tiles.rows
        partials = source.new_empty(size, dtype=torch.float32)
    else:
        arrivals = None
    common.launch(
        matmul,
        (row_tiles, column_tiles, 1 if arrivals is None else splits),
        source,
        x.scales,
        weight,
        scales,
        epilogue.bias,
        epilogue.addend,
        result.tensors,
        partials,
        arrivals,
        groups,
        count,
        DTYPE=common.triton_type(epilogue.dtype),
        ACTIVATION=epilogue.activation,
        INPUTS=inputs,
        OUTPUTS=outputs,
        WIDTH=width,
        X_STRIDE=source.stride(0),
        OUTPUT_STRIDE=weight.stride(-2),
        INPUT_STRIDE=weight.stride(-1),
        PICKS_A_ROW=count // len(source),
        SPLITS=splits,
        ROWS=tiles.rows,
        COLUMNS=_COLUMNS,
        **steps,
        **of_rope,
        num_warps=8,
        enable_fp_fusion=False,  # or the compiler could round differently for each size of tile
    )
    return result


def _steps(x: Activations, weights: Weights, rows: int) -> dict[str, Any]:
    """A step of the inner loop takes `STEP` columns of the weights, which share their scales."""
    (weight, scales), span = weights, weights.weight.shape[-1]
    step, block = _STEP_BYTES // weight.itemsize, x.block
    if weights.has_four_bits:
        assert scales is not None
        block = 2 * span // scales.shape[-2]
        step = math.gcd(block, span, _SCALED_STEP)
    elif block:
        step = block if block <= _SCALED_STEP else math.gcd(block, _SCALED_STEP)
    depth = max(triton.next_power_of_2(step), 32)
    of_x = rows * x.operand.itemsize * (1 + weights.has_four_bits)
    stages = _PIPELINE_BYTES // (depth * (_COLUMNS * weight.itemsize + of_x))
    sizes = {"STEP": step, "STEPS": triton.cdiv(span, step), "DEPTH": depth, "BLOCK": block}
    return sizes | {"STAGES": min(stages, 8)}


@triton.jit(do_not_specialize=["count"])
def matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tuple,
    partials: tl.tensor,
    arrivals: tl.tensor,
    groups: tl.tuple,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    PICKS_A_ROW: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STEPS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    operands: tl.tuple = None,
    EPS: tl.constexpr = 0,
    SLOT_STRIDE: tl.constexpr = 0,
    VALUE_NORM: tl.constexpr = False,
    HEADS: tl.constexpr = 0,
    KV_HEADS: tl.constexpr = 0,
    HALF: tl.constexpr = 0,
) -> None:
    """`BLOCK` inputs share a scale: one of 4-bit weights, or of FP8 activations (0 for all)."""
    FOUR_BITS: tl.constexpr = weight.dtype.element_ty == tl.uint8
    SPAN: tl.constexpr = INPUTS // 2 if FOUR_BITS else INPUTS
    row_tile, tile = tl.program_id(0), tl.program_id(1)
    if groups is not None:
        expert_tiles, picks = groups
        own = expert_tiles + 3 * row_tile
        expert, first, end = tl.load(own).to(tl.int64), tl.load(own + 1), tl.load(own + 2)
        if first >= end:
            return
        is_row = first + tl.arange(0, ROWS) < end
        rows = tl.load(picks + first + tl.arange(0, ROWS), is_row, 0)
        weight += expert * (OUTPUTS * SPAN)
        if weight_scales is not None:
            weight_scales += expert * (OUTPUTS * (INPUTS // BLOCK if FOUR_BITS else 1))
        if bias is not None:
            bias += expert * OUTPUTS
    else:
        rows = row_tile * ROWS + tl.arange(0, ROWS)
        is_row = rows < count

    # Outputs that the epilogue combines are made neighbours.
    lanes = tl.arange(0, COLUMNS)
    if ACTIVATION != "":
        pairs = tile * (COLUMNS // 2) + lanes // 2
        columns, is_column = pairs + lanes % 2 * WIDTH, pairs < WIDTH
    elif HALF:
        columns, is_column = tile * (2 * HALF) + lanes // 2 + lanes % 2 * HALF, lanes // 2 < HALF
    else:
        columns = tile * COLUMNS + lanes
        is_column = columns < OUTPUTS

    x_rows, depth = (rows // PICKS_A_ROW).to(tl.int64), tl.arange(0, DEPTH)
    x += x_rows[None, :] * X_STRIDE
    weight += columns.to(tl.int64)[:, None] * OUTPUT_STRIDE
    LENGTH: tl.constexpr = (STEPS + SPLITS - 1) // SPLITS
    total = tl.full([COLUMNS, ROWS], 0, tl.float32)
    for turn in range(1 if arrivals is not None else SPLITS):
        start = (tl.program_id(2) + turn) * LENGTH
        part = tl.full([COLUMNS, ROWS], 0, tl.float32)
        for step in tl.range(start, tl.minimum(start + LENGTH, STEPS), num_stages=STAGES):
            at = step * STEP + depth
            is_input = (depth < STEP) & (at < SPAN)
            of_x, of_w = is_input[:, None] & is_row[None, :], is_column[:, None] & is_input[None, :]
            if FOUR_BITS:
                both = tl.load(weight + at[None, :], of_w, 0).to(tl.int16)
                for half in tl.static_range(2):
                    group = (step * STEP + half * SPAN) // BLOCK
                    word = tl.load(weight_scales + group * OUTPUTS + columns, is_column, 0)[:, None]
                    if weight_scales.dtype.element_ty == tl.uint8:  # MXFP4
                        w, bits = _from_fp4(both >> 4 * half, DTYPE), word.to(tl.int32) << 23
                    else:
                        w = _biased(both >> 4 * half & 15, DTYPE) - _biased(word & 15, DTYPE)
                        bits = word & -16
                    b = operand(tl.load(x + half * SPAN + at[:, None], of_x, 0.0), DTYPE)
                    scale = bits.to(tl.float32, bitcast=True)
                    part = tl.fma(tl.dot(w, b, input_precision="ieee"), scale, part)
            else:
                w = tl.load(weight + at[None, :] * INPUT_STRIDE, of_w, 0.0)
                w = operand(w, weight.dtype.element_ty)
                b = operand(tl.load(x + at[:, None], of_x, 0.0), weight.dtype.element_ty)
                if BLOCK:
                    blocks = x_scales + x_rows * ((INPUTS + BLOCK - 1) // BLOCK)
                    scale = tl.load(blocks + step * STEP // BLOCK, is_row, 0.0)[None, :]
                    part = tl.fma(tl.dot(w, b, input_precision="ieee"), scale, part)
                else:  # Hopper adds FP8 products up coarsely, so each step's sum moves to fp32
                    part = tl.dot(w, b, part, input_precision="ieee", max_num_imprecise_acc=DEPTH)
        total = total + part if arrivals is None and SPLITS > 1 else part

    if arrivals is not None:
        shared = row_tile * tl.num_programs(1) + tile
        partials += shared * (SPLITS * COLUMNS * ROWS)
        partials += lanes[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(partials + tl.program_id(2) * (COLUMNS * ROWS), total)
        if not arrives_last(arrivals + shared, SPLITS):
            return
        total = tl.full([COLUMNS, ROWS], 0, tl.float32)
        for split in tl.range(SPLITS, loop_unroll_factor=4):
            total += tl.load(partials + split * (COLUMNS * ROWS), cache_modifier=".cg")

    if x_scales is not None:
        if not BLOCK:
            total *= tl.load(x_scales + x_rows, is_row, 0.0)[None, :]
        total *= tl.load(weight_scales + columns, is_column, 0.0)[:, None]
    if bias is not None:
        total += tl.load(bias + columns, is_column, 0.0).to(tl.float32)[:, None]
    if addend is not None:
        added = addend + x_rows[None, :] * OUTPUTS + columns[:, None]
        total += tl.load(added, is_column[:, None] & is_row[None, :], 0.0).to(tl.float32)
    y, starts = tl.trans(narrow(total, DTYPE)), rows.to(tl.int64)[:, None] * WIDTH
    if ACTIVATION != "" or HALF:
        left, right = tl.split(tl.reshape(y, [ROWS, COLUMNS // 2, 2]))
        across = tl.arange(0, COLUMNS // 2)[None, :]
        if HALF:
            where = rows[:, None], tl.full([1, 1], 0, tl.int32) + tile, is_row[:, None]
            q = out[0] + starts + tile * (2 * HALF) + across
            rotate(
                left, right, where, q, operands, EPS, SLOT_STRIDE, VALUE_NORM, HEADS, KV_HEADS, HALF
            )
        else:
            inner = gated(left.to(tl.float32), right.to(tl.float32), ACTIVATION)
            across += tile * (COLUMNS // 2)
            places, block = starts + across, rows * tl.num_programs(1) + tile
            inner = narrow(inner, DTYPE)
            store_blocks(inner, out, places, block, is_row, across < WIDTH)
    else:
        tl.store(out[0] + starts + columns[None, :], y, is_row[:, None] & is_column[None, :])


@triton.jit
def _biased(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A power of two plus each 4-bit code, made by setting bits, since conversions are slow."""
    if tl.bfloat16 == DTYPE:
        biased = (codes | 0x4300).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        biased = (codes | 0x6400).to(tl.int16).to(tl.float16, bitcast=True)
    return operand(biased, DTYPE)


@triton.jit
def _from_fp4(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The value of the E2M1 code in the lowest four bits, also made by setting bits."""
    size, sign = codes & 7, (codes & 8) << 12
    if tl.bfloat16 == DTYPE:  # the constants are the bits of 0.5
        bits = tl.where(size < 2, size * 0x3F00, (size << 6) + 0x3F00) | sign
        values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        bits = tl.where(size < 2, size * 0x3800, (size << 9) + 0x3800) | sign
        values = bits.to(tl.int16).to(tl.float16, bitcast=True)
    return operand(values, DTYPE)
