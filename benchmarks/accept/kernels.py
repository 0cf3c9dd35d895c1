"""Each kernel against its reference, on random shapes. The tests run these in the interpreter."""

import argparse
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from benchmarks.accept.random_batches import (
    attention_batch,
    recurrent_batch,
    sampling_batch,
    step_inputs_of,
)
from remask.bundle.precisions import BLOCK
from remask.forward import ForwardBatch
from remask.loading.devices import gpus_for, open_device
from remask.program.caches import PAGE_SIZE, StateShape
from remask.program.ops import Activation, Routing
from remask.runtimes import host_sampling
from remask.runtimes.gpu.device import Device
from remask.runtimes.kernels import Kernels, reference, reference_kernels, results
from remask.runtimes.kernels.arguments import (
    FP8,
    Activations,
    Cache,
    DeltaLayer,
    Epilogue,
    Form,
    Pending,
    Rope,
    RopeWeights,
    Router,
    StepInputs,
    Tiles,
    Weights,
)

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
        self.activation = get_args(Activation)[(seed + seed // 3) % 3]
        self.has_extras = seed % 6 < 3  # sinks, and experts in MXFP4 with biases
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device.torch, self.dtype)

    def rows(self, parts: int = 1) -> Tensor:
        """Of very different sizes, and one of zeros."""
        count, width = self.chance.randint(2, 70), self.chance.choice([24, 64, 576, 4096, 5000])
        x = self.normal(count, parts * width) * (2 * self.normal(count, 1)).clamp(max=2).exp()
        x[0] = 0
        return x

    def cache(self, kv_heads: int, size: int) -> Cache:
        pool = self.normal(2, _PAGES * PAGE_SIZE, kv_heads + 1, size)  # with room to spare
        keys, values = (reference.to_fp8(pool) if self.in_fp8 else pool)[:, :, :kv_heads]
        scales = self.normal(kv_heads, 2).float().clamp(-1, 1).round().exp2()
        return Cache(keys, values, scales if self.in_fp8 else None)

    def weights(self, *shape: int, group: int = 0) -> Weights:
        """The last two sizes are the outputs and inputs.

        With a `group` size they are in 4 bits, which is MXFP4 if that size is MXFP4's.
        """
        *stack, outputs, inputs = shape
        plain = self.normal(*shape) / inputs**0.5
        if group:
            codes, zeros = (
                torch.randint(most, size, generator=self._generator).to(self.device.torch)
                for most, size in (
                    (256, (*stack, outputs, inputs // 2)),
                    (16, (*stack, inputs // group, outputs)),
                )
            )
            if group == BLOCK:
                return Weights(codes.byte(), (zeros % 4 + 120).byte())
            scales = self.normal(*zeros.shape).float() / (6 * inputs**0.5)
            return Weights(codes.byte(), scales.view(torch.int32) & -16 | zeros.int())
        rounded = self.both[1].quantise(plain.view(-1, inputs), self.form)
        if rounded.scales is None:
            return Weights(plain)
        return Weights(rounded.operand.view(shape), rounded.scales.view(*stack, 1, outputs))

    def counters(self) -> Tensor:
        return torch.zeros(2048, dtype=torch.int32, device=self.device.torch)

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


def assert_near(found: Activations, expected: Activations, tolerance: float) -> None:
    """Row by row, for results that are rounded twice, where single values can differ by more."""
    pairs = [(found.values, expected.values, tolerance)] * (found.values is not None)
    if found.codes is not None:
        pairs.append((_widened(found), _widened(expected), 0.05))
    for one, other, limit in pairs:
        assert one is not None and other is not None
        errors, sizes = (x.norm(dim=1) for x in (one.float() - other.float(), other.float()))
        assert (errors <= limit * (sizes + sizes.mean())).all(), f"off by {errors.max():.3g}"


def _widened(x: Activations) -> Tensor:
    assert x.codes is not None and x.scales is not None
    return x.codes.float() * reference.by_column(x.scales, x.block, x.codes.shape[1])


def assert_same_bits(found: Activations, expected: Activations, rows: slice = slice(None)) -> None:
    for one, other in zip(found.tensors, expected.tensors, strict=True):
        if one is not None and other is not None:
            assert torch.equal(one.float(), other[rows].float()), "the bits depend on the batch"


def check_quantise(case: Case) -> None:
    x = case.rows()
    assert_same(case.form, *(each.quantise(x, case.form) for each in case.both))


def check_swiglu(case: Case) -> None:
    x = case.rows(parts=2)
    assert_same(case.form, *(each.swiglu(x, case.form, case.activation) for each in case.both))


def check_norm(case: Case) -> None:
    x = case.rows()
    addend, gains = case.chance.choice([None, case.normal(*x.shape)]), case.normal(x.shape[1])
    rows = case.chance.choice([None, case.device.upload(np.array([1, 0, 1], np.int32))])
    found, expected = (k.norm(Pending(x, addend, rows), gains, 1e-5, case.form) for k in case.both)
    assert_close(found[0], expected[0])
    assert_same(case.form, found[1], expected[1])


def check_matmul(case: Case) -> None:
    """In the seed's type or FP8, and in 4 bits. No tiling and no batch may change a bit."""
    chance, kernels, arrivals = case.chance, case.both[0], case.counters()
    for group in (0, chance.choice([16, 128]), BLOCK):
        count, outputs = chance.randint(20, 70), 2 * chance.randint(1, 90)
        inputs = group * (chance.randint(8, 11) if group > 16 else 3) or chance.randint(1024, 1100)
        weights = case.weights(outputs, inputs, group=group)
        plain, block = case.normal(count, inputs), chance.choice([0, 64, 96, 256])
        x = reference.quantise(plain, weights.form, block)
        activation = chance.choice(["", *get_args(Activation)])
        bias, addend = (
            chance.choice([None, case.normal(*rows, outputs)]) for rows in ([], [count])
        )
        form = case.form if activation else Form.PLAIN
        epilogue = Epilogue(case.dtype, bias, addend, activation, form)
        found, expected = (k.matmul(x, weights, epilogue, Tiles(64, arrivals)) for k in case.both)
        is_coarse = weights.form is Form.FP8  # as Hopper's sums of FP8 products are
        assert_near(found, expected, max(_TOLERANCES[case.dtype], 3e-3 * is_coarse))
        assert not arrivals.any()
        last = reference.quantise(plain[-3:].clone(), weights.form, block)
        epilogue = epilogue._replace(addend=None if addend is None else addend[-3:].clone())
        is_narrow = not group and weights.weight.itemsize <= 2
        for tiles in (Tiles(16, arrivals), Tiles(128 if is_narrow else 64)):
            again = kernels.matmul(last, weights, epilogue, tiles)
            if kernels.name == "triton":  # a reference's sums are in the order that BLAS chooses
                assert_same_bits(again, found, slice(-3, None))


def random_router(case: Case) -> Router:
    chance = case.chance
    groups, size = chance.choice([1, 1, 3, 8]), chance.choice([4, 6, 32])
    flags = chance.random() < 0.5, chance.random() < 0.5
    experts = Routing(groups * size, chance.randint(1, 4), 0, *flags, 2.5, groups, -(-groups // 2))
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
    count, group = case.chance.choice([1, 12, 150]), case.chance.choice([0, 0, 16])
    group = BLOCK if case.has_extras and not case.in_fp8 else group
    hidden, width = (case.chance.randint(2, 9) * (group or 13) for _ in "ab")
    slots = case.normal(count).int() + 1
    routes = case.both[1].route(case.normal(count, 4).float(), router, slots)
    shapes = (2 * width, hidden), (hidden, width)
    matrices = [case.weights(4, *shape, group=group) for shape in shapes]
    x = case.normal(count, hidden)
    biases = tuple(5 * case.normal(4, rows) if case.has_extras else None for rows, _ in shapes)
    found, expected = outs = [case.normal(count, hidden) for _ in case.both]
    for kernels, out in zip(case.both, outs, strict=True):
        kernels.experts(x, routes, tuple(matrices), case.activation, out, biases)
    tolerance = max(_TOLERANCES[case.dtype], 0.02 * case.in_fp8)
    assert (found - expected).float().norm() <= tolerance * expected.float().norm()


def check_rope(case: Case) -> None:
    """Alone, and as the epilogue of a product."""
    heads, kv_heads, size = case.heads()
    at = step_inputs_of(attention_batch(case.chance, _PAGES), case, heads, kv_heads).by_position
    heads *= case.chance.random() < 0.8  # a draft head's context has no queries
    tables = [(case.normal(1024, size // 2), case.normal(1024, size // 2)) for _ in "qk"]
    gains = case.chance.choice([(None, None), (case.normal(size), case.normal(size))])
    weights = RopeWeights(tables[0], tables[1], *gains, 1e-5, case.chance.random() < 0.5)
    width, cache = (heads + 2 * kv_heads) * size, case.cache(kv_heads, size)
    caches = cache, Cache(cache.keys.clone(), cache.values.clone(), cache.scales)
    ropes = [Rope(weights, each, at) for each in caches]

    def compare(*queries: Tensor) -> None:
        assert_close(*queries)
        assert_close(*(each.keys for each in caches))
        assert_close(*(each.values for each in caches))

    qkv = case.normal(len(at.slots), width)
    copies = qkv, qkv.clone()
    for kernels, own, rope in zip(case.both, copies, ropes, strict=True):
        kernels.rope(own, rope)
    compare(*copies)
    if heads:  # a layer that shares another's cache has only queries
        alone = [qkv[:, : heads * size].clone() for _ in case.both]
        for kernels, own, rope in zip(case.both, alone, ropes, strict=True):
            kernels.rope(own, rope._replace(writes=False))
        compare(*alone)
    if heads and size <= 128:  # small integers have exact sums, so RoPE's inputs are equal
        x, matrix = (case.normal(rows, 32).round() / 2 for rows in (len(qkv), width))
        queries = (
            k.matmul(Activations(x), Weights(matrix), Epilogue(case.dtype, rope=rope), Tiles(64))
            for k, rope in zip(case.both, ropes, strict=True)
        )
        compare(*(each.operand[at.slots >= 0] for each in queries))


def check_attention(case: Case) -> None:
    """Neither the plan nor an overestimate of the lengths in it may change a bit."""
    (heads, kv_heads, size), batch = case.heads(), attention_batch(case.chance, _PAGES)
    cache, padding = case.cache(kv_heads, size), case.chance.randrange(9)
    count, window = len(batch.input_ids) + padding, case.chance.choice([0, 0, 40, 150])
    is_stale = np.ones(_PAGES * PAGE_SIZE, bool)
    oldest = np.minimum.reduceat(batch.window_ends, batch.starts[:-1]) - (window or 1 << 30) + 1
    for table, start, end in zip(batch.block_tables[0], oldest.clip(0), batch.lengths, strict=True):
        is_stale[(table[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[start:end]] = False
    for each in (cache.keys, cache.values):
        each.view(torch.uint8)[case.device.upload(is_stale)] = 0xFF  # NaN in every type
    qkv, arrivals = case.normal(count, (heads + 2 * kv_heads) * size), case.counters()
    sinks = 3 * case.normal(heads).float() + 2 if case.has_extras else None

    def attend(kernels: Kernels, inputs: StepInputs) -> Activations:
        out = Activations.empty(qkv, heads * size, case.form | Form.PLAIN, size)
        kernels.attention(qkv, cache, inputs, window, size**-0.5, arrivals, out, sinks)
        return out

    def planned(programs: int, bounds: ForwardBatch) -> StepInputs:
        return step_inputs_of(batch, case, heads, kv_heads, plan=(programs, bounds, padding))

    found, expected = (attend(kernels, planned(0, batch)) for kernels in case.both)
    assert found.values is not None and expected.values is not None
    assert_close(found.values, expected.values)
    assert_near(found, expected, _TOLERANCES[case.dtype])
    bounds = replace(batch, lengths=batch.lengths + 32, visible_until=batch.visible_until + 32)
    assert_same_bits(attend(case.both[0], planned(case.chance.choice([24, 264]), bounds)), found)
    assert not arrivals.any()


def check_conv(case: Case) -> None:
    inputs = step_inputs_of(attention_batch(case.chance, _PAGES, only_chains=True), case, 1, 1)
    width, lane = case.chance.choice([(24, 32), (64, 32), (1100, 256)])
    x, pool = (
        case.normal(len(inputs.by_position.slots), width),
        case.normal(5, _PAGES * PAGE_SIZE, lane),
    )
    taps = case.normal(width, 1, case.chance.randint(1, 4))
    outs, pools = (case.normal(*x.shape), case.normal(*x.shape)), (pool, pool.clone())
    for kernels, out, own in zip(case.both, outs, pools, strict=True):
        kernels.conv(x, taps, own[: -(-width // lane)], inputs, out)
    assert_close(*outs)
    assert torch.equal(*pools)


def check_delta(case: Case) -> None:
    chance = case.chance
    inputs = step_inputs_of(recurrent_batch(chance), case, 1, 1, states=7)
    heads = chance.choice([(1, 2, 128, 40), (2, 2, 24, 16)])
    s, count = StateShape(1, *heads, chance.choice([2, 4])), len(inputs.by_position.slots)
    decay = case.normal(s.heads).float() - 2, case.normal(s.heads).float()
    weights = case.normal(s.channels, 1, s.taps), *decay
    pools = case.normal(7, *s.matrices).float(), case.normal(7, *s.log)
    layers = [DeltaLayer(*weights, *(pool.clone() for pool in pools)) for _ in case.both]
    x, gates = case.normal(count, s.channels), case.normal(count, 2 * s.heads).float()
    outs = [case.normal(count, s.heads * s.value_size) for _ in case.both]
    for kernels, layer, out in zip(case.both, layers, outs, strict=True):
        kernels.delta(x, gates, layer, inputs, out)
    assert_close(*outs)
    assert_close(*(each.matrices for each in layers))
    assert torch.equal(*(each.logs for each in layers))


def check_sampling(case: Case) -> None:
    """Against the CPU runtimes' sampler too, so a seed draws the same tokens on both."""
    vocab = case.chance.choice([40, 272, 1500, 9001])
    batch, likely = sampling_batch(case.chance, vocab)
    inputs = step_inputs_of(batch, case, 1, 1, vocab)
    logits = 2 * case.normal(len(inputs.by_row.is_live), vocab)
    logits[:, likely] += 6
    host = host_sampling.sample(logits.float().cpu().numpy(), batch.samplings)
    for kernels in case.both:
        table = logits.new_zeros(len(logits), results.COLUMNS, dtype=torch.float32)
        kernels.sampling(logits, inputs.by_row, inputs.heap, table)
        sampled = results.split_table(table.cpu().numpy(), batch.samplings)
        for sampling, found, expected in zip(batch.samplings, sampled, host, strict=True):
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
    name: globals()[f"check_{name}"]
    for name in Kernels._fields[1:]
    if name not in ("resolve", "accept")  # they need an engine's state, so the goldens check them
}


def failures_of(check: Callable[[Case], None], device: Device, seeds: int) -> dict[int, str]:
    failures = {}
    for seed in range(seeds):
        try:
            with device.active():
                check(Case(device, seed))
        except Exception as error:  # a mismatch, or the compiler's or the device's error
            place = traceback.extract_tb(error.__traceback__)[1]
            failures[seed] = f"{type(error).__name__} at `{place.line}`: {error}"
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seeds", type=int, default=12)
    arguments = parser.parse_args()
    device = open_device(next(iter(gpus_for(arguments.device)), None))
    has_failed = False
    for name, check in CHECKS.items():
        failures = failures_of(check, device, arguments.seeds)
        for seed, error in failures.items():
            print(f"{name}: FAILED with seed {seed}: {error}")
        agreed = f"{arguments.seeds - len(failures)} of {arguments.seeds}"
        print(f"{name}: {device.kernels().name} agrees on {agreed} shapes", flush=True)
        has_failed |= bool(failures)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
