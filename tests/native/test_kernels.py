"""Our CPU kernels, against the ONNX graph."""

import logging
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from remask import Engine
from remask.forward import BlockGrid
from remask.loading.models import prepare_bundle
from remask.runtimes.native import library
from remask.runtimes.onnx_cpu import OnnxCpuRuntime
from remask_export import ModelError
from tests import tiny
from tests.passes import LIMITS, TABLES, batch_of, draft_pass, text_pass
from tests.probe import native_runtime, poison_page

# No size is a whole number of vectors, panels or blocks.
ODD = {"hidden_size": 70, "intermediate_size": 37, "num_attention_heads": 10, "head_dim": 42}
IDS = tiny.random_ids(70)
STEPS = [
    [text_pass(0, IDS[:45]), text_pass(0, IDS[:3]), text_pass(0, IDS[:8], BlockGrid(4))],
    [draft_pass(45, IDS[:3], [2, 0, 3]), text_pass(3, IDS[:1]), draft_pass(8, IDS[:14], [1])],
]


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
    ours = native_runtime(
        prepare_bundle(model, adapter=adapter, precision="int8" if kind == "int8" else "fp32")
    )
    graph = OnnxCpuRuntime(prepare_bundle(model, adapter=adapter), LIMITS, threads=1)
    for passes in STEPS:
        np.testing.assert_allclose(
            ours.run(batch_of(*passes)), graph.run(batch_of(*passes)), atol=1e-3
        )


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_logits_are_the_same_to_the_bit_at_any_width_batch_or_threads(
    tiny_model, tiny_adapter, precision
):
    bundle = prepare_bundle(tiny_model, adapter=tiny_adapter, precision=precision)
    single, together = native_runtime(bundle, threads=1), native_runtime(bundle, threads=5)
    expected = np.concatenate([single.run(batch_of(text_pass(n, [IDS[n]]))) for n in range(40)])
    together.run(batch_of(text_pass(0, IDS[:21]), tables=TABLES[1:]))
    for _ in range(200):  # for a race to show
        passes = [draft_pass(0, IDS[50:], [1]), draft_pass(21, IDS[21:40], [0, 2] * 9 + [3])]
        np.testing.assert_array_equal(together.run(batch_of(*passes))[2:21], expected[21:])


def test_a_nan_stays_in_its_sequence_and_a_bad_index_is_refused(tiny_bundle):
    runtime = native_runtime(tiny_bundle)
    runtime.run(batch_of(*STEPS[0]))
    poison_page(runtime, TABLES[1][0])
    batch = batch_of(*[text_pass(3, [1])] * 3)
    assert np.isfinite(runtime.run(batch)).all(1).tolist() == [True, False, True]
    for ids, page in (([258], 0), ([-1], 0), ([1], LIMITS.pages), ([1], -1)):
        with pytest.raises(IndexError):
            runtime.run(batch_of(text_pass(0, ids), tables=[[page]]))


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
