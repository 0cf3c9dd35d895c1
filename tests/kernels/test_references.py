"""Each kernel in Triton's interpreter. `make accept-gpu` runs the same checks on a GPU."""

import numpy as np
import pytest
import torch

from benchmarks.accept.kernels import CHECKS, Case
from benchmarks.accept.random_batches import step_inputs_of
from remask.runtimes.gpu.device import Device
from remask.runtimes.kernels.arguments import FP8, CarryRecord, Form
from remask.sampling import Action
from tests.passes import batch_of, text_pass


@pytest.fixture
def small_tiles(interpreted, monkeypatch):
    """As on a GPU, a program takes few rows, so there are several programs."""
    monkeypatch.setattr("remask.runtimes.kernels.common.TILE", 4096)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kernel", CHECKS)
def test_a_kernel_matches_its_reference(small_tiles, kernel, seed):
    case = Case(Device(), seed)
    assert [each.name for each in case.both] == ["triton", "pytorch"]
    CHECKS[kernel](case)


def test_fp8_rounds_to_the_nearest_code_also_at_a_power_of_two(interpreted):
    x = torch.tensor([[448, 1.97, 31.5, -63.9, 17, 19, 0.0029, 0.0009, -0.015, 0]])
    codes = Device().kernels().quantise(x, Form.FP8).codes
    np.testing.assert_array_equal(codes.float(), x.to(FP8).float())


def test_a_step_ahead_moves_back_in_every_cache_group(interpreted):
    case, table = Case(Device(), 0), [7, 2, 9, 4, 1, 11, 0, 6, 5]
    queued, moved = (
        batch_of(text_pass(context, [1] * 4), tables=[table], groups=3) for context in (65, 62)
    )
    record = CarryRecord(Action.VERIFY, 0, 1, 0, 4, 4, 65, 3, 0, 0, 0, 0, 0, 0)
    for kernels in case.both:
        inputs = step_inputs_of(queued, case, 1, 1)
        inputs.by_row.carries[0] = len(inputs.heap)
        inputs = inputs._replace(heap=torch.cat([inputs.heap, inputs.heap.new_tensor(record)]))
        kernels.resolve(inputs, inputs.heap.new_full([128], 62), 256)
        np.testing.assert_array_equal(inputs.groups[:, 0, :4], moved.slots)
        np.testing.assert_array_equal(inputs.by_position.positions[:4], moved.positions)
