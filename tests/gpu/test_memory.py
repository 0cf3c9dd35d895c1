"""The memory of a first start, on a device that counts what is allocated."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.random_checkpoint import SHAPES
from remask import Engine
from remask.config import GPU
from remask.engine.limits import MB
from remask.loading import selection, tensorrt
from remask.loading.fp8 import gate
from remask.loading.warmup import exercise
from remask.models.llama import Llama
from remask.runtimes.memory import weight_bytes
from remask_export.checkpoint.detect import Recognised
from tests import tiny
from tests.gpu import fake_tensorrt
from tests.gpu.conftest import PretendDevice
from tests.probe import FIXED_LATENCY

CARD = 3 * 10**9


class Allocator:
    """Counts each tensor's storage and each engine's weights, until they are collected."""

    def __init__(self):
        self.sizes, self.used, self.peak = {}, 0, 0

    def add(self, owner, size):
        if id(owner) not in self.sizes:
            self.sizes[id(owner)] = size
            self.used += size
            self.peak = max(self.peak, self.used)
            weakref.finalize(owner, self._free, id(owner))

    def _free(self, key):
        self.used -= self.sizes.pop(key)


@pytest.fixture
def allocator(gpus, monkeypatch):
    """It leaves out the KV cache and a step's buffers, whose sizes come from the limits."""
    allocator, load = Allocator(), fake_tensorrt.Runtime.deserialize_cuda_engine

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                allocator.add(storage := tensor.untyped_storage(), storage.nbytes())
            return result

    class CountingDevice(PretendDevice):
        def active(self):
            return Counting()

        def capture(self, launch):
            return launch  # the stand-in for a graph keeps all of a step's tensors

        def zeros(self, size):
            with torch._C._DisableTorchDispatch():
                memory = super().zeros(size)
            allocator.add(memory.untyped_storage(), 0)
            return memory

        def free_memory(self):
            gc.collect()
            return CARD - allocator.used

    def load_counted(runtime, data):
        engine = load(runtime, data)
        allocator.add(engine, engine._weight_bytes)
        return engine

    monkeypatch.setattr("remask.runtimes.gpu.device.CudaDevice", CountingDevice)
    monkeypatch.setattr(fake_tensorrt.Runtime, "deserialize_cuda_engine", load_counted)
    return allocator


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_no_step_of_a_first_start_holds_the_weights_twice(allocator, tmp_path, monkeypatch, kind):
    """The gate tries its fallbacks too. Batches are short, in proportion to the model."""

    def briefly(bundle, limits, runtime, *_):
        return exercise(bundle, limits, runtime, ["Hi"], max_tokens=1)

    for module in (gate, tensorrt):
        monkeypatch.setattr(module, "exercise", briefly)
    monkeypatch.setattr(tensorrt, "MAX_DRAFT_WIDTH", 4)
    monkeypatch.setattr(selection, "warm_up", lambda runtime: None)
    monkeypatch.setattr(gate, "_AIM", 2)
    monkeypatch.setattr(gate, "_BF16_SHARES", (0.05,))
    monkeypatch.setattr(gate, "LEAST_FP8_AGREEMENT", 0)
    shape = {"hidden_size": 192, "num_hidden_layers": 16, "max_position_embeddings": 64}
    shape |= {"intermediate_size": 256, "spread": 0.02}
    if kind == "experts":
        shape |= {"body": "Qwen3Moe", "num_experts": 4, "num_experts_per_tok": 1}
        shape |= {"moe_intermediate_size": 96}
    model = tiny.write_checkpoint(tmp_path / "model", **shape)

    setup = selection.choose(model, runtime="tensorrt", max_batch=1)

    assert setup.choice.precision == "fp8"
    served = weight_bytes(setup.bundle, "tensorrt")
    print(f"The peak is {allocator.peak / served:.3f} times the served weights")
    assert 0.95 * served < allocator.peak < 1.2 * served


def test_a_70b_model_and_its_gate_fit_an_h100():
    config = SHAPES["nemotron-8b"] | {"hidden_size": 8192, "intermediate_size": 28672}
    a = Llama.from_config(config | {"num_hidden_layers": 80, "num_attention_heads": 64})
    bundle = SimpleNamespace(architecture=a, recipe=SimpleNamespace(precision="bf16"))
    weights = Recognised(None, a, {}).bytes_in("fp8")
    assert a.parameters > 70e9
    assert weights + gate.gate_limits(bundle).kv_cache_mb * MB < 76e9


@pytest.mark.parametrize("drafted", [False, True])
def test_the_pool_takes_what_loading_has_left(gpus, tiny_bundle, monkeypatch, drafted):
    """Each graph takes memory that no estimate knows of."""
    captured, capture = [], PretendDevice.capture
    monkeypatch.setattr(PretendDevice, "free_memory", lambda _: CARD - 40 * MB * len(captured))
    monkeypatch.setattr(
        PretendDevice, "capture", lambda *args: captured.append(1) or capture(*args)
    )
    options = {"runtime": "torch", "max_context": 64, "drafter": drafted and tiny_bundle.path}
    setup = selection.choose(tiny_bundle.path, **options)

    left = CARD / MB - 40 * len(captured) / 2 - 1024  # graphs are captured again for the real pool
    assert setup.limits.kv_cache_mb * (1 + drafted) == pytest.approx(0.9 * left, abs=0.1)
    sizes = setup.limits.for_runtime(setup.bundle, GPU.token_budget)
    assert (setup.draft_runtime if drafted else setup.runtime).limits == sizes
    with (
        Engine(setup.bundle, setup.limits, setup.runtime, FIXED_LATENCY) as engine,
        Engine.load(tiny_bundle.path, device="cpu", max_context=64) as reference,
    ):
        texts = [each.generate([1, 2, 3], max_tokens=40).token_ids for each in (engine, reference)]
    assert texts[0] == texts[1]
