"""Each kernel in Triton's interpreter. `make accept-gpu` runs the same checks on a GPU."""

import numpy as np
import pytest
import torch

from benchmarks.accept.kernels import CHECKS, Case
from remask.runtimes.gpu.device import Device
from remask.runtimes.kernels.arguments import FP8, Form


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
