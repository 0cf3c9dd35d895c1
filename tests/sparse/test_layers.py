"""Expert layers against `transformers`, the goldens' single passes, and each other."""

import numpy as np
import pytest
from safetensors.torch import load_file

from benchmarks.random_checkpoint import write_random_checkpoint
from remask.engine import latency
from remask.forward import BlockGrid, canvas_layout
from remask.loading.models import prepare_bundle
from remask_client import Request
from tests import tiny
from tests.families.layouts import logits_under
from tests.files import edit_json
from tests.goldens import GOLDENS, ROOT
from tests.passes import batch_of, forward_pass, text_pass
from tests.probe import native_runtime

SPARSE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 8}
AS_LLADA = {
    "architectures": ["LLaDAMoEModel"],
    "moe_layer_freq": [0, 1],
    "mlp_only_layers": [],
    "expert_intermediate_size": 24,
    "dense_intermediate_size": 80,
    **dict.fromkeys(("moe_intermediate_size", "intermediate_size", "norm_topk_prob")),
}


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("runtime", ["native", "onnxruntime", "torch"])
@pytest.mark.parametrize(
    ("family", "block", "built", "relabelled"),
    [
        ("qwen3-moe", 1, {"decoder_sparse_step": 2}, {}),
        ("sdar-moe", 4, {"norm_topk_prob": True}, {"architectures": ["SDARMoeForCausalLM"]}),
        ("llada-moe", 60, {"mlp_only_layers": [0]}, AS_LLADA),
    ],
)
def test_logits_match_transformers(tmp_path, logits_of, runtime, family, block, built, relabelled):
    folder, ids = (
        tiny.write_checkpoint(tmp_path, "Qwen3Moe", **SPARSE, **built),
        tiny.random_ids(60),
    )
    expected = logits_under(tiny.load_oracle(folder), ids, [at // block for at in range(60)])
    edit_json(folder / "config.json", mask_token_id=tiny.START, **relabelled)
    assert prepare_bundle(folder).family == family
    logits = logits_of(folder, runtime, text_pass(0, ids, BlockGrid(block)))
    np.testing.assert_allclose(logits, expected, atol=3e-4)


@pytest.mark.parametrize("runtime", ["native", "onnxruntime"])
def test_diffusion_gemmas_single_passes(logits_of, runtime):
    tensors = load_file(ROOT / "diffusion-gemma" / "model.safetensors")
    table = tensors["model.decoder.embed_tokens.weight"].float().numpy()
    for check in GOLDENS["diffusion-gemma"]["logit_checks"]:
        context, ids = check["context_ids"], check["canvas_ids"]
        canvas = forward_pass(len(context), ids, canvas_layout(len(ids)))
        if check["previous_ids"]:
            canvas.conditioning = np.float32([0.75, 0.25]) @ table[check["previous_ids"]]
        logits = logits_of(ROOT / "diffusion-gemma", runtime, text_pass(0, context), canvas)
        ends = [check["first_logits"], check["last_logits"]]
        np.testing.assert_allclose(logits[[0, -1]], ends, atol=1e-3)


@pytest.mark.parametrize("runtime", ["onnxruntime", "kernels", "tensorrt"])
def test_layers_with_narrower_keys_share_the_pool(tmp_path, logits_of, runtime):
    """As in the published DiffusionGemma, and unlike in its golden."""
    folder = write_random_checkpoint(tmp_path, "diffusion-gemma-toy")
    canvas = forward_pass(40, tiny.random_ids(9, 1), canvas_layout(9))
    canvas.conditioning = np.random.default_rng(0).normal(size=(9, 32)).astype(np.float32)
    passes = text_pass(0, tiny.random_ids(40)), canvas
    assert (
        distance(logits_of(folder, runtime, *passes), logits_of(folder, "native", *passes)) < 1e-4
    )


@pytest.mark.parametrize("family", ["llada2", "diffusion-gemma"])
@pytest.mark.parametrize(
    ("runtime", "precision", "tolerance"),
    [
        ("native", "int8", 0.1),
        ("native", "int4", 0.6),
        ("onnxruntime", "int8", 0.1),
        ("torch", "bf16", 0.1),
        ("torch", "fp8", 0.4),
    ],
)
def test_other_precisions_stay_close(logits_of, ungated, family, runtime, precision, tolerance):
    """By the median position, since rounding can send a few to another expert."""
    text = text_pass(0, tiny.random_ids(7))  # later on, random weights amplify any error
    exact = logits_of(ROOT / family, "native", text)
    found = logits_of(ROOT / family, runtime, text, precision=precision)
    assert 1e-4 < np.median(list(map(distance, found, exact))) < tolerance


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_on_a_cpu_no_logit_depends_on_the_batch(precision):
    runtime = native_runtime(prepare_bundle(ROOT / "llada2", precision=precision))
    own, other = text_pass(0, tiny.random_ids(5)), text_pass(0, tiny.random_ids(90, 1))
    np.testing.assert_array_equal(
        runtime.run(batch_of(own)), runtime.run(batch_of(other, own))[90:]
    )


def test_the_latency_model_sees_that_wider_passes_read_more_experts(monkeypatch):
    """Each further position adds fewer new experts, so the curve bends down."""

    def seconds(runtime, width, masks=0):
        assert len(set(latency.dummy_pass(0, width, Request(prompt=[0])).ids)) == width
        return 1 + 16 * (1 - 0.75**width)

    monkeypatch.setattr(latency, "time_pass", seconds)
    bundle = prepare_bundle(ROOT / "llada2")
    model = latency.LatencyModel.measure(native_runtime(bundle), bundle.architecture)
    assert [model.seconds(n) for n in (1, 8, 32)] == [seconds(None, n) for n in (1, 8, 32)]
