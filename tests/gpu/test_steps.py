"""A step is one upload, one CUDA graph and one wait, and a broken device ends the engine."""

import random
import threading

import pytest
import torch

from remask import Engine
from remask.engine.draft_model import DraftSetup
from remask.loading.selection import choose
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu import buckets
from remask.runtimes.gpu.ops import TorchRuntime
from remask_client import InternalError, Reply, Unavailable
from tests.dflash import golden
from tests.gpu.conftest import PretendDevice
from tests.gpu.graphs import Graph
from tests.passes import LIMITS, batch_of, text_pass
from tests.probe import DRAFTER_LATENCY, FIXED_LATENCY, ProbedRuntime, random_request

SMALL = {"precision": "fp32", "max_context": 192, "max_batch": 9, "kv_cache_mb": 4}


def load(model, runtime, drafter=False):
    setup = choose(model, runtime=runtime, drafter=drafter, **SMALL)
    probed = ProbedRuntime(setup.runtime)
    probed.of_drafter = drafter and ProbedRuntime(setup.draft_runtime)
    drafting = DraftSetup(setup.drafter, probed.of_drafter, DRAFTER_LATENCY) if drafter else None
    return (
        Engine(setup.bundle, setup.limits, probed, FIXED_LATENCY, drafting),
        probed,
        setup._device,
    )


@pytest.mark.parametrize("drafter", ["masks", "denoiser", "dflash"])
@pytest.mark.parametrize("runtime", ["tensorrt", "torch"])
@pytest.mark.default_cases("tensorrt-masks", "torch-denoiser", "torch-dflash")
def test_a_mixed_load_captures_nothing_and_waits_at_most_once_a_pass(
    gpus, monkeypatch, tiny_bundle, runtime, drafter
):
    monkeypatch.setattr("remask.runtimes.gpu.device.CudaDevice.warms_up", True)
    tiny = tiny_bundle.path
    models = {
        "masks": (tiny, False),
        "denoiser": (tiny, tiny),
        "dflash": (golden.TARGET, golden.HEAD),
    }
    engine, probed, device = load(models[drafter][0], runtime, models[drafter][1])
    assert device.counts["captures"] == 17 * (1 if drafter == "masks" else 2)
    device.counts.clear()
    chance = random.Random(0)
    extras = [
        {"top_p": 0.8, "top_logprobs": 2},
        {"regex": "[a-z ]{30}"},
        {"presence_penalty": 1},
        {},
    ]
    requests = [
        random_request(chance, 192) | {"strategy": None, "max_tokens": 20} | extras[n % 4]
        for n in range(12)
    ]
    with engine:
        for stream in [engine.stream(**request) for request in requests]:
            Reply.join(stream)

    drafts = probed.of_drafter.batches if probed.of_drafter else []
    passes = len(probed.batches) + len(drafts)
    assert drafts or drafter == "masks"
    assert max(len(batch.input_ids) for batch in probed.batches) > 128
    waits = device.counts.pop("waits")
    assert device.counts == {"replays": passes, "uploads": passes}
    assert waits < passes if drafter == "dflash" else waits == passes  # its drafts are not read


def test_the_stand_in_for_a_graph_keeps_addresses_and_refuses_reads_on_the_host():
    held, out = [torch.ones(2)], torch.zeros(2)
    graph = Graph(lambda: out.copy_(held[0] * 2))
    held[0] += 1
    held[0] = torch.full([2], 9.0)
    graph.replay()
    assert out.tolist() == [4, 4]
    with pytest.raises(AssertionError, match="waits for the device"):
        Graph(lambda: out * int(out[0]))


def test_few_buckets_hold_every_batch():
    limits = RuntimeLimits(pages=1, slots=32768, sequences=128, token_budget=1024, widest_pass=2112)
    every = buckets.buckets_for(limits)
    assert len(every) == 23
    for positions in range(1, 2113):
        for rows in (0, min(positions, 1024)):
            bucket = next(b for b in every if b.positions >= positions and b.rows >= rows)
            assert bucket.positions <= max(128, 1.5 * positions)


@pytest.mark.parametrize(
    ("contexts", "count", "table"),
    [
        ([125], 4, [0] * 5),  # past the context
        ([0], 1, [LIMITS.pages]),
        ([0], 1, [-1]),
        ([0] * 4, 1, [0]),  # too many sequences
        ([0] * 3, 100, [0] * 4),  # too many positions
    ],
)
def test_a_batch_outside_the_limits_is_refused_on_the_host(tiny_bundle, contexts, count, table):
    runtime = TorchRuntime(tiny_bundle, LIMITS, PretendDevice(0))
    passes = [text_pass(context, [1] * count) for context in contexts]
    with pytest.raises(ValueError, match="is outside"):
        runtime.run(batch_of(*passes, tables=[table] * 4))


def test_an_arrival_is_admitted_while_the_device_is_busy(gpus, tiny_bundle):
    engine, probed, device = load(tiny_bundle.path, "torch")
    arrivals, running, waited = [], [], threading.Event()
    probed.before_pass = lambda _: arrivals or arrivals.append(engine.stream([4, 5], max_tokens=2))
    device.on_wait = lambda: (running.append(engine.load_now()["running"]), waited.set())
    with engine:
        engine.generate([1, 2, 3], max_tokens=2)
        assert Reply.join(arrivals[0]).completion_tokens == 2
    assert (len(probed.batches[0].lengths), running[0]) == (1, 2)


@pytest.mark.parametrize("is_sticky", [False, True])
def test_only_a_fault_that_breaks_the_device_ends_the_engine(gpus, tiny_bundle, is_sticky):
    engine, _, device = load(tiny_bundle.path, "torch")

    def fail():
        device.on_wait, device.is_usable = lambda: None, lambda: not is_sticky
        raise RuntimeError("CUDA error: an illegal memory access\nA long hint")

    device.on_wait = fail
    with engine:
        with pytest.raises(Unavailable if is_sticky else InternalError) as caught:
            engine.generate([1, 2, 3], max_tokens=2)
        if is_sticky:
            assert "illegal memory access), so the model has to restart" in str(caught.value)
            with pytest.raises(Unavailable, match="the GPU failed"):
                engine.probe()
        else:
            assert engine.generate([1, 2, 3], max_tokens=2).completion_tokens == 2
