"""Published checkpoints' files, in the forms that they come in."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from remask import Engine
from remask.cli import main
from remask.errors import ModelError
from remask.forward import block_layout
from remask.loading import selection
from remask.loading.models import DEFAULT_MODEL, DEFAULT_REVISION, prepare_bundle
from remask.text.tokenizer import Tokenizer
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.vocabulary import read_tokenizer
from tests.families.layouts import copy_golden
from tests.files import edit_json
from tests.goldens import GOLDENS, ROOT, expected_of, request_of, result_of
from tests.passes import batch_of, forward_pass


def assert_first_case_holds(model, golden, **options):
    case = GOLDENS[golden]["cases"][0]
    with Engine.load(model, **options) as engine:
        assert result_of(engine.generate(**request_of(case))) == expected_of(case)


def test_tiny_a2d_is_told_apart_by_its_name_or_a_flag(tmp_path):
    nameless = copy_golden(tmp_path, "a2d-mdlm", "model")
    with pytest.raises(ModelError, match="pass --family a2d-bd3lm or a2d-mdlm"):
        prepare_bundle(nameless)
    assert_first_case_holds(nameless, "a2d-mdlm", family="a2d-mdlm")
    assert prepare_bundle(nameless, family="a2d-bd3lm").family == "a2d-bd3lm"
    in_hub_cache = copy_golden(tmp_path, "a2d-mdlm", "models--x--y-mdlm-v0.1/snapshots/abc")
    assert prepare_bundle(in_hub_cache).family == "a2d-mdlm"


@pytest.mark.parametrize(
    ("family", "strategy", "options"),
    [
        ("nemotron", "self_speculation", {"block_size": 8}),
        ("sdar", "threshold", {"block_size": 4, "threshold": 0.9}),
        ("fast-dllm-v2", "threshold", {"block_size": 32, "sub_block_size": 8, "threshold": 0.9}),
        ("a2d-bd3lm", "low_confidence", {"block_size": 32, "steps_per_block": 32}),
        ("llada", "low_confidence", {"block_size": 32, "steps_per_block": 32}),
        ("dream", "entropy", {"steps": 40}),
    ],
)
def test_the_defaults_are_the_authors(golden_engine, family, strategy, options):
    engine, _ = golden_engine(family, prefix_cache_mb=0)
    explicit = engine.generate("Hello", max_tokens=40, strategy=strategy, **options)
    assert engine.generate("Hello", max_tokens=40) == explicit


def test_a_model_too_big_for_memory_is_refused_before_any_download(fake_hub, monkeypatch):
    asked = fake_hub(ROOT / "sdar")
    monkeypatch.setattr(selection, "usable_memory", lambda: 1000)
    with pytest.raises(ModelError, match=r"not enough memory.*in int4.*a smaller model"):
        Engine.load("someone/big")
    assert not [file for file in asked if file.endswith("safetensors")]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("GatedRepoError", "is gated.*HF_TOKEN"),
        ("RevisionNotFoundError", "has no revision v9"),
        ("RepositoryNotFoundError", "neither a folder nor a model on the hub"),
    ],
)
def test_the_hubs_refusals_are_explained(monkeypatch, error, message):
    def refuse(*_, **__):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "model_info", refuse)
    with pytest.raises(ModelError, match=message):
        prepare_bundle("someone/refused", revision="v9")


def test_a_revision_is_pinned(fake_hub, tmp_path):
    fake_hub(copy_golden(tmp_path, "sdar", "1" * 40))
    first = prepare_bundle("someone/moving")
    fake_hub(copy_golden(tmp_path, "dream", "2" * 40))
    assert prepare_bundle("someone/moving") == first
    assert prepare_bundle("someone/moving", revision="main").family == "dream"
    assert prepare_bundle("someone/moving", revision="1" * 40) == first


@pytest.mark.parametrize(
    ("family", "flag"), [("llada", {"alibi": True}), ("sdar", {"use_regular_causal": True})]
)
def test_a_variant_that_the_graph_lacks_is_refused(tmp_path, family, flag):
    folder = copy_golden(tmp_path, family)
    edit_json(folder / "config.json", **flag)
    with pytest.raises(ModelError, match=f"unsupported {family} variant: {next(iter(flag))}"):
        prepare_bundle(folder)


def test_shards_and_the_older_rope_spelling(tmp_path):
    folder = copy_golden(tmp_path, "nemotron")
    tensors = load_file(ROOT / "nemotron" / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    older = {"rope_theta": rope.pop("rope_theta"), "rope_parameters": None}
    edit_json(folder / "config.json", rope_scaling={"type": rope.pop("rope_type"), **rope}, **older)
    assert_first_case_holds(folder, "nemotron")


def test_sdar_without_its_block_size_and_mask_in_the_config(tmp_path):
    folder = copy_golden(tmp_path, "sdar")
    edit_json(folder / "config.json", block_size=None, mask_token_id=None)
    assert Checkpoint.open(folder).decoding == Checkpoint.open(ROOT / "sdar").decoding


def test_a_stored_head_gives_way_to_a_tied_embedding(tmp_path, caplog):
    folder = copy_golden(tmp_path, "a2d-bd3lm")
    tensors = load_file(ROOT / "a2d-bd3lm" / "model.safetensors")
    tensors["lm_head.weight"] = -tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert_first_case_holds(folder, "a2d-bd3lm")
    assert "differs from the tied embedding" in caplog.text


@pytest.mark.parametrize("family", ["sdar", "fast-dllm-v2", "nemotron"])
def test_the_masks_spelling_in_a_message_stays_text(family):
    vocabulary = Checkpoint.open(ROOT / family).vocabulary
    spelling = tokenizers.Tokenizer.from_str(vocabulary.tokenizer_json).id_to_token(
        vocabulary.mask_id
    )
    ids = Tokenizer(vocabulary).encode_chat([{"role": "user", "content": spelling}])
    assert vocabulary.mask_id not in ids


def test_a_tokenizer_from_vocab_and_merges_is_that_of_transformers(tmp_path):
    for name in ("vocab.json", "merges.txt"):
        path = huggingface_hub.hf_hub_download(DEFAULT_MODEL, name, revision=DEFAULT_REVISION)
        shutil.copy(path, tmp_path)
    oracle = transformers.Qwen2Tokenizer.from_pretrained(tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<MASK>": 49152, "<far>": 49160}')
    settings = {"added_tokens_decoder": {"49152": {"content": "<|MASK|>", "special": True}}}
    text = "It's 12345 Cafe\u0301s,\r\n\n    x=[你好🙂]  DON'T"

    tokenizer = tokenizers.Tokenizer.from_str(read_tokenizer(tmp_path, settings).to_str())

    assert tokenizer.encode(text).ids == oracle.encode(text)
    assert tokenizer.encode("<|MASK|><far>").ids == [49152, 49160]


def test_files_that_disagree_on_an_added_token_are_refused():
    settings = {"added_tokens_decoder": {"262": {"content": "<|im_end|>"}}}
    with pytest.raises(ModelError, match="disagree on the id of"):
        read_tokenizer(ROOT / "sdar", settings)


def test_dream_without_tokenizer_json(tmp_path):
    folder = copy_golden(tmp_path, "dream")
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    case = GOLDENS["dream"]["cases"][-1]
    with Engine.load(folder) as engine:
        reply = engine.generate(**request_of(case, prompt=None, messages=case["messages"]))
    assert result_of(reply) == expected_of(case)


def write_draft_lora(folder, module="o_proj"):
    """Returns what merging it would add to each weight."""
    torch.manual_seed(0)
    lora, changes = {}, {}
    for layer in range(2):
        name = f"encoder.layers.{layer}.self_attn.{module}"
        a, b = torch.randn(4, 128) / 4, torch.randn(64, 4) / 4
        lora |= {f"base_model.model.{name}.lora_{s}.weight": t for s, t in (("A", a), ("B", b))}
        changes[f"{name}.weight"] = 16 / 4 * b @ a
    (folder / "linear_spec_lora").mkdir()
    save_file(lora, folder / "linear_spec_lora" / "adapter_model.safetensors")
    (folder / "linear_spec_lora" / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 16}')
    return changes


def test_nemotrons_lora_changes_the_drafts_and_nothing_else(tmp_path, probed):
    folder, merged = copy_golden(tmp_path, "nemotron"), copy_golden(tmp_path, "nemotron", "merged")
    changes = write_draft_lora(folder)
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {n: t.float() + changes.get(n, 0) for n, t in tensors.items()}, merged / "model.safetensors"
    )
    engine, runtime = probed(prepare_bundle(folder))
    for case in GOLDENS["nemotron"]["cases"]:
        assert result_of(engine.generate(**request_of(case))) == expected_of(case)

    ids = next(batch for batch in runtime.batches if batch.gate.all()).input_ids.tolist()
    # With no KV cache to attend to, a drafting pass is the merged model's pass.
    draft = batch_of(forward_pass(0, ids, block_layout(len(ids), gate=True)))
    others = [prepare_bundle(merged), prepare_bundle(folder, adapter=False)]
    as_merged, as_plain = (probed(bundle)[1].run(draft) for bundle in others)
    torch.testing.assert_close(runtime.run(draft), as_merged, atol=5e-3, rtol=0)
    assert abs(as_merged - as_plain).max() > 1


def test_a_lora_on_other_modules_is_refused(tmp_path):
    folder = copy_golden(tmp_path, "nemotron")
    write_draft_lora(folder, "q_proj")
    with pytest.raises(ModelError, match=r"q_proj.*--no-adapter"):
        prepare_bundle(folder)


def test_a_plain_model_is_told_of_adapt_and_a_diffusion_model_needs_none(tiny_model, capsys):
    assert main(["export", str(tiny_model)]) == 0
    assert f"`remask adapt {Path(tiny_model).resolve()}`" in capsys.readouterr().err
    assert main(["adapt", str(ROOT / "sdar")]) == 1
    assert "a denoiser already" in capsys.readouterr().err
