"""Rotated int8 and int4 weights, their calibration, and the int8 KV cache."""

import re
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import cpu_kernels
from remask import Engine
from remask.config import SettingError
from remask.engine.core import EngineCore
from remask.forward import draft_layout
from remask.loading import calibration
from remask.loading.models import prepare_bundle
from remask.runtimes.native.runtime import NativeRuntime
from remask.runtimes.onnx.cpu import OnnxCpuRuntime
from remask_export.exporter import export
from tests import tiny
from tests.passes import LIMITS, TABLES, batch_of, draft_pass, forward_pass, text_pass
from tests.probe import native_runtime

SIZES = {"hidden_size": 256, "intermediate_size": 192, "num_attention_heads": 4, "spread": 0.06}
IDS = tiny.random_ids(70)
INT8_CACHE = LIMITS._replace(int8_cache=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("rotated"), "Qwen2", **SIZES)


def changed(folder, change):
    model = tiny.write_checkpoint(folder, "Qwen2", **SIZES)
    tensors = load_file(model / "model.safetensors")
    for name, tensor in tensors.items():
        change(name, tensor)
    save_file(tensors, model / "model.safetensors")
    return model


def logits_of(runtime):
    return runtime.run(batch_of(text_pass(0, IDS)))


def error_of(found, model):
    expected = tiny.oracle_logits(tiny.load_oracle(model), IDS)
    return np.std(found - expected) / np.std(expected)


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.04), ("int4", 0.35)])
def test_both_cpu_runtimes_undo_the_rotation(model, precision, most):
    bundle = prepare_bundle(model, precision=precision)
    assert "layers.0.qkv.weight.input_scales" in dict(bundle.tensors())
    ours, graph = logits_of(native_runtime(bundle)), logits_of(OnnxCpuRuntime(bundle, LIMITS, 1))
    assert error_of(ours, model) < most
    assert np.std(ours - graph) < 0.04 * np.std(graph)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_calibration_spends_the_precision_on_the_large_inputs(tmp_path, precision):
    def with_large_inputs(name, tensor):
        if "layernorm" in name:
            tensor[:] /= 4
            tensor[::32] *= 20

    model = changed(tmp_path, with_large_inputs)
    calibrated = prepare_bundle(model, precision=precision)
    plain = export(model, precision=precision, output=tmp_path / "plain")
    errors = [error_of(logits_of(native_runtime(each)), model) for each in (calibrated, plain)]
    assert errors[0] < 0.85 * errors[1]


def test_a_calibration_is_the_same_whenever_its_requests_arrive(model, monkeypatch):
    bundle, submit = prepare_bundle(model, precision="int8"), EngineCore.submit
    at_once = calibration.input_squares(bundle)
    monkeypatch.setattr(EngineCore, "submit", lambda *given: (submit(*given), time.sleep(0.02))[0])
    np.testing.assert_equal(calibration.input_squares(bundle), at_once)


@pytest.mark.parametrize("flags", [None, "-O1"])
@pytest.mark.default_cases("None")
def test_an_int8_cache_is_accurate_and_the_same_in_any_batch_or_tree(model, monkeypatch, flags):
    if flags:
        monkeypatch.setenv("REMASK_CFLAGS", flags)
    bundle = prepare_bundle(model)
    single, together = (NativeRuntime(bundle, INT8_CACHE, threads) for threads in (1, 3))
    expected = np.concatenate([single.run(batch_of(text_pass(n, [IDS[n]]))) for n in range(70)])
    assert 1e-4 < error_of(expected, model) < 0.02
    together.run(batch_of(text_pass(0, IDS[:29]), tables=TABLES[1:]))
    passes = draft_pass(0, IDS[50:], [0]), text_pass(29, IDS[29:])
    np.testing.assert_array_equal(together.run(batch_of(*passes))[1:], expected[29:])

    layout = draft_layout(12, (0,) * 12, branches=(0, 3, 13, 12))
    tree = single.run(batch_of(forward_pass(29, IDS[29:45], layout)))
    for row, path in ((15, [0, 12, 15]), (14, [0, 1, 2, 3, 13, 14])):
        plain = single.run(batch_of(text_pass(29, [IDS[29 + node] for node in path])))
        np.testing.assert_array_equal(tree[row], plain[-1])


def test_only_a_model_that_stays_accurate_gets_an_int8_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_MOST_ADDED", 5)  # random weights lose more than real ones

    def with_large_keys(name, tensor):
        if "k_proj.bias" in name:  # as Qwen2.5 has, in the channels that rope hardly turns
            tensor[31::32] = 600

    def cache_of(model, **options):
        with Engine.load(model, **options) as engine:
            assert engine.generate(IDS, max_tokens=3, stop_ids=[]).completion_tokens == 3
            return engine.limits.kv_cache_dtype

    model = changed(tmp_path / "mild", lambda name, tensor: None)
    assert cache_of(model, precision="int8") == "int8"
    assert cache_of(model, precision="int8", kv_cache_dtype="auto") == "auto"
    assert cache_of(model, precision="int8", runtime="onnxruntime") == "auto"
    assert cache_of(model, precision="fp32") == "auto"
    assert cache_of(changed(tmp_path / "large", with_large_keys), precision="int8") == "auto"


def test_an_int8_cache_is_refused_for_heads_that_it_cannot_rotate(tiny_model):
    with pytest.raises(SettingError, match="multiple of 64"):
        Engine.load(tiny_model, kv_cache_dtype="int8")


def test_the_last_layer_skips_the_positions_whose_logits_are_not_read(model):
    runtime = native_runtime(prepare_bundle(model, precision="int8"))
    every, some = logits_of(runtime), text_pass(0, IDS)
    some.logit_indices = [3, 69]
    np.testing.assert_array_equal(runtime.run(batch_of(some)), every[[3, 69]])
    names = [op.name for op in runtime.lowered.origins if op.out.per_row and hasattr(op, "name")]
    assert names[:3] == ["layers.1.out", "layers.1.gate_up", "layers.1.down"]


@pytest.mark.slow
def test_the_kernels_benchmark_gives_each_operator_a_share_of_the_peaks(model, monkeypatch, capsys):
    monkeypatch.setattr(cpu_kernels, "_BYTES_A_THREAD", 1 << 24)
    monkeypatch.setattr(sys, "argv", ["", "--model", str(model), "--passes", "8:100"])
    cpu_kernels.main()
    rows = re.findall(
        r"\| 8 after 100 \| (\w+) \| [\d.]+ \| \d+% \| \d+% \|", capsys.readouterr().out
    )
    assert {"qkv", "gate_up", "attention", "all"} <= set(rows)
