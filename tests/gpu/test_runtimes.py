"""The GPU runtimes' own code, on a CPU."""

import random

import numpy as np
import pytest

from remask import Engine
from remask.loading.selection import choose
from remask.runtimes import buffered
from remask.runtimes.pytorch import TorchRuntime
from remask_client import Reply
from tests import tiny
from tests.goldens import GOLDENS, ROOT, expected_of, request_of, result_of
from tests.gpu.conftest import PretendDevice
from tests.passes import LIMITS, batch_of, draft_pass, text_pass
from tests.probe import FIXED_LATENCY, random_request

each_runtime = pytest.mark.parametrize("runtime", ["tensorrt", "torch", "onnxruntime-gpu"])


def load(model, runtime, **options):
    options = {"precision": "fp32", "max_context": 192, "max_batch": 5, "kv_cache_mb": 4} | options
    setup = choose(model, runtime=runtime, **options)
    return Engine(setup.bundle, setup.limits, setup.runtime, FIXED_LATENCY), setup.runtime


@each_runtime
@pytest.mark.parametrize("family", GOLDENS)
def test_the_goldens_alone_and_at_once(gpus, runtime, family):
    cases = GOLDENS[family]["cases"]
    with load(ROOT / family, runtime)[0] as engine:
        alone = [engine.generate(**request_of(case)) for case in cases]
        together = [Reply.join(s) for s in [engine.stream(**request_of(case)) for case in cases]]
    for replies in (alone, together):
        assert list(map(result_of, replies)) == list(map(expected_of, cases))


def test_the_pytorch_runtime_needs_no_gpu():
    case = GOLDENS["sdar"]["cases"][0]
    with Engine.load(ROOT / "sdar", runtime="torch", device="cpu") as engine:
        assert result_of(engine.generate(**request_of(case))) == expected_of(case)


@each_runtime
def test_an_adapted_model_keeps_its_text_up_to_the_end_of_the_context(
    gpus, monkeypatch, runtime, tiny_bundle, tiny_oracle
):
    monkeypatch.setattr(buffered, "_MAX_BUCKETS", 6)
    chance = random.Random(0)
    requests = [random_request(chance, 192) | {"strategy": None} for _ in range(16)]
    with load(tiny_bundle.path, runtime)[0] as engine:
        replies = [Reply.join(stream) for stream in [engine.stream(**r) for r in requests]]
        plain = [engine.generate(**r | {"strategy": "autoregressive"}) for r in requests]
        greedy = engine.generate([1, 2, 3], max_tokens=999, width=32)
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in plain]
    assert greedy.token_ids == tiny.oracle_greedy(tiny_oracle, [1, 2, 3], 189)
    assert greedy.passes < len(greedy.token_ids)


@pytest.mark.parametrize("runtime", ["tensorrt", "torch"])
def test_a_pass_waits_once_and_a_repeated_shape_is_replayed(gpus, runtime):
    engine, opened = load(ROOT / "nemotron", runtime)
    opened.device.downloads = opened.device.replays = 0
    with engine:
        options = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2, "top_logprobs": 3}
        reply = engine.generate([70, 71], max_tokens=40, seed=0, **options)
    assert opened.device.downloads == reply.passes > 20
    assert opened.device.replays >= reply.passes - 12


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


def test_decoding_batches_share_a_cuda_graph_and_mixed_ones_have_none(tiny_bundle):
    runtime = TorchRuntime(tiny_bundle, LIMITS, PretendDevice(0))
    for _ in range(3):
        runtime.run(batch_of(text_pass(0, [1] * 100), text_pass(0, [2])))
    assert runtime.device.replays == 0
    for context, widths in enumerate([(4, 4, 1), (3, 4, 2), (4, 4, 4), (3, 3, 3)]):
        runtime.run(batch_of(*(text_pass(40 * context, [1] * width) for width in widths)))
    assert runtime.device.replays == 2


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("bf16", 0.05), ("fp8", 0.2)])
@pytest.mark.parametrize("runtime", ["tensorrt", "torch"])
def test_low_precisions_are_close_to_transformers(
    gpus, runtime, precision, tolerance, tiny_model, tiny_adapter, tiny_oracle
):
    engine, opened = load(tiny_model, runtime, precision=precision, adapter=tiny_adapter)
    ids = tiny.random_ids(40)
    with engine:
        logits = opened.run(batch_of(draft_pass(0, ids, [0] * 39 + [2]))).numpy()[:40]
    exact = tiny.oracle_logits(tiny_oracle, ids)
    assert tolerance / 20 < np.linalg.norm(logits - exact) / np.linalg.norm(exact) < tolerance
