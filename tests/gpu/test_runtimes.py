"""The GPU runtimes' own code, on a CPU."""

import random

import numpy as np
import pytest

from remask import Engine
from remask.engine.limits import Limits
from remask.loading.models import prepare_bundle
from remask.loading.parity import MARGINS, Recorder
from remask.loading.selection import choose
from remask.loading.warmup import exercise
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.gpu.tensorrt import TensorRTRuntime, profiles_for
from remask.runtimes.onnx.cuda import OnnxGpuRuntime
from remask_build import compile_pieces
from remask_build.pieces import cut
from remask_client import Reply
from remask_export.onnx.graph import graph_of
from tests import tiny
from tests.goldens import GOLDENS, ROOT, expected_of, request_of, result_of, shortest_cases
from tests.gpu import fake_tensorrt
from tests.gpu.conftest import PretendDevice
from tests.passes import batch_of, draft_pass
from tests.probe import FIXED_LATENCY, random_request, start_together

each_runtime = pytest.mark.parametrize("runtime", ["tensorrt", "torch", "onnxruntime-gpu"])


def load(model, runtime, **options):
    options = {"precision": "fp32", "max_context": 192, "max_batch": 5, "kv_cache_mb": 4} | options
    setup = choose(model, runtime=runtime, **options)
    return Engine(setup.bundle, setup.limits, setup.runtime, FIXED_LATENCY), setup.runtime


@each_runtime
@pytest.mark.parametrize("family", GOLDENS)
def test_the_goldens(gpus, runtime, family):
    cases = shortest_cases(family) * 2
    with load(ROOT / family, runtime)[0] as engine:
        replies = [Reply.join(s) for s in start_together(engine, map(request_of, cases))]
    assert list(map(result_of, replies)) == list(map(expected_of, cases))


@pytest.mark.parametrize("family", GOLDENS)
def test_every_family_in_16_bits(family, tmp_path):
    """The goldens are in fp32, where no two types differ. ONNX Runtime has no bf16 on a CPU."""
    exact, bf16, fp16 = (
        prepare_bundle(ROOT / family, precision=each) for each in ("fp32", "bf16", "fp16")
    )
    limits, device = Limits(128, 2, 0, 0, 1), PretendDevice(0)
    sizes = limits.for_runtime(exact, 256)
    recorder = Recorder(TorchRuntime(exact, sizes, device), exact)
    exercise(exact, limits, recorder, ["Hi"], max_tokens=4)
    compile_pieces(fake_tensorrt, bf16, profiles_for(sizes), tmp_path / "engines")
    for runtime in (
        TensorRTRuntime(fake_tensorrt, tmp_path / "engines", bf16, sizes, device),
        TorchRuntime(bf16, sizes, device),
        OnnxGpuRuntime(fp16, sizes, device),
    ):
        share = recorder.compare(runtime).within(MARGINS["bf16"])
        assert share >= 0.8, runtime.name  # random weights magnify rounding, and flip routers


@pytest.mark.parametrize("family", GOLDENS)
def test_no_tensorrt_piece_takes_the_kv_cache(family):
    bundle = prepare_bundle(ROOT / family)
    program = bundle.program()
    pieces = [piece for piece, is_engine in cut(program) if is_engine]
    taken = {value.name for piece in pieces for value in graph_of(bundle, piece).graph.inputs}
    taken -= {value.name for op in program.ops for value in op.inputs}
    assert taken - {"gate"} == {"logit_indices"} | (set() if bundle.vision else {"input_ids"})


def test_the_pytorch_runtime_needs_no_gpu():
    case = GOLDENS["sdar"]["cases"][0]
    with Engine.load(ROOT / "sdar", runtime="torch", device="cpu") as engine:
        assert result_of(engine.generate(**request_of(case))) == expected_of(case)


@each_runtime
@pytest.mark.default_cases("tensorrt")
def test_an_adapted_model_keeps_its_text_up_to_the_end_of_the_context(
    gpus, runtime, tiny_bundle, tiny_oracle
):
    chance = random.Random(0)
    requests = [random_request(chance, 192) | {"strategy": None} for _ in range(6)]
    with load(tiny_bundle.path, runtime)[0] as engine:
        replies = [Reply.join(stream) for stream in [engine.stream(**r) for r in requests]]
        plain = [engine.generate(**r | {"strategy": "autoregressive"}) for r in requests]
        greedy = engine.generate([1, 2, 3], max_tokens=999, width=32)
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in plain]
    assert greedy.token_ids == tiny.oracle_greedy(tiny_oracle, [1, 2, 3], 189)
    assert greedy.passes < len(greedy.token_ids)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("bf16", 0.05), ("fp8", 0.2)])
@pytest.mark.parametrize("runtime", ["tensorrt", "torch"])
def test_low_precisions_are_close_to_transformers(
    gpus, ungated, runtime, precision, tolerance, tiny_model, tiny_adapter, tiny_oracle
):
    engine, opened = load(tiny_model, runtime, precision=precision, adapter=tiny_adapter)
    ids = tiny.random_ids(40)
    with engine:
        logits = opened.run(batch_of(draft_pass(0, ids, [0] * 39 + [2]))).float().numpy()[:40]
    exact = tiny.oracle_logits(tiny_oracle, ids)
    assert tolerance / 20 < np.linalg.norm(logits - exact) / np.linalg.norm(exact) < tolerance
