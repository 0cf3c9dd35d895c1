"""gpt-oss against `transformers`, in both of its published layouts and on every runtime."""

import platform
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from remask.errors import ModelError
from remask.loading.drafters import prepare_drafter
from remask.loading.models import prepare_bundle
from remask.loading.selection import choose
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.memory import weight_bytes
from remask_client import Reply
from tests import tiny
from tests.dflash.golden import HEAD
from tests.files import edit_json
from tests.gpu.conftest import PretendDevice, gpus, matrices  # noqa: F401  (fixtures)
from tests.passes import LIMITS, run_alone, text_pass
from tests.probe import native_runtime, start_together

IDS = tiny.random_ids(60)
RETURN, CALL = 258, 259
SMALL = {"threads": 1, "max_context": 128, "max_batch": 2, "kv_cache_mb": 2}
YARN = {"rope_type": "yarn", "rope_theta": 150.0, "factor": 32.0, "truncate": False}
# The width, the depth and the vocabulary are those that the golden DFlash head was made for.
SETTINGS = {
    "vocab_size": 272,
    "hidden_size": 64,
    "num_hidden_layers": 6,
    "intermediate_size": 96,
    "head_dim": 16,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 20,
    "eos_token_id": RETURN,
    "rope_parameters": YARN | {"original_max_position_embeddings": 32},
}
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def oss(tmp_path_factory):
    """The same weights in both layouts. `transformers` expands the random MXFP4 blocks."""
    bf16 = tiny.write_checkpoint(tmp_path_factory.mktemp("bf16"), "GptOss", spread=0.1, **SETTINGS)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens(["<|return|>", "<|call|>"])
    tokenizer.save(str(bf16 / "tokenizer.json"))
    plain, packed = load_file(bf16 / WEIGHTS), {}
    for name, tensor in plain.items():
        if name.endswith("_proj"):
            experts, inputs, outputs = tensor.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(3, blocks.shape[:3], dtype=torch.uint8)
            scales += 118 if "down" in name else 122
            tensor.copy_(convert_moe_packed_tensors(blocks, scales))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:  # so that the sinks take a large share, and both clamps act
            packed[name] = tensor.mul_(30 if name.endswith(("sinks", "gate_up_proj_bias")) else 1)
    save_file(plain, bf16 / WEIGHTS, {"format": "pt"})
    mxfp4 = shutil.copytree(bf16, tmp_path_factory.mktemp("mxfp4") / "model")
    save_file(packed, mxfp4 / WEIGHTS, {"format": "pt"})
    edit_json(mxfp4 / "config.json", quantization_config={"quant_method": "mxfp4"})
    oracle = tiny.load_oracle(bf16)
    logits = tiny.oracle_logits(oracle, IDS)
    return SimpleNamespace(bf16=bf16, mxfp4=mxfp4, oracle=oracle, logits=logits)


def in_two_passes(runtime):
    parts = (run_alone(runtime, text_pass(at, IDS[at:end])) for at, end in ((0, 45), (45, 60)))
    return np.concatenate([torch.as_tensor(each).float().numpy().copy() for each in parts])


@pytest.mark.parametrize("part", ["sinks", "router.bias", "q_proj.bias", "proj_bias", "limit"])
def test_each_part_matters_in_the_checkpoint(oss, part):
    changed = tiny.load_oracle(oss.bf16, swiglu_limit=1e9 if part == "limit" else 7.0)
    for name, weight in changed.named_parameters():
        if name.endswith(part):
            weight.data.zero_()
    assert np.abs(tiny.oracle_logits(changed, IDS) - oss.logits).max() > 0.1


@pytest.mark.parametrize(
    "runtime", ["native", "onnxruntime", "torch", "tensorrt", "onnxruntime-gpu"]
)
@pytest.mark.parametrize("layout", ["bf16", "mxfp4"])
@pytest.mark.default_cases("bf16-native", "mxfp4-native", "mxfp4-onnxruntime", "mxfp4-torch")
def test_logits_match_transformers(oss, request, layout, runtime):
    if runtime in ("tensorrt", "onnxruntime-gpu"):
        request.getfixturevalue("gpus")
    setup = choose(getattr(oss, layout), runtime=runtime, precision="fp32", **SMALL)
    np.testing.assert_allclose(in_two_passes(setup.runtime), oss.logits, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "precision", "tolerance"),
    [
        ("native", "int8", 0.1),
        ("onnxruntime", "int8", 0.1),
        ("torch", "bf16", 0.1),
        ("torch", "fp8", 0.4),
        ("onnxruntime-gpu", "fp16", 0.02),
    ],
)
def test_other_precisions_are_close(oss, request, ungated, runtime, precision, tolerance):
    if precision != "int8":
        request.getfixturevalue("gpus")
    found = in_two_passes(choose(oss.mxfp4, runtime=runtime, precision=precision, **SMALL).runtime)
    errors = np.linalg.norm(found - oss.logits, axis=1) / np.linalg.norm(oss.logits, axis=1)
    assert np.median(errors) < tolerance  # rounding can flip a router at single positions


@pytest.mark.slow
def test_the_gpu_kernels_match_transformers(oss, interpreted):
    runtime = TorchRuntime(prepare_bundle(oss.mxfp4), LIMITS, PretendDevice(0))
    logits = run_alone(runtime, text_pass(0, IDS[:24]))
    np.testing.assert_allclose(logits, oss.logits[:24], atol=1e-3)


@pytest.mark.slow
def test_a_gpu_keeps_the_experts_at_their_published_size(oss, request):
    request.getfixturevalue("gpus")
    loaded, setup = request.getfixturevalue("matrices"), choose(oss.mxfp4, **SMALL)
    assert setup.choice[:2] == ("torch", "bf16")
    experts = [each.weights for name, each in loaded.items() if ".experts." in name]
    count = setup.bundle.architecture.expert_parameters
    assert sum(x.nbytes for each in experts for x in each) * 8 == 4.25 * count
    plain = prepare_bundle(oss.bf16, precision="bf16")
    saved = weight_bytes(plain, "torch") - weight_bytes(setup.bundle, "torch")
    assert saved * 8 == (16 - 4.25) * count


def test_native_keeps_the_experts_small_and_no_bit_depends_on_the_batch(oss):
    bundle = prepare_bundle(oss.mxfp4)
    stored = [x for name, x in bundle.tensors() if name.endswith((".packed", ".group_scales"))]
    assert sum(x.nbytes for x in stored) * 8 == 4.25 * bundle.architecture.expert_parameters
    runtime = native_runtime(bundle)
    together = run_alone(runtime, text_pass(0, IDS)).copy()
    np.testing.assert_array_equal(run_alone(runtime, text_pass(59, IDS[59:])), together[59:])
    np.testing.assert_array_equal(in_two_passes(runtime), together)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "-DLANES=16 -DTILE=12", "-march=native -mno-avx512f"])
def test_other_processors_expand_mxfp4_alike(oss, monkeypatch, flags):
    if "avx" in flags and platform.machine() != "x86_64":
        pytest.skip("needs an x86 processor")
    monkeypatch.setenv("REMASK_CFLAGS", f"-O0 {flags}")
    runtime = native_runtime(prepare_bundle(oss.mxfp4))
    np.testing.assert_allclose(in_two_passes(runtime), oss.logits, atol=1e-3)


def test_an_answer_ends_at_return_or_call_and_not_at_end(oss):
    assert prepare_bundle(oss.mxfp4).stop_ids == [RETURN, CALL]


@pytest.mark.parametrize("runtime", ["native", "onnxruntime", "torch"])
@pytest.mark.parametrize("drafts", ["prediction", "dflash"])
@pytest.mark.default_cases("prediction-native", "dflash-native")
def test_greedy_text_in_a_batch_with_drafts_from_a_cached_prefix(oss, probed, drafts, runtime):
    bundle, prompts = prepare_bundle(oss.mxfp4), [IDS, IDS[:40], IDS[50:]]
    head = prepare_drafter(HEAD, bundle, on_cpu=True) if drafts == "dflash" else None
    engine, probe = probed(bundle, runtime=runtime, drafter=head)
    texts = [tiny.oracle_greedy(oss.oracle, ids, 16, eos_token_id=None) for ids in prompts]
    assert not {RETURN, CALL} & {id_ for text in texts for id_ in text}
    options = {"max_tokens": 16, "temperature": 0, "width": 6}
    first = engine.generate(IDS, **options)
    assert first.token_ids == texts[0]
    requests = [{"prompt": ids, **options} for ids in prompts]
    if not head:
        requests[0]["prediction"] = first.text
    probe.batches.clear()
    replies = [Reply.join(stream) for stream in start_together(engine, requests)]
    assert [reply.token_ids for reply in replies] == texts
    assert replies[0].cached_tokens >= 32
    assert any(len(batch.lengths) == 3 < len(batch.input_ids) for batch in probe.batches[1:])
    assert not head or probe.of_drafter.batches


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        ("sinks", None, "lacks the tensor model.layers.0.self_attn.sinks"),
        ("router.bias", None, "lacks the tensor model.layers.0.mlp.router.bias"),
        ("down_proj_scales", None, "lacks its 'scales'"),
        ("down_proj_scales", lambda x: x[..., 1:].clone(), "16 bytes of blocks for each byte"),
        ("down_proj_scales", lambda x: x | 255, "holds NaN or infinity"),
    ],
)
def test_a_damaged_checkpoint_is_refused(oss, tmp_path, ending, change, message):
    folder = shutil.copytree(oss.mxfp4, tmp_path / "model")
    tensors = load_file(oss.mxfp4 / WEIGHTS)
    for name in [name for name in tensors if name.endswith(ending)]:
        tensor = tensors.pop(name)
        if change:
            tensors[name] = change(tensor)
    save_file(tensors, folder / WEIGHTS)
    with pytest.raises(ModelError, match=message):
        prepare_bundle(folder)


def test_another_clamp_is_refused(oss):
    with pytest.raises(ModelError, match="swiglu_limit is 5"):
        prepare_bundle(oss.bf16, hf_overrides={"swiglu_limit": 5})
