"""Choosing, building, keeping and rejecting engines."""

import shutil
import sys
from unittest.mock import Mock

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from remask import Engine
from remask.bundle.files import home
from remask.cli import main
from remask.config import EngineConfig
from remask.engine.limits import MB, Limits, gpu_reserve
from remask.errors import ModelError
from remask.loading import tensorrt
from remask.loading.models import prepare_bundle
from remask.loading.selection import choose
from remask.runtimes.gpu.device import CudaDevice
from remask.runtimes.memory import weight_bytes
from remask.serving.installation import copy_models, model_repository
from remask.serving.supervisor import plan_here
from remask_build import Profiles, compile_bundle
from tests.gpu import fake_tensorrt
from tests.gpu.conftest import H100, PretendDevice, timed_as

pytestmark = pytest.mark.usefixtures("ungated")

SMALL = {"max_context": 64, "max_batch": 2, "batch_invariant": False}  # so TensorRT is tried


def chosen(model, **options):
    return choose(model, **SMALL | options).choice[:2]


@pytest.mark.parametrize(
    ("capability", "precision"), [((9, 0), "fp8"), ((8, 0), "bf16"), ((7, 5), "fp16")]
)
def test_each_gpu_gets_its_best_precision(gpus, tiny_model, capability, precision):
    gpus[0] = H100._replace(capability=capability)
    assert chosen(tiny_model) == ("tensorrt", precision)


@pytest.mark.parametrize(
    ("faults", "expected", "reason"),
    [
        ({"fp8": "parse"}, ("torch", "fp8"), "an injected parse error"),
        ({"fp8": "wrong"}, ("torch", "fp8"), "the fp8 engine was rejected"),
        ({"fp8": "build"}, ("torch", "fp8"), "an injected build error"),
    ],
)
def test_auto_falls_back_and_says_why(gpus, tiny_model, caplog, faults, expected, reason):
    fake_tensorrt._faults.update(faults)
    assert chosen(tiny_model) == expected
    assert reason in caplog.text
    assert "Using {} in {} on Pretend H100".format(*expected) in caplog.text


def test_auto_without_tensorrt_or_without_pytorch(gpus, tiny_model, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert chosen(tiny_model) == ("torch", "fp8")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert chosen(tiny_model) == ("native", "fp32")
    assert "install the `gpu` extra" in caplog.text
    with pytest.raises(ModelError, match="can't import torch"):
        chosen(tiny_model, device="cuda")


def test_auto_serves_the_faster_runtime(gpus, tiny_model, monkeypatch, caplog):
    caplog.set_level("INFO", "remask")
    monkeypatch.setattr(tensorrt, "time_pass", timed_as(tensorrt=8, torch=5))
    for runtime, expected in [("auto", "torch"), ("auto", "torch"), ("tensorrt", "tensorrt")]:
        caplog.clear()
        assert chosen(tiny_model, precision="fp32", runtime=runtime)[0] == expected
        assert "8.00 ms on TensorRT and 5.00 ms on torch" in caplog.text
        assert "Can't use" not in caplog.text
    assert fake_tensorrt._built == ["fp32"]


def test_engines_that_failed_to_load_are_tried_again(gpus, tiny_model):
    fake_tensorrt._faults["fp32"] = "load"
    assert chosen(tiny_model, precision="fp32")[0] == "torch"
    fake_tensorrt._faults.clear()
    assert chosen(tiny_model, precision="fp32")[0] == "tensorrt"


def test_engines_that_the_disk_has_no_room_for_are_not_built(gpus, tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=1000))
    assert chosen(tiny_model, precision="fp32")[0] == "torch"
    assert "not enough disk: building engines" in caplog.text
    assert not fake_tensorrt._built


@pytest.mark.parametrize("fault", [None, "widened"])
def test_a_build_says_if_fp8_weights_are_widened(gpus, tiny_model, caplog, fault):
    fake_tensorrt._faults["fp8"] = fault
    assert choose(tiny_model, runtime="tensorrt", **SMALL).choice.precision == "fp8"
    assert ("multiplies only 0 of 8 FP8 matrices" in caplog.text) == bool(fault)
    assert ("multiplies only" in caplog.text) == bool(fault)


def test_a_failed_capture_is_an_error_that_names_its_cause(monkeypatch):
    graph = Mock(**{"capture_end.side_effect": RuntimeError("the capture was invalidated")})
    monkeypatch.setattr("torch.cuda.CUDAGraph", lambda: graph)
    launch = Mock(side_effect=[None, RuntimeError("a launch that waits")])
    with pytest.raises(RuntimeError, match="as a CUDA graph: a launch that waits"):
        CudaDevice.capture(Mock(), launch)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("torch", True)),
        ({"runtime": "torch", "batch_invariant": False}, ("torch", False)),
        ({"runtime": "tensorrt"}, ("tensorrt", False)),
        ({"device": "cpu"}, ("native", False)),  # it needs no special mode, and keeps draft trees
    ],
)
def test_a_gpu_is_batch_invariant_by_default(gpus, tiny_model, options, expected):
    setup = choose(tiny_model, precision="fp32", max_context=64, max_batch=2, **options)
    assert (setup.choice.runtime, setup.limits.batch_invariant) == expected


def test_batch_invariance_takes_the_torch_runtime(gpus, tiny_model):
    assert chosen(tiny_model, precision="fp32", batch_invariant=True)[0] == "torch"
    with pytest.raises(ModelError, match="only the torch runtime can be batch-invariant"):
        chosen(tiny_model, runtime="tensorrt", batch_invariant=True)


def test_running_out_of_memory_names_the_remedy(gpus, tiny_model, monkeypatch):
    monkeypatch.setattr(
        PretendDevice, "zeros", Mock(side_effect=RuntimeError("CUDA out of memory"))
    )
    with pytest.raises(ModelError, match=r"ran out of memory\. Lower --kv-cache-mb"):
        chosen(tiny_model, runtime="torch", precision="bf16")


def test_a_bad_checkpoint_is_not_tried_on_every_runtime(gpus, tmp_path, caplog):
    with pytest.raises(ModelError, match=r"config\.json is missing"):
        chosen(tmp_path)
    assert not caplog.text


def test_attention_without_a_fused_kernel_is_built_unfused(gpus, tiny_bundle, tmp_path):
    fake_tensorrt._faults["fp32"] = "unfused"
    profiles = Profiles(rows=2, capacity=128, narrow=64, wide=128, reads=128)
    assert not compile_bundle(fake_tensorrt, tiny_bundle, profiles, tmp_path / "e").fused_attention


def test_a_damaged_file_of_engines_is_built_again(gpus, tiny_model, caplog):
    chosen(tiny_model, precision="fp32")
    (path,) = home().glob("engines/*.engine")
    path.write_bytes(damaged := path.read_bytes()[:-100] + bytes(100))
    path.with_suffix(".json").write_bytes(bytes(9))
    chosen(tiny_model, precision="fp32", runtime="tensorrt")
    assert "is damaged, so it is built again" in caplog.text
    assert path.read_bytes() != damaged


def test_an_engine_is_kept_until_what_it_depends_on_changes(
    gpus, tiny_model, tiny_adapter, monkeypatch
):
    def builds(**options):
        assert chosen(tiny_model, precision="fp32", **options)[0] == "tensorrt"
        return len(fake_tensorrt._built)

    assert [builds(), builds(), builds(max_batch=3), builds(kv_cache_mb=1)] == [1, 1, 1, 1]
    assert [builds(max_context=1024), builds(adapter=tiny_adapter)] == [2, 3]
    (timings,) = home().glob("engines/timings-*")
    assert timings.read_bytes() == b"." * 9  # three builds of three engines
    gpus[0] = H100._replace(name="Another")
    assert builds() == 4
    monkeypatch.setattr(fake_tensorrt, "__version__", "11.5.0")
    assert [builds(), builds(), builds(rebuild=True)] == [5, 5, 6]


def test_a_rejected_engine_is_not_kept_nor_built_again_unasked(gpus, tiny_model, capsys):
    fake_tensorrt._faults["fp32"] = "wrong"
    command = ["build", str(tiny_model), "--precision=fp32", "--max-context=64"]
    assert [main(command), main(command), len(fake_tensorrt._built)] == [1, 1, 1]
    assert "--rebuild" in capsys.readouterr().err
    assert not list(home().glob("engines/*.engine"))
    fake_tensorrt._faults.clear()
    assert main([*command, "--rebuild"]) == 0
    captured = capsys.readouterr()
    assert "100.0% are within 0.01" in captured.err
    assert "Scratch memory" in captured.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "no such GPU"),
        ({"runtime": "tensorrt"}, "tensorrt needs a GPU"),
        ({"runtime": "onnxruntime-gpu"}, "onnxruntime-gpu needs a GPU"),
        ({"precision": "fp8"}, "fp8 needs a GPU"),
        ({"kv_cache_dtype": "fp8"}, "an fp8 KV cache needs the tensorrt or torch runtime"),
        ({"kv_cache_dtype": "int3"}, "kv_cache_dtype must be auto, fp8 or int8"),
        ({"device": "gpu"}, "device must be"),
        ({"runtime": "vllm"}, "unknown runtime"),
        ({"runtime": "torch", "precision": "int8"}, "int8 runs only on a CPU"),
    ],
)
def test_what_was_asked_for_and_is_missing_is_an_error(gpus, tiny_model, options, message):
    gpus.clear()
    with pytest.raises(ModelError, match=message):
        Engine.load(tiny_model, **options)


def test_the_cache_is_planned_from_free_memory(tiny_model):
    bundle = prepare_bundle(tiny_model, precision="bf16")
    taken = gpu_reserve(bundle.architecture) + weight_bytes(bundle, "tensorrt")
    pools = [Limits.plan(bundle, taken + spare * MB).kv_cache_mb for spare in (10, 1000)]
    assert pools == pytest.approx([9, 900], abs=0.01)
    with pytest.raises(ModelError, match="not enough memory"):
        Limits.plan(bundle, 10**9)


def test_serving_takes_every_gpu_and_finds_the_engine_again(gpus, tiny_model):
    gpus.append(H100._replace(number=1))
    launch = plan_here(EngineConfig(tiny_model, precision="fp32", **SMALL))
    assert launch.gpus == [0, 1]
    on_second = vars(launch.config) | {"device": "cuda:1"}
    assert choose(**on_second).choice == ("tensorrt", "fp32", gpus[1])
    assert fake_tensorrt._built == ["fp32"]


def test_triton_gets_an_instance_on_each_gpu(tmp_path):
    copy_models(model_repository(), tmp_path / "models", gpus=[0, 2])
    text = (tmp_path / "models" / "generator" / "config.pbtxt").read_text()
    (group,) = text_format.Parse(text, model_config_pb2.ModelConfig()).instance_group
    assert (group.count, group.kind, group.gpus) == (1, group.KIND_GPU, [0, 2])


def test_doctor_reports_the_gpu(gpus, monkeypatch, capsys):
    monkeypatch.setattr("remask.cli.doctor.find_gpus", lambda: gpus)
    assert main(["doctor"]) == 0
    assert (
        "First choice: torch in fp8, or with --no-batch-invariant TensorRT 11.4.0.106"
        in capsys.readouterr().out
    )


def test_enforce_eager_captures_no_graph_and_a_step_fits_the_buffers(gpus, tiny_model):
    options = {"precision": "bf16", "enforce_eager": True, "max_num_batched_tokens": 8192}
    with Engine.load(tiny_model, runtime="torch", **SMALL | options) as engine:
        assert engine.generate([1, 2], max_tokens=3, ignore_eos=True).completion_tokens == 3
        assert engine._runtime.device.counts["captures"] == 0
        assert engine.limits.max_num_batched_tokens == engine._runtime.limits.token_budget
