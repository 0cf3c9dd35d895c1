"""NVIDIA's real parser and compiler, through the functions of `remask_build`."""

import shutil
from itertools import product

import onnx
import onnx_ir as ir
import pytest

from benchmarks.compile import compile_without_a_gpu
from remask.bundle.bundle import GRAPH_FILE, Bundle
from remask.loading.fp8.gate import prepare_calibrated
from remask.program.ops import Experts
from remask_build import BuildError, Profiles
from remask_build.pieces import read_pieces
from remask_export.onnx.graph import graph_of
from tests import tiny
from tests.export.test_versions import RELEASED
from tests.families.layouts import write_layout
from tests.families.test_loading import write_draft_lora
from tests.goldens import GOLDENS, ROOT

trt = pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx is only for Linux on x86-64")
pytestmark = pytest.mark.tensorrt_compile

PROFILES = Profiles(rows=8, capacity=1088, narrow=64, wide=1088, reads=1024)
SLIDING = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}


def checkpoint_of(family, folder):
    """Nemotron with its draft LoRA, and an autoregressive model with an adapter and a window."""
    if family == "causal":
        model = tiny.write_checkpoint(folder / "model", "Qwen3", head_dim=32, **SLIDING)
        return model, tiny.write_adapter(folder, model)
    if family == "stable-diffcoder":
        return write_layout(folder, family)[0], True
    model = shutil.copytree(ROOT / family, folder / family)
    if family == "nemotron":
        write_draft_lora(model)
    return model, True


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        *product([*GOLDENS, "stable-diffcoder", "causal"], ["bf16"]),
        *product(["dream", "nemotron", "causal"], ["fp16", "fp8"]),  # these have every operator
        ("diffusion-gemma", "fp8"),
    ],
)
@pytest.mark.default_cases(
    "dream-bf16", "nemotron-fp8", "causal-fp16", "llada2-bf16", "diffusion-gemma-bf16"
)
def test_the_pieces_of_every_family_compile(tmp_path, ungated, family, precision):
    model, adapter = checkpoint_of(family, tmp_path)
    bundle = prepare_calibrated(model, precision, adapter=adapter)
    graph = onnx.load(bundle.path / GRAPH_FILE, load_external_data=False).graph
    assert {node.op_type for node in graph.node if node.domain} <= {"GatedDeltaNet"}

    report = compile_without_a_gpu(trt, bundle, PROFILES, tmp_path / "engines")

    assert 0 < report.scratch_bytes < (17 if family.startswith(("lfm", "qwen3.5")) else 16) << 20
    engines = list(read_pieces(tmp_path / "engines"))
    a = bundle.architecture
    experts = sum(isinstance(op, Experts) for op in a.program.ops)
    first = 1 if bundle.vision else len(a.program.tables)  # with images, no table is in an engine
    assert len(engines) == first + a.layers + experts
    assert all(engines)


@pytest.mark.parametrize(
    ("family", "precision"), [("causal", "bf16"), ("nemotron", "fp8"), ("llada", "fp16")]
)
@pytest.mark.default_cases("causal-bf16")
def test_the_whole_graph_compiles_with_fused_attention(tmp_path, ungated, family, precision):
    model, adapter = checkpoint_of(family, tmp_path)
    bundle = prepare_calibrated(model, precision, adapter=adapter)
    report = compile_without_a_gpu(trt, bundle, PROFILES, tmp_path / "engine", whole=True)
    assert report.fused_attention
    assert (tmp_path / "engine").stat().st_size


def test_a_head_size_without_a_fused_kernel_compiles_unfused(tmp_path, tiny_model):
    bundle = prepare_calibrated(tiny_model, "bf16")
    report = compile_without_a_gpu(trt, bundle, PROFILES, tmp_path / "engine", whole=True)
    assert not report.fused_attention


def test_a_format_1_bundle_compiles(tmp_path):
    bundle = Bundle.open(RELEASED / "llada-bf16")
    assert compile_without_a_gpu(trt, bundle, PROFILES, tmp_path / "engines").scratch_bytes


def test_an_input_that_is_dropped_fails_the_build(tmp_path, tiny_model, monkeypatch):
    def with_an_idle_input(bundle, program):
        model = graph_of(bundle, program)
        model.graph.inputs.append(ir.val("idle", ir.DataType.INT64, ["positions"]))
        return model

    monkeypatch.setattr("remask_build.compiler.graph_of", with_an_idle_input)
    bundle = prepare_calibrated(tiny_model, "fp16")
    with pytest.raises(BuildError, match="Unused Input: idle"):
        compile_without_a_gpu(trt, bundle, PROFILES, tmp_path / "engines")
