"""Our CPU kernels, against the ONNX graph and the goldens."""

import logging
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from remask import Engine
from remask.decoding.passes import Grid, Offer, block_pass, causal_pass
from remask.engine.batching import pack
from remask.engine.costs import Costs
from remask.models import prepare
from remask.runtimes.base import Extent
from remask.runtimes.native import library
from remask.runtimes.native.runtime import NativeRuntime
from remask_export import ModelError
from tests import tiny
from tests.goldens import GOLDENS, ROOT, expected_of, request_of, result_of
from tests.probe import cpu_runtime

# No size is a whole number of vectors, panels or blocks.
ODD = {"hidden_size": 70, "intermediate_size": 37, "num_attention_heads": 10, "head_dim": 42}
IDS = tiny.random_ids(70)
STEPS = [
    [
        causal_pass(0, IDS[:45]),
        causal_pass(0, IDS[:3]),
        block_pass(0, IDS[:8], Grid(4), IDS[:5], [0]),
    ],
    [causal_pass(45, IDS[:3], [2, 0, 3]), causal_pass(3, IDS[:1]), causal_pass(8, IDS[:14], [1])],
]


def native(bundle, threads=3):
    return NativeRuntime(bundle, Extent(3, 128, 256, 128), threads)


@pytest.mark.parametrize("flags", [None, "", "-DLANES=16 -DTILE=12"], ids=["own", "plain", "wide"])
@pytest.mark.parametrize(
    ("body", "kind"), [("Qwen2", "bf16"), ("Qwen3", "fp32"), ("Qwen2", "int8")]
)
def test_ragged_batches_give_the_graphs_logits(tmp_path, monkeypatch, flags, body, kind):
    if flags is not None:
        monkeypatch.setenv("REMASK_CFLAGS", f"-O0 {flags}")
    model = tiny.write_checkpoint(tmp_path, body, tie_word_embeddings=kind == "int8", **ODD)
    if kind != "bf16":  # what 16 bits can't hold, or what int8 holds exactly
        tensors = {
            n: t.astype(np.float32) for n, t in load_file(model / "model.safetensors").items()
        }
        change = (lambda t: t * np.float32(1.001)) if kind == "fp32" else (lambda t: np.sign(t) / 8)
        save_file(
            {n: change(t) if t.ndim == 2 else t for n, t in tensors.items()},
            model / "model.safetensors",
        )
    (tmp_path / "adapter").mkdir()
    adapter = tiny.write_adapter(tmp_path / "adapter", model)
    ours = native(prepare(model, adapter=adapter, precision="int8" if kind == "int8" else "fp32"))
    graph = cpu_runtime(prepare(model, adapter=adapter), 3)
    for passes in STEPS:
        np.testing.assert_allclose(ours.run(pack(0, passes)), graph.run(pack(0, passes)), atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_logits_are_the_same_to_the_bit_at_any_width_batch_or_threads(
    tiny_model, tiny_adapter, precision
):
    bundle = prepare(tiny_model, adapter=tiny_adapter, precision=precision)
    single, together = native(bundle, threads=1), native(bundle, threads=5)
    expected = np.concatenate([single.run(pack(0, [causal_pass(n, [IDS[n]])])) for n in range(40)])
    together.restore(1, single.save(0, 21), 21)
    for _ in range(200):  # for a race to show
        passes = [causal_pass(0, IDS[50:], [1]), causal_pass(21, IDS[21:40], [0, 2] * 9 + [3])]
        np.testing.assert_array_equal(together.run(pack(0, passes))[2:21], expected[21:])


@pytest.mark.parametrize("family", GOLDENS)
def test_the_goldens_alone_and_all_at_once(family):
    cases = GOLDENS[family]["cases"]
    with Engine.load(ROOT / family, runtime="native") as engine, ThreadPoolExecutor(8) as pool:
        for apply in (map, pool.map):
            replies = apply(lambda case: engine.generate(**request_of(case)), cases)
            assert list(map(result_of, replies)) == list(map(expected_of, cases))


def test_nan_stays_in_its_row_and_a_bad_index_is_refused(tiny_bundle):
    runtime = native(tiny_bundle)
    runtime.run(pack(0, STEPS[0]))
    runtime.restore(1, runtime.save(1, 60) * np.nan, 60)
    batch = pack(0, [causal_pass(3, [1])] * 3)
    assert np.isfinite(runtime.run(batch)).all(1).tolist() == [True, False, True]
    for bad in (causal_pass(0, [258]), causal_pass(0, [-1]), causal_pass(127, [1, 1])):
        with pytest.raises(IndexError):
            runtime.run(pack(0, [bad]))


def test_without_a_compiler_onnx_runtime_serves_and_says_why(tiny_bundle, monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    with caplog.at_level(logging.WARNING), Engine.load(tiny_bundle.path) as engine:
        assert engine.describe()["runtime"] == "onnxruntime"
        assert engine.generate([1], max_tokens=3).completion_tokens == 3
    assert "no C compiler" in caplog.text
    with pytest.raises(ModelError, match="no C compiler"):
        Engine.load(tiny_bundle.path, runtime="native")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs a compiler for x86")
@pytest.mark.parametrize("processor", ["haswell", "skylake-avx512"])
def test_the_kernels_compile_cleanly_for_other_processors(processor, tmp_path):
    source = Path(library.__file__).with_name("pass.c")
    flags = [f"-march={processor}", "-O1", "-Wall", "-Werror", "-c", "-o", tmp_path / "pass.o"]
    subprocess.run(["cc", *flags, source], check=True)


def test_spare_positions_go_to_the_best_offers_and_masks_must_pay_for_the_adapter():
    seconds = {1: 0.015, 6: 0.015, 32: 0.08}
    offers = [Offer([0.9, 0.8, 0.7], guesses=3), Offer([0.1], guesses=1), Offer([0.2], guesses=0)]
    assert Costs(seconds, 256).share_extra(offers[:2], rows=2) == [3, 1]
    assert Costs(seconds, 256).share_extra(offers, rows=3) == [3, 0, 0]
    assert Costs(seconds, 256).share_extra(offers[2:], rows=1) == [1]
    assert Costs(seconds, 256, adapter=0.005).share_extra(offers[2:], rows=1) == [0]
