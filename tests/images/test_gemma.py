"""Gemma 4 and DiffusionGemma with images, against transformers on tiny checkpoints."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.gemma4 import image_processing_pil_gemma4 as processing
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

from remask import Engine
from remask.loading.models import prepare_bundle
from remask_client import Reply
from tests.goldens import ROOT
from tests.images.common import asking, noise, saved
from tests.probe import probed_engine, start_together

IMAGE = 270  # the placeholder's id
TOWER = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
TOWER |= {"num_hidden_layers": 2, "intermediate_size": 48, "position_embedding_size": 256}
PICTURES = [noise(50, 37), noise(21, 64, seed=1)]
CHAT = asking("look at", saved(PICTURES[0]), "and then", saved(PICTURES[1]), "what differs?")


def with_a_tower(family, folder):
    """The golden's text model, with a random tower in the published layout."""
    shutil.copytree(ROOT / family.replace("unified", "gemma4"), folder)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= TOWER
    tensors = {
        k: v for k, v in load_file(folder / "model.safetensors").items() if "vision" not in k
    }
    if family == "unified":
        config |= {
            "model_type": "gemma4_unified",
            "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        }
        config["text_config"]["model_type"] = "gemma4_unified_text"
        config["vision_config"] = {
            "patch_size": 2,
            "pooling_kernel_size": 3,
            "mm_embed_dim": 32,
            "output_proj_dims": 32,
        }
    if family == "diffusion-gemma":  # as in the published model, an image fits in the window
        config["text_config"]["sliding_window"] = 80
    (folder / "config.json").write_text(json.dumps(config))
    processor = {"image_processor": {"max_soft_tokens": 70}}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    kind = getattr(transformers, config["architectures"][0])
    torch.manual_seed(0)
    for name, empty in kind(kind.config_class.from_pretrained(folder)).state_dict().items():
        if "vision" in name:
            bound = {"_min": -1.5, "_max": 1.5}.get(name[-4:])
            values = torch.randn(empty.shape) * 0.2 + (empty.dim() == 1 and "bias" not in name)
            if family == "unified":
                name = name.replace("embed_vision.p", "vision_embedder.p").replace(
                    "multimodal_embedder.", ""
                )
            tensors[name] = torch.tensor(bound) if bound else values
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def inputs_for(family, ids):
    # The 12B's own processor needs torchvision. Its patches are the others' squares of 3 by 3.
    patch, pooling = (6, 1) if family == "unified" else (2, 3)
    processor = processing.Gemma4ImageProcessorPil(
        patch_size=patch, pooling_kernel_size=pooling, max_soft_tokens=70
    )
    given, ids = processor(PICTURES, return_tensors="pt"), torch.tensor([ids])
    assert sum(given.pop("num_soft_tokens_per_image")) == (ids == IMAGE).sum()
    return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).long(), **given}


@pytest.mark.parametrize("family", ["gemma4", "gemma4-e", "gemma4-moe", "unified"])
def test_gemma_4_gives_the_logprobs_of_transformers(tmp_path, family, monkeypatch):
    # transformers has two masks for the 12B. This is that of `generate` with a static cache.
    monkeypatch.setattr(unified, "create_masks_for_generate", unified.create_masks_for_vision_model)
    oracle = with_a_tower(family, tmp_path / "model")
    options = {"messages": CHAT, "max_tokens": 10, "ignore_eos": True, "logprobs": True}
    options["logit_bias"] = {IMAGE: -100, 273: -100, 275: -100}  # transformers would want media
    for runtime in ("native", "onnxruntime", "torch"):
        with Engine.load(tmp_path / "model", runtime=runtime, max_num_batched_tokens=32) as engine:
            ids, reply = engine.tokenize(messages=CHAT), engine.generate(**options, width=6)
            again = engine.generate(**options)
        with torch.no_grad():
            logits = oracle(**inputs_for(family, ids + reply.token_ids[:-1])).logits[0, -10:]
        expected = logits.log_softmax(1)[range(10), reply.token_ids]
        np.testing.assert_allclose(reply.logprobs, expected, atol=2e-3)
        assert (again.token_ids, again.cached_tokens) == (reply.token_ids, len(ids) - 1)


@pytest.mark.parametrize("runtime_name", ["native", "onnxruntime", "torch"])
def test_diffusion_gemmas_first_canvas_has_the_logits_of_transformers(tmp_path, runtime_name):
    oracle = with_a_tower("diffusion-gemma", tmp_path / "model")
    engine, runtime = probed_engine(prepare_bundle(tmp_path / "model"), runtime_name)
    with engine:
        ids = engine.tokenize(messages=CHAT)
        engine.generate(messages=CHAT, max_tokens=16, steps=1, seed=1)
        batch = next(each for each in runtime.batches if each.gate.any())
        found = torch.as_tensor(runtime.run(batch)).float().numpy()
    if runtime_name == "torch":  # it applies the canvas's temperature in place
        found /= batch.samplings[0].logit_scale
    canvas = torch.tensor(batch.input_ids[batch.gate])[None]
    with torch.no_grad():
        expected = oracle(**inputs_for("diffusion-gemma", ids), decoder_input_ids=canvas).logits[0]
    np.testing.assert_allclose(
        found - found.mean(1, keepdims=True), expected - expected.mean(1, keepdim=True), atol=5e-3
    )


def test_an_image_stays_whole_under_any_budget_and_in_a_crowded_cache(tmp_path):
    with_a_tower("gemma4", folder := tmp_path / "model")
    (folder / "processor_config.json").write_text('{"image_processor": {"max_soft_tokens": 560}}')
    requests = [
        {"messages": asking("x" * n, saved(noise(60, 50, n)), "and?"), "max_tokens": 30}
        for n in (1, 40, 130, 300)
    ]
    with Engine.load(folder, max_num_batched_tokens=1024, prefix_cache_mb=0) as engine:
        expected = [engine.generate(**each).token_ids for each in requests]
        a_page = engine.limits.kv_cache_mb / engine.stats()["kv_cache_pages"]
    for pages in (330, 500):
        with Engine.load(folder, max_num_batched_tokens=64, kv_cache_mb=pages * a_page) as engine:
            assert [Reply.join(e).token_ids for e in start_together(engine, requests)] == expected


def test_a_tower_with_a_part_missing_is_left_out_with_a_warning(tmp_path, caplog):
    folder = shutil.copytree(ROOT / "gemma4", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.vision_tower.std_bias"]
    save_file(tensors, folder / "model.safetensors")
    assert prepare_bundle(folder).vision is None
    assert "won't read images: model.vision_tower.std_bias is missing" in caplog.text
