"""NVIDIA's real parser and compiler, through the function that `remask build` uses."""

import shutil
from functools import partial

import onnx
import pytest

from benchmarks.compile import compile_without_a_gpu
from remask.engine.setup import calibration
from remask.engine.setup.calibration import prepare_calibrated
from remask.engine.setup.exercise import exercise
from remask_build import BuildError, Profiles
from remask_export.graph import GRAPH_FILE
from tests import tiny
from tests.families.layouts import write_layout
from tests.families.test_loading import write_draft_lora
from tests.goldens import GOLDENS, ROOT

trt = pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx is only for Linux on x86-64")
pytestmark = pytest.mark.tensorrt_compile

PROFILES = Profiles(rows=8, capacity=1088, narrow=64, wide=1088, reads=1024)


def checkpoint_of(family, folder):
    """Nemotron with its draft LoRA, and a plain model with an adapter."""
    if family == "causal":
        model = tiny.write_checkpoint(folder / "model", "Qwen3", head_dim=32)
        return model, tiny.write_adapter(folder, model)
    if family == "stable-diffcoder":
        return write_layout(folder, family)[0], True
    model = shutil.copytree(ROOT / family, folder / family)
    if family == "nemotron":
        write_draft_lora(model)
    return model, True


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize("family", [*GOLDENS, "stable-diffcoder", "causal"])
def test_every_family_compiles_in_every_precision(tmp_path, monkeypatch, family, precision):
    # Calibration takes far longer than compiling, and its values change no operator.
    monkeypatch.setattr(calibration, "exercise", partial(exercise, tasks=["Hi"]))
    model, adapter = checkpoint_of(family, tmp_path)
    bundle = prepare_calibrated(model, precision, adapter=adapter)
    graph = onnx.load(bundle.path / GRAPH_FILE, load_external_data=False)
    assert [opset.domain for opset in graph.opset_import] == [""]

    report = compile_without_a_gpu(trt, bundle, PROFILES, tmp_path / "engine")

    assert report.fused_attention
    assert 0 < report.scratch_bytes < 16 << 20
    assert (tmp_path / "engine").stat().st_size


def test_a_head_size_without_a_fused_kernel_compiles_unfused(tmp_path, tiny_model):
    bundle = prepare_calibrated(tiny_model, "bf16")
    assert not compile_without_a_gpu(trt, bundle, PROFILES, tmp_path / "engine").fused_attention


def test_an_input_that_is_dropped_fails_the_build(tmp_path, tiny_model):
    bundle = prepare_calibrated(tiny_model, "fp16", output=tmp_path / "bundle")
    model = onnx.load(bundle.path / GRAPH_FILE, load_external_data=False)
    idle = onnx.helper.make_tensor_value_info("idle", onnx.TensorProto.INT64, ["batch"])
    model.graph.input.append(idle)
    onnx.save(model, bundle.path / GRAPH_FILE)
    with pytest.raises(BuildError, match="Unused Input: idle"):
        compile_without_a_gpu(trt, bundle, PROFILES, tmp_path / "engine")
