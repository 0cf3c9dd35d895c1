"""How work is divided among programs, and which kernel a product gets."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.accept import kernels as checks
from remask.runtimes.gpu.attention_plan import AttentionPlanner
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.products import Products
from remask.runtimes.kernels import reference_kernels
from remask.runtimes.kernels.arguments import Weights
from tests.passes import batch_of, text_pass


@pytest.mark.parametrize("contexts", [[1023], [131_000], [5, 9000, 700], [1023] * 64])
def test_a_plan_covers_each_context_within_its_bounds(contexts):
    passes = [text_pass(context, [0]) for context in contexts]
    planner, count = AttentionPlanner(32, 8, programs=264), len(contexts)
    plan = planner.plan(batch_of(*passes, tables=[range(4096)] * count))
    firsts, _, _, starts, ends = plan.work
    assert len(firsts) <= planner.most_work(count, count)
    assert plan.splits.sum() <= planner.most_partials(count)
    assert (plan.splits[firsts[planner.most_shared :]] == 1).all()
    for position, context in enumerate(contexts):
        own = firsts == position
        assert [*starts[own], context + 1] == [0, *ends[own]]
    assert (len(firsts) == count) == (count == 64)  # 64 streams fill the GPU unsplit


def test_the_planner_and_the_kernel_agree_on_where_splits_end(interpreted):
    """Past 2,048 slots they grow."""
    case, batch = checks.Case(Device(), 0), batch_of(text_pass(2700, [0]), tables=[range(85)])
    cache, queries = checks.Cache(*case.normal(2, 85 * 32, 1, 16)), case.normal(1, 16)
    outs = [checks.Activations(torch.empty(1, 16)) for _ in range(3)]
    for programs, out in zip((0, 3, 264), outs, strict=True):
        inputs = checks.step_inputs_of(batch, case, 1, 1, plan=(programs, batch, 0))
        case.both[0].attention(queries, cache, inputs, 0, 0.25, case.counters(), out)
    assert all(torch.equal(out.values, outs[0].values) for out in outs)


def test_only_picked_experts_get_programs(interpreted):
    case, grids = checks.Case(Device(), 0), []
    routes = torch.tensor([[40, 3]], dtype=torch.int32), torch.ones(1, 2)
    matrices = Weights(case.normal(64, 32, 16)), Weights(case.normal(64, 16, 16))
    with mock.patch(
        "remask.runtimes.kernels.common.launch",
        lambda kernel, grid, *_, **__: grids.append((kernel.__name__, np.prod(grid))),
    ):
        case.both[0].experts(case.normal(1, 16), routes, matrices, "silu", case.normal(1, 16))
    assert grids == [("group", 64), ("matmul", 2), ("matmul", 2), ("combine", 1)]


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_candidates_are_timed_once_and_cublas_is_one_only_for_speed(batch_invariant):
    kernels, used, timed = reference_kernels(), Counter(), []

    def matmul(x, weights, epilogue, tiles, out):
        used[tiles.rows, tiles.arrivals is not None] += 1
        return kernels.matmul(x, weights, epilogue, tiles, out)

    products = Products(kernels._replace(matmul=matmul), batch_invariant)
    x, weight = torch.ones(100, 8).bfloat16(), torch.ones(4, 8).bfloat16()
    products.plain(x, weight)
    assert used.total() == batch_invariant
    used.clear()
    products.timer = lambda candidates: timed.append(len(candidates)) or len(candidates) - 2
    for _ in range(2):
        assert torch.equal(products.plain(x, weight), x @ weight.T)
    assert (timed, used) == ([3 if batch_invariant else 4], {(128, False): 2})


def test_the_check_reports_every_failure_with_its_seed():
    def check(case):
        assert case.dtype != torch.bfloat16, "wrong"

    failures = checks.failures_of(check, Device(), 6)
    assert list(failures) == [1, 4]
    assert "wrong" in failures[4]
