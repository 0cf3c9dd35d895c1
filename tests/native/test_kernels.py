"""The native runtime, against the ONNX graph and transformers."""

import logging
import shutil
from itertools import pairwise

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from remask import Engine
from remask.errors import ModelError
from remask.forward import BlockGrid, draft_layout
from remask.loading.models import prepare_bundle
from remask.program.caches import PAGE_SIZE
from remask.runtimes.native import library
from remask.runtimes.native.runtime import NativeRuntime
from remask.runtimes.onnx.cpu import OnnxCpuRuntime
from tests import tiny
from tests.passes import LIMITS, TABLES, batch_of, draft_pass, forward_pass, text_pass
from tests.probe import native_runtime, poison_page

# No size is a whole number of vectors, panels or blocks.
ODD = {"hidden_size": 70, "intermediate_size": 37, "num_attention_heads": 10, "head_dim": 42}
IDS = tiny.random_ids(70)
STEPS = [
    [text_pass(0, IDS[:45]), text_pass(0, IDS[:3]), text_pass(0, IDS[:8], BlockGrid(4))],
    [draft_pass(45, IDS[:3], [2, 0, 3]), text_pass(3, IDS[:1]), draft_pass(8, IDS[:14], [1])],
]


@pytest.mark.parametrize(
    ("body", "stored", "precision", "flags"),
    [
        ("Qwen2", "bfloat16", "fp32", None),
        ("Qwen3", "float32", "fp32", None),
        ("Qwen3", "float16", "fp32", None),
        ("Qwen3", "bfloat16", "bf16", None),
        ("Qwen2", "bfloat16", "int8", None),
        ("Qwen3", "bfloat16", "int4", None),
        ("Qwen2", "bfloat16", "fp32", ""),
        ("Qwen2", "bfloat16", "int8", ""),
        ("Qwen3", "float32", "fp32", "-DLANES=16 -DTILE=12"),
        ("Qwen3", "bfloat16", "int4", "-DLANES=16 -DTILE=12"),
    ],
)
def test_ragged_batches_give_the_graphs_logits(
    tmp_path, monkeypatch, body, stored, precision, flags
):
    if flags is not None:
        monkeypatch.setenv("REMASK_CFLAGS", f"-O0 {flags}")
    model = tiny.write_checkpoint(tmp_path, body, tie_word_embeddings=precision == "int8", **ODD)
    if stored != "bfloat16":  # with values that bf16 can't hold
        tensors = load_file(model / "model.safetensors")
        changed = {n: (t.astype(np.float32) * 1.003).astype(stored) for n, t in tensors.items()}
        save_file(changed, model / "model.safetensors")
    (tmp_path / "adapter").mkdir()
    adapter = tiny.write_adapter(tmp_path / "adapter", model)
    bundle = prepare_bundle(model, adapter=adapter, precision=precision)
    reference = prepare_bundle(model, adapter=adapter) if precision == "bf16" else bundle
    ours, graph = native_runtime(bundle), OnnxCpuRuntime(reference, LIMITS, threads=1)
    for passes in STEPS:
        found, expected = ours.run(batch_of(*passes)), graph.run(batch_of(*passes))
        if precision == "fp32":
            np.testing.assert_allclose(found, expected, atol=1e-3)
        else:  # the two round their activations apart
            assert np.std(found - expected) < 0.05 * np.std(expected)


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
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


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("Lfm2", {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 1}),
        ("Gemma3", {"sliding_window": 20, "sliding_window_pattern": 3, "head_dim": 14}),
    ],
)
def test_windowed_caches_give_the_same_logits_in_chunks_and_without_old_pages(
    tmp_path, body, options
):
    sizes = {"hidden_size": 84, "intermediate_size": 37, "num_hidden_layers": 3}
    model = tiny.write_checkpoint(tmp_path, body, **sizes, **options)
    for precision in ("int8", "fp32"):  # with a cache in fp16, and in fp32
        runtime = NativeRuntime(prepare_bundle(model, precision=precision), LIMITS, threads=2)
        windows = np.array(runtime.layout.windows)
        pages = np.random.default_rng(0).permutation(3 * len(windows)).reshape(3, -1)
        chunks = []
        for start, end in pairwise([0, 1, 2, 31, 33, 34, 60, 67, 70]):
            is_behind = (windows > 0) & (np.c_[1:4] * PAGE_SIZE <= start + 1 - windows)
            table = np.where(is_behind, pages[start // PAGE_SIZE], pages).ravel().tolist()
            passes = text_pass(start, IDS[start:end])
            chunks.append(runtime.run(batch_of(passes, tables=[table], groups=len(windows))))
        runtime.clear_pages(range(LIMITS.pages))
        tables = [pages.ravel().tolist()]
        whole = runtime.run(batch_of(text_pass(0, IDS), tables=tables, groups=len(windows)))
        np.testing.assert_array_equal(np.concatenate(chunks), whole)
    np.testing.assert_allclose(whole, tiny.oracle_logits(tiny.load_oracle(model), IDS), atol=1e-3)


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


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_trees_nodes_get_the_same_logits_as_plain_text(tiny_model, precision):
    runtime = native_runtime(prepare_bundle(tiny_model, precision=precision))
    runtime.run(batch_of(text_pass(0, IDS[:29])))
    layout = draft_layout(12, (0,) * 12, branches=(0, 3, 13, 12))
    tree = runtime.run(batch_of(forward_pass(29, IDS[29:45], layout)))
    for row, path in ((15, [0, 12, 15]), (14, [0, 1, 2, 3, 13, 14])):
        plain = runtime.run(batch_of(text_pass(29, [IDS[29 + node] for node in path])))
        np.testing.assert_array_equal(tree[row], plain[-1])


def test_weights_are_packed_once_and_again_if_the_file_is_cut(
    tmp_path, tiny_model, monkeypatch, remask_home
):
    monkeypatch.setenv("REMASK_HOME", str(tmp_path))
    monkeypatch.setattr(library, "home", lambda: remask_home)

    def packed_files():
        return {p: p.stat().st_mtime_ns for p in tmp_path.glob("packed/[!.]*") if not p.suffix}

    bundle, batch = prepare_bundle(tiny_model), batch_of(*STEPS[0])
    expected, first = native_runtime(bundle).run(batch), packed_files()
    native_runtime(bundle)
    assert packed_files() == first
    (path,) = first
    path.write_bytes(path.read_bytes()[:1000])
    np.testing.assert_array_equal(native_runtime(bundle).run(batch), expected)

    shutil.rmtree(bundle.path)
    native_runtime(prepare_bundle(tiny_model, precision="int8"))
    assert path not in packed_files()
