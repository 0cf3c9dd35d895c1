"""Gated DeltaNet. A program keeps some columns of one head's matrix in its registers.

It takes the logged positions and then the new ones in one loop, a position at a time, so no result
depends on how a text was cut into passes.
"""

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import DeltaLayer, StepInputs
from remask.runtimes.kernels.common import narrow

_MOST_VALUES = 4096  # of a matrix, in one program


def run(x: Tensor, gates: Tensor, layer: DeltaLayer, inputs: StepInputs, out: Tensor) -> None:
    """`x` has the queries, keys and values before their convolution. `gates` has b and then a."""
    _, heads, key_size, value_size = layer.matrices.shape
    rows = triton.next_power_of_2(key_size)
    columns = min(triton.next_power_of_2(value_size), max(_MOST_VALUES // rows, 1))
    sizes = {
        "KEY_HEADS": (x.shape[1] - heads * value_size) // (2 * key_size),
        "HEADS": heads,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "TAPS": layer.taps.shape[2],
        "LOG_ROWS": layer.logs.shape[1],
    }
    out.zero_()  # for a bucket's padding
    grid = len(inputs.by_sequence.firsts), heads, triton.cdiv(value_size, columns)
    args = x, gates, layer, out, inputs.by_sequence, inputs.by_position.positions
    common.launch(delta, grid, *args, **sizes, ROWS=rows, COLUMNS=columns)


@triton.jit
def delta(
    x: tl.tensor,
    gates: tl.tensor,
    layer: tl.tuple,
    out: tl.tensor,
    at: tl.tuple,
    positions: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    sequence, head = tl.program_id(0), tl.program_id(1)
    count = tl.load(at.counts + sequence)
    if count == 0:
        return
    first, start = tl.load(at.firsts + sequence).to(tl.int64), tl.load(at.starts + sequence)
    replayed, fold = tl.load(positions + first) - start, tl.load(at.folds + sequence) - start
    source = tl.load(at.sources + sequence).to(tl.int64)
    target = tl.load(at.targets + sequence).to(tl.int64)

    rows, columns = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < KEY_SIZE, columns < VALUE_SIZE
    of_q = head // (HEADS // KEY_HEADS) * KEY_SIZE + rows
    of_k, of_v = of_q + KEY_HEADS * KEY_SIZE, 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + columns
    # Rows count from the first of the source's log. The batch has them from `logged` on.
    logged, old = TAPS - 1 + replayed, layer.logs + source * (LOG_ROWS * WIDTH)
    of_x = old, x + (first - logged) * CHANNELS, logged, WIDTH, CHANNELS
    of_gates = old + CHANNELS, gates + (first - logged) * (2 * HEADS), logged, WIDTH, 2 * HEADS

    # Programs that share a query, a key or a gate all log the same values.
    for row in range(fold, logged + count):
        new = layer.logs + (target * LOG_ROWS + row - fold) * WIDTH
        tl.store(new + of_q, _input(of_x, row, of_q, is_row), is_row)
        tl.store(new + of_k, _input(of_x, row, of_k, is_row), is_row)
        tl.store(new + of_v, _input(of_x, row, of_v, is_column), is_column)
        both = head + tl.arange(0, 2) * HEADS
        tl.store(new + CHANNELS + both, _input(of_gates, row, both, both >= 0))

    places = (head * KEY_SIZE + rows[:, None]) * VALUE_SIZE + columns[None, :]
    matrices, inside = layer.matrices + places, is_row[:, None] & is_column[None, :]
    state = tl.load(matrices + source * (HEADS * KEY_SIZE * VALUE_SIZE), inside, 0.0)
    rate, bias = tl.exp(tl.load(layer.rates + head)), tl.load(layer.bias + head)
    for step in range(replayed + count):
        if step == fold:
            tl.store(matrices + target * (HEADS * KEY_SIZE * VALUE_SIZE), state, inside)
        q = _convolved(of_x, layer.taps, step, of_q, is_row, TAPS)
        k = _convolved(of_x, layer.taps, step, of_k, is_row, TAPS)
        v = _convolved(of_x, layer.taps, step, of_v, is_column, TAPS)
        q *= tl.rsqrt(tl.sum(q * q) + 1e-6) * KEY_SIZE**-0.5
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        b = _input(of_gates, step + TAPS - 1, head, head >= 0).to(tl.float32)
        a = _input(of_gates, step + TAPS - 1, HEADS + head, head >= 0).to(tl.float32) + bias
        state *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
        change = _sigmoid(b) * (v - tl.sum(state * k[:, None], 0))
        state += k[:, None] * change[None, :]
        result = narrow(tl.sum(state * q[:, None], 0), out.dtype.element_ty)
        place = (first + step - replayed) * (HEADS * VALUE_SIZE) + head * VALUE_SIZE + columns
        tl.store(out + place, result, is_column & (step >= replayed))


@triton.jit
def _input(where: tl.tuple, row: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Some columns of a row, in the log's type whether they come from it or from the batch."""
    log, given, logged, log_step, given_step = where
    old = tl.load(log + row * log_step + columns, mask & (row < logged), 0.0)
    new = tl.load(given + row * given_step + columns, mask & (row >= logged), 0.0)
    return narrow(old.to(tl.float32) + new.to(tl.float32), log.dtype.element_ty)


@triton.jit
def _convolved(
    where: tl.tuple,
    taps: tl.tensor,
    step: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    total = tl.full(channels.shape, 0, tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(taps + channels * TAPS + tap, mask, 0.0).to(tl.float32)
        total += _input(where, step + tap, channels, mask).to(tl.float32) * weight
    return total * _sigmoid(total)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-tl.maximum(x, -80.0)))
