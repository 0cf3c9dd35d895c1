"""AWQ and GPTQ checkpoints, and GGUF files in Q4_0, on a GPU."""

import numpy as np
import pytest
import torch

from remask.loading.fp8 import gate
from remask.loading.models import prepare_bundle
from remask.loading.selection import choose
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.memory import weight_bytes
from tests import tiny
from tests.export.quantised_layouts import write_quantised
from tests.gguf_files import files
from tests.goldens import ROOT
from tests.gpu.conftest import PretendDevice
from tests.passes import LIMITS, batch_of, text_pass
from tests.probe import native_runtime

SMALL = {"max_context": 64, "max_batch": 2, "kv_cache_mb": 1}


@pytest.mark.parametrize(
    ("model", "layout", "in_four_bits"),
    [
        ("tiny", "awq", {"qkv", "out", "gate_up", "down"}),
        ("tiny", "gptq v2 reordered", {"out", "down"}),  # the others' parts differ in their order
        ("llada2", "gptq", {"qkv", "out", "gate_up", "down"}),
    ],
)
def test_the_kernel_gives_the_logits_of_the_expanded_weights(
    interpreted, matrices, tmp_path, tiny_model, model, layout, in_four_bits
):
    source = tiny_model if model == "tiny" else ROOT / model
    quantised, plain = map(prepare_bundle, write_quantised(source, tmp_path, layout))
    runtime = TorchRuntime(quantised, LIMITS, PretendDevice(0))
    packed = [name for name, each in matrices.items() if each.weight.dtype == torch.uint8]
    assert {name.split(".")[-1] for name in packed} == in_four_bits
    batch = batch_of(text_pass(0, tiny.random_ids(5)))
    np.testing.assert_allclose(runtime.run(batch), native_runtime(plain).run(batch), atol=1e-3)


def test_the_kernel_takes_q4_0_as_it_is(interpreted, matrices, tmp_path):
    bundle = prepare_bundle(files.quantised(tmp_path, "Q4_0"), precision="fp32")
    runtime = TorchRuntime(bundle, LIMITS, PretendDevice(0))
    assert sum(each.weight.dtype == torch.uint8 for each in matrices.values()) == 8
    batch = batch_of(text_pass(0, tiny.random_ids(5)))
    np.testing.assert_allclose(runtime.run(batch), native_runtime(bundle).run(batch), atol=1e-3)


def test_four_bits_are_kept_unless_fp8_is_named(gpus, matrices, tmp_path, tiny_model, monkeypatch):
    folder, _ = write_quantised(tiny_model, tmp_path, "awq")
    setup = choose(folder, **SMALL)
    assert setup.choice[:2] == ("torch", "bf16")
    held = [*setup.runtime.weights.values(), *(x for m in matrices.values() for x in m.weights)]
    held = {id(x): x for x in held if x is not None}
    assert sum(x.nbytes for x in held.values()) == weight_bytes(setup.bundle, "torch")

    monkeypatch.setattr(gate, "HELD_OUT", ["Hi"])
    monkeypatch.setattr(gate, "TASKS", ["Hi"])
    monkeypatch.setattr(gate, "_ANSWER_TOKENS", 4)
    monkeypatch.setattr(gate, "_AIM", 2)  # so that the matrices are ranked too
    assert choose(folder, precision="fp8", **SMALL).choice[:2] == ("torch", "fp8")
