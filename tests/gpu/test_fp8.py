"""FP8's gate, on a tiny model with one matrix that rounds badly."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from remask.bundle.files import home
from remask.config import GPU
from remask.errors import ModelError
from remask.loading.fp8 import cache, gate
from remask.loading.fp8.runtimes import LayerwiseRuntime
from remask.loading.models import prepare_bundle
from remask.loading.parity import Recorder
from remask.loading.selection import choose
from remask.loading.warmup import exercise
from remask.runtimes.autograd import to_tensor
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.gpu.products import Matrix
from remask.runtimes.memory import weight_bytes
from remask_export.exporter import bundles_home
from tests import tiny
from tests.goldens import ROOT
from tests.gpu.conftest import H100, PretendDevice
from tests.passes import LIMITS, batch_of, text_pass

SMALL = {"runtime": "torch", "max_context": 64, "max_batch": 2}


@pytest.fixture(autouse=True)
def short_gate(monkeypatch):
    monkeypatch.setattr(gate, "HELD_OUT", gate.HELD_OUT[:6])
    monkeypatch.setattr(gate, "TASKS", gate.TASKS[:2])
    monkeypatch.setattr(gate, "_ANSWER_TOKENS", 24)


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """The layers add little to the embedding, but for one output projection."""
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("fragile"), spread=0.003)
    tensors = load_file(folder / "model.safetensors")
    loud = tensors["model.layers.1.self_attn.o_proj.weight"]
    # Two heads get the same values, and nearly opposite weights, so rounding outweighs their sum.
    tensors["model.layers.1.self_attn.q_proj.weight"].zero_()
    loud[:, :8] = 300 * torch.randn(48, 8, generator=torch.Generator().manual_seed(0))
    loud[:, 8:16] = loud[:, 16:24] = -loud[:, :8] / 2
    loud[:, 8:16] += 64
    loud[:, 16:24] -= 64
    save_file(tensors, folder / "model.safetensors")
    return folder


def in_bf16(bundle):
    return {
        n for n, x in bundle.tensors() if n.startswith("layers.") and (x.ndim, x.itemsize) == (2, 2)
    }


def test_the_sensitive_matrix_returns_to_bf16(gpus, fragile, monkeypatch):
    monkeypatch.setattr(gate, "_BF16_SHARES", (0.07,))
    setup = choose(fragile, **SMALL)
    assert setup.choice.precision == "fp8"
    assert in_bf16(setup.bundle) == {"layers.1.out.weight"}
    assert setup.bundle.fp8_agreement >= 0.95
    assert list(bundles_home().glob("[!.]*")) == [setup.bundle.path]  # the bf16 one is gone


def test_the_gate_keeps_a_bf16_bundle_that_was_there(gpus, tiny_model, monkeypatch):
    monkeypatch.setattr(gate, "plan_fp8", lambda *_: gate.Fp8Plan(agreement=1))
    bundles = [gate.prepare_calibrated(tiny_model, name) for name in ("bf16", "fp8")]
    assert all(bundle.path.exists() for bundle in bundles)


@pytest.mark.parametrize("family", ["nemotron", "llada2", "diffusion-gemma"])
def test_one_layer_at_a_time_gives_the_whole_models_logits(family):
    bundle, device = prepare_bundle(ROOT / family, precision="bf16"), PretendDevice(0)
    limits = gate.gate_limits(bundle)
    sizes = limits.for_runtime(bundle, GPU.token_budget)
    recorder = Recorder(TorchRuntime(bundle, sizes, device), bundle)
    exercise(bundle, limits, recorder, ["Hi", "Why?"], max_tokens=6)
    replayed = LayerwiseRuntime(bundle, sizes, device).replay(recorder.batches)
    whole = TorchRuntime(bundle, sizes, device)
    assert len(recorder.batches) > 2
    for batch, logits in zip(recorder.batches, replayed, strict=True):
        assert torch.equal(logits, whole.run(batch))


def test_a_failed_gate_falls_back_unless_fp8_was_named(gpus, fragile, monkeypatch, caplog):
    monkeypatch.setattr(gate, "_BF16_SHARES", (0,))
    assert choose(fragile, **SMALL).choice.precision == "bf16"
    assert "top tokens in bf16, and the gate is 95%" in caplog.text
    monkeypatch.setattr(gate, "plan_fp8", None)  # the verdict is kept
    assert choose(fragile, precision="fp8", **SMALL).choice.precision == "fp8"
    assert "Without --precision it would run in bf16" in caplog.text


@pytest.mark.parametrize("family", ["dream", "nemotron", "sdar", "diffusion-gemma"])
@pytest.mark.default_cases("nemotron", "sdar")
def test_masks_are_gated_and_ranked_too(family, monkeypatch):
    monkeypatch.setattr(gate, "_BF16_SHARES", (0.3,))
    monkeypatch.setattr(gate, "_AIM", 2)
    monkeypatch.setattr(gate, "HELD_OUT", ["Hi"] * 5)
    plan = gate.plan_fp8(prepare_bundle(ROOT / family, precision="bf16"), None)
    assert 0.3 < plan.agreement <= 1
    assert plan.in_bf16


def test_the_gate_rounds_as_the_exporter_does(tiny_model, ungated):
    plain, fp8 = (gate.prepare_calibrated(tiny_model, name) for name in ("bf16", "fp8"))
    name, stored = "layers.1.down.weight", {n: x.copy() for n, x in fp8.tensors()}
    matrix = Matrix(to_tensor(dict(plain.tensors())[name].copy())).quantised(has_fp8_products=False)
    assert torch.equal(matrix.weight, to_tensor(stored[f"{name}.codes"]).bfloat16())
    assert torch.equal(matrix.scales[0], to_tensor(stored[f"{name}.scales"]).float())


def test_a_gpu_holds_the_codes_and_no_request_changes_anothers_rounding(
    tiny_model, ungated, matrices
):
    bundle = gate.prepare_calibrated(tiny_model, "fp8")
    runtime = TorchRuntime(bundle, LIMITS, PretendDevice(0))
    own, others = text_pass(0, tiny.random_ids(9)), [tiny.random_ids(9, seed) for seed in (1, 2)]
    assert torch.equal(
        *(runtime.run(batch_of(own, text_pass(0, ids)))[:9].clone() for ids in others)
    )
    held = {id(x): x for x in [*runtime.weights.values(), *(m.weight for m in matrices.values())]}
    assert sum(x.nbytes for x in held.values()) == pytest.approx(
        weight_bytes(bundle, "torch"), 0.02
    )
    assert {matrices[name].weight.dtype for name in bundle.architecture.layer_matrices} == {
        torch.float8_e4m3fn
    }


@pytest.fixture(scope="module")
def loud_values(tmp_path_factory):
    """One KV head's values lie far above FP8's range, and the other's far below it."""
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("loud"), spread=0.05)
    tensors, gains = load_file(folder / "model.safetensors"), torch.tensor([2.0**14, 2.0**-14])
    for layer in range(2):
        name = f"model.layers.{layer}.self_attn"
        tensors[f"{name}.v_proj.weight"] *= gains.repeat_interleave(8)[:, None]
        tensors[f"{name}.o_proj.weight"] /= gains.repeat_interleave(24)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_an_fp8_cache_has_a_scale_for_each_head_and_is_gated(
    gpus, loud_values, monkeypatch, caplog
):
    options = SMALL | {"precision": "fp32", "kv_cache_dtype": "fp8", "kv_cache_mb": 1}
    setup = choose(loud_values, **options)
    assert setup.runtime._pages.dtype == torch.float8_e4m3fn
    assert torch.equal(setup.runtime.cache_scales, torch.from_numpy(setup.cache_scales))
    assert (setup.cache_scales[:, 0, 1] > 2**24 * setup.cache_scales[:, 1, 1]).all()

    (kept,) = home().glob("cache-scales/*")
    kept.write_text("damaged")
    monkeypatch.setattr(cache, "scales_for", lambda peaks: 0 * peaks + 1)
    assert cache.gated_cache_scales(setup.bundle, H100) is None
    monkeypatch.setattr(cache, "plan_fp8_cache", None)  # the verdict is kept
    setup = choose(loud_values, **options)
    assert (setup.limits.kv_cache_dtype, setup.runtime._pages.dtype) == ("auto", torch.float32)
    assert "using a 16-bit cache" in caplog.text


def test_an_fp8_cache_holds_twice_the_tokens(gpus, ungated, tiny_model):
    options = SMALL | {"precision": "bf16", "kv_cache_mb": 0.75}
    plain, fp8 = (choose(tiny_model, kv_cache_dtype=each, **options) for each in ("auto", "fp8"))
    assert (
        fp8.limits.for_runtime(fp8.bundle, GPU.token_budget).pages == 2 * plain.runtime.limits.pages
    )
    assert fp8.runtime._pages.nbytes == plain.runtime._pages.nbytes


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"precision": "fp8"}, "--precision bf16"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype auto"),
    ],
)
def test_a_gpu_without_fp8_says_what_to_use(gpus, tiny_model, options, remedy):
    gpus[0] = H100._replace(name="A100", capability=(8, 0))
    with pytest.raises(ModelError, match=f"A100 has no FP8.*use {remedy}"):
        choose(tiny_model, **options)
