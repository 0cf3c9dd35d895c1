"""Each kernel against its reference, on random shapes. The tests run these in the interpreter."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.accept.random_batches import attention_batch, sampling_batch, step_inputs_of
from remask.loading.devices import gpus_for, open_device
from remask.runtimes import host_sampling, packed
from remask.runtimes.device import Device
from remask.runtimes.kernels import Kernels, reference_kernels
from remask.runtimes.kernels.arguments import (
    FP8,
    Activations,
    ExpertMatrices,
    Form,
    RopeWeights,
    Router,
)
from remask.runtimes.kernels.quantise_reference import to_fp8
from remask_export.attention import PAGE_SIZE
from remask_export.experts import Experts

_TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2, FP8: 0.13}
_PAGES = 64


class Case:
    """The random choices of one seed. Successive seeds take each type in turn."""

    def __init__(self, device: Device, seed: int) -> None:
        self.device, self.chance = device, Random(seed)
        self.both: tuple[Kernels, Kernels] = device.kernels(), reference_kernels()
        self.dtype = (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
        self.in_fp8 = bool(seed % 2) and (device.has_fp8_products or not device.has_graphs)
        self.form = (
            self.chance.choice([Form.FP8, Form.FP8 | Form.PLAIN]) if self.in_fp8 else Form.PLAIN
        )
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device.torch, self.dtype)

    def rows(self, parts: int = 1) -> Tensor:
        """Of very different sizes, and one of zeros."""
        count, width = self.chance.randint(2, 70), self.chance.choice([24, 64, 576, 4096, 5000])
        x = self.normal(count, parts * width) * (2 * self.normal(count, 1)).clamp(max=2).exp()
        x[0] = 0
        return x

    def pool(self, kv_heads: int, size: int) -> Tensor:
        values = self.normal(2, _PAGES * PAGE_SIZE, kv_heads + 1, size)  # with room to spare
        return (to_fp8(values) if self.in_fp8 else values)[:, :, :kv_heads]

    def heads(self) -> tuple[int, int, int]:
        kv_heads, group = self.chance.randint(1, 2), self.chance.choice([1, 3, 4, 8])
        return kv_heads * group, kv_heads, self.chance.choice([8, 64, 96, 128, 256])


def assert_close(found: Tensor, expected: Tensor) -> None:
    tolerance = _TOLERANCES[expected.dtype]
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=tolerance)


def assert_same(form: Form, found: Activations, expected: Activations) -> None:
    if Form.PLAIN in form:
        assert found.values is not None and expected.values is not None
        assert_close(found.values, expected.values)
    if Form.FP8 in form:
        assert found.codes is not None and expected.codes is not None
        torch.testing.assert_close(found.scales, expected.scales, atol=0, rtol=1e-2)
        assert_close(found.codes, expected.codes)
        assert (found.codes.float() == expected.codes.float()).float().mean() > 0.98


def check_quantise(case: Case) -> None:
    x = case.rows()
    assert_same(case.form, *(each.quantise(x, case.form) for each in case.both))


def check_swiglu(case: Case) -> None:
    x = case.rows(parts=2)
    gelu = case.chance.random() < 0.5
    assert_same(case.form, *(each.swiglu(x, case.form, gelu) for each in case.both))


def check_norm(case: Case) -> None:
    x = case.rows()
    addend, gains = case.chance.choice([None, case.normal(*x.shape)]), case.normal(x.shape[1])
    residuals = x, x.clone()
    pairs = zip(case.both, residuals, strict=True)
    assert_same(case.form, *(k.norm(own, addend, gains, 1e-5, case.form) for k, own in pairs))
    assert_close(*residuals)


def check_matmul(case: Case) -> None:
    count, inputs, outputs = (case.chance.randint(1, most) for most in (150, 400, 200))
    x: Any = case.normal(count, inputs)
    weight: Any = case.normal(outputs, inputs) / inputs**0.5
    scales = None
    if case.in_fp8:
        (_, x, of_x), (_, weight, of_weight) = (
            case.both[1].quantise(t, Form.FP8) for t in (x, weight)
        )
        assert of_weight is not None
        scales = of_x, of_weight.T
    found, expected = (k.matmul(x, weight, scales, case.normal(count, outputs)) for k in case.both)
    assert_close(*((found.bfloat16(), expected.bfloat16()) if scales else (found, expected)))


def random_router(case: Case) -> Router:
    chance = case.chance
    groups, size = chance.choice([1, 1, 3, 8]), chance.choice([4, 6, 32])
    flags = chance.random() < 0.5, chance.random() < 0.5
    experts = Experts(
        groups * size, chance.randint(1, 4), 0, 0, (), *flags, 2.5, groups, -(-groups // 2)
    )
    bias, gains = (chance.choice([None, case.normal(experts.count).float() / 9]) for _ in "ab")
    return Router(experts, bias, gains)


def check_route(case: Case) -> None:
    router, count = random_router(case), case.chance.randint(1, 70)
    case.dtype = torch.float32  # or equal logits would be common
    logits, slots = case.normal(count, router.experts.count), case.normal(count).int()
    (ids, shares), expected = (each.route(logits, router, slots) for each in case.both)
    assert torch.equal(ids, expected[0])
    assert_close(shares, expected[1])


def check_experts(case: Case) -> None:
    router = random_router(case)
    router = router._replace(
        experts=replace(router.experts, count=4, groups=1), bias=None, gains=None
    )
    count, hidden, width = (case.chance.randint(1, most) for most in (150, 200, 100))
    routes = case.both[1].route(case.normal(count, 4).float(), router, case.normal(count).int() + 1)
    matrices = []
    for outputs, inputs in ((2 * width, hidden), (hidden, width)):
        plain = case.normal(4 * outputs, inputs) / inputs**0.5
        _, codes, scales = case.both[1].quantise(plain, case.form)
        weights = (plain if codes is None else codes).view(4, outputs, inputs)
        matrices.append(ExpertMatrices(weights, None if scales is None else scales.view(4, 1, -1)))
    x, gelu = case.normal(count, hidden), case.chance.random() < 0.5
    found, expected = outs = [case.normal(count, hidden) for _ in case.both]
    for kernels, out in zip(case.both, outs, strict=True):
        kernels.experts(x, routes, tuple(matrices), gelu, out)
    tolerance = max(_TOLERANCES[case.dtype], 0.02 * case.in_fp8)
    assert (found - expected).float().norm() <= tolerance * expected.float().norm()


def check_rope(case: Case) -> None:
    heads, kv_heads, size = case.heads()
    inputs = step_inputs_of(attention_batch(case.chance, _PAGES), case, heads, kv_heads)
    heads *= case.chance.random() < 0.8  # a draft head's context has no queries
    tables = [(case.normal(1024, size // 2), case.normal(1024, size // 2)) for _ in "qk"]
    gains = case.chance.choice([(None, None), (case.normal(size), case.normal(size))])
    weights = RopeWeights(tables[0], tables[1], *gains, 1e-5, case.chance.random() < 0.5)
    qkv = case.normal(len(inputs.by_position.slots), (heads + 2 * kv_heads) * size)
    pool = case.pool(kv_heads, size)
    results = (qkv, pool), (qkv.clone(), pool.contiguous())
    for kernels, (own_qkv, own_pool) in zip(case.both, results, strict=True):
        kernels.rope(own_qkv, weights, *own_pool, inputs.by_position)
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


def check_attention(case: Case) -> None:
    (heads, kv_heads, size), batch = case.heads(), attention_batch(case.chance, _PAGES)
    inputs, pool = step_inputs_of(batch, case, heads, kv_heads), case.pool(kv_heads, size)
    is_stale = np.ones(_PAGES * PAGE_SIZE, bool)
    for table, length in zip(batch.block_tables, batch.lengths, strict=True):
        is_stale[(table[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[:length]] = False
    pool.view(torch.uint8)[:, case.device.upload(is_stale)] = 0xFF  # NaN in every type
    count, window = len(inputs.by_position.slots), case.chance.choice([0, 0, 40, 150])
    qkv = case.normal(count, (heads + 2 * kv_heads) * size)
    outs = [case.normal(count, heads * size) for _ in case.both]
    for kernels, out in zip(case.both, outs, strict=True):
        kernels.attention(qkv, *pool, inputs, window, size**-0.5, out)
    assert_close(*outs)


def check_sampling(case: Case) -> None:
    """Against the CPU runtimes' sampler too, so a seed draws the same tokens on both."""
    vocab = case.chance.choice([40, 272, 1500, 9001])
    batch, likely = sampling_batch(case.chance, vocab)
    inputs = step_inputs_of(batch, case, 1, 1, vocab)
    logits = 2 * case.normal(len(inputs.by_row.is_live), vocab)
    logits[:, likely] += 6
    host = host_sampling.sample(logits.float().cpu().numpy(), batch.samplings)
    for kernels in case.both:
        table = logits.new_zeros(len(logits), packed.COLUMNS, dtype=torch.float32)
        kernels.sampling(logits, inputs.by_row, inputs.heap, table)
        results = packed.split_table(table.cpu().numpy(), batch.samplings)
        for sampling, found, expected in zip(batch.samplings, results, host, strict=True):
            assert found.is_finite
            for row in range(len(sampling.noise_keys)):
                assert found.token(row) == expected.token(row)
                numbers = [
                    [r.logprob(row), r.entropy(row), *r.candidates(row).scores[:1]]
                    + [logprob for _, logprob in r.top_logprobs(row)]
                    for r in (found, expected)
                ]
                np.testing.assert_allclose(numbers[0], numbers[1], atol=2e-4)
                tops = [id_ for id_, _ in found.top_logprobs(row)]
                assert len(set(tops)) == len(tops)


CHECKS: dict[str, Callable[[Case], None]] = {
    name: globals()[f"check_{name}"] for name in Kernels._fields[1:]
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seeds", type=int, default=12)
    arguments = parser.parse_args()
    device = open_device(next(iter(gpus_for(arguments.device)), None))
    for name, check in CHECKS.items():
        with device.active():
            for seed in range(arguments.seeds):
                check(Case(device, seed))
        print(f"{name}: {device.kernels().name} agrees on {arguments.seeds} shapes", flush=True)


if __name__ == "__main__":
    main()
