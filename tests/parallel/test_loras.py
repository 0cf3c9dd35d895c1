"""A LoRA for each request, against PEFT's merged models."""

import shutil

import anthropic
import httpx
import numpy as np
import openai
import pytest
import torch
from safetensors.numpy import load_file, save_file

from remask import Engine
from remask.config import EngineConfig, SettingError
from remask.forward import ForwardBatch
from remask.loading.loras import with_loras
from remask.loading.models import DEFAULT_MODEL, prepare_bundle
from remask.loading.selection import choose
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.onnx.cpu import OnnxCpuRuntime
from remask_client import Client, InvalidRequest, Reply
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.merging import write_merged
from tests import tiny
from tests.files import edit_json
from tests.goldens import GOLDENS, ROOT, request_of
from tests.gpu.conftest import gpus  # noqa: F401  (a fixture)
from tests.loras import write_lora, write_three
from tests.passes import LIMITS, TABLES, text_pass
from tests.probe import most_sequences, native_runtime, probed_engine, start_together
from tests.servers import serving

PROMPT = tiny.random_ids(70)


@pytest.fixture(scope="module")
def three(tmp_path_factory, tiny_model, tiny_oracle):
    folders, merged = write_three(tmp_path_factory.mktemp("loras"), tiny_model)
    return folders, merged | {None: tiny_oracle}


@pytest.fixture(scope="module")
def texts(three):
    found = {name: tiny.oracle_greedy(model, PROMPT, 24) for name, model in three[1].items()}
    assert len(set(map(tuple, found.values()))) == 4
    return found


def answers(engine, names, **options):
    requests = [{"prompt": PROMPT, "max_tokens": 24, "lora": name, **options} for name in names]
    replies = map(Reply.join, start_together(engine, requests))
    return {name: reply.token_ids for name, reply in zip(names, replies, strict=True)}


@pytest.mark.parametrize("runtime_name", ["native", "onnxruntime", "torch"])
@pytest.mark.parametrize("has_drafter", [False, True])
def test_one_batch_mixes_them_with_drafts_and_cached_prefixes(
    tiny_bundle, tiny_model, three, texts, runtime_name, has_drafter
):
    drafter = prepare_bundle(tiny_model) if has_drafter else None
    engine, runtime = probed_engine(with_loras(tiny_bundle, three[0]), runtime_name, None, drafter)
    with engine:
        assert answers(engine, list(texts), width=8) == texts
        assert any(len(set(batch.loras)) == 4 for batch in runtime.batches)
        assert engine.stats()["prefix_cache_hits"] == 0
        assert answers(engine, list(texts)) == texts
        assert engine.stats()["prefix_cache_hits"] > 4 * 60


@pytest.mark.parametrize("runtime_name", ["torch", "onnxruntime-gpu", "auto"])
@pytest.mark.slow
def test_they_run_in_a_gpus_graphs(gpus, tiny_bundle, three, texts, runtime_name, caplog):  # noqa: F811
    options = {"runtime": runtime_name, "max_context": 128, "batch_invariant": False}
    with (
        caplog.at_level("INFO"),
        Engine.load(tiny_bundle.path, lora_modules=three[0], **options) as e,
    ):
        assert answers(e, list(texts)) == texts
        assert e.describe()["runtime"] == runtime_name.replace("auto", "torch")
    assert ("LoRAs need the torch runtime" in caplog.text) == (runtime_name == "auto")


@pytest.mark.parametrize(
    ("precision", "runtime_name"),
    [(p, "native") for p in ("bf16", "int8", "int4")]
    + [("int8", "onnxruntime"), ("bf16", "torch"), ("fp16", "torch"), ("fp8", "torch")],
)
def test_every_precision_applies_them(ungated, tmp_path, precision, runtime_name):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 192}
    model = tiny.write_checkpoint(tmp_path / "model", spread=0.05, **sizes)
    merged = write_lora(tmp_path / "lora", tiny.load_oracle(model), spread=0.2)
    options = {"precision": precision, "runtime": runtime_name, "max_context": 128}
    runtime = choose(model, lora_modules={"one": tmp_path / "lora"}, **options).runtime
    batch = ForwardBatch.of([text_pass(0, PROMPT[:30])] * 2, [[0], [1]], loras=[1, 0])
    adapted, base = np.split(torch.as_tensor(runtime.run(batch)).float().numpy(), 2)
    expected = tiny.oracle_logits(merged, PROMPT[:30])
    assert np.std(adapted - expected) < (0.3 if precision == "int4" else 0.15) * np.std(
        base - expected
    )


def test_on_native_a_loras_logits_do_not_depend_on_the_batch(tiny_bundle, three):
    runtime = native_runtime(with_loras(tiny_bundle, three[0]))
    passes = [text_pass(0, PROMPT[:count]) for count in (5, 29, 14)]
    together = runtime.run(ForwardBatch.of(passes, TABLES, loras=[1, 3, 0]))
    steps = (ForwardBatch.of([text_pass(n, [PROMPT[n]])], TABLES[:1], loras=[3]) for n in range(29))
    np.testing.assert_array_equal(np.concatenate(list(map(runtime.run, steps))), together[5:34])
    with pytest.raises(IndexError):
        runtime.run(ForwardBatch.of(passes, TABLES, loras=[1, 4, 0]))


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "gemma4-e", "lfm2"])
def test_other_architectures_take_a_lora_on_all_their_matrices(tmp_path, family):
    modules = r"(?!.*(vision|audio)).*layers\.\d+\..*(_proj\w*|w[123]|gate|projection)"
    merged = write_lora(tmp_path, tiny.load_oracle(ROOT / family), target_modules=modules)
    bundle = with_loras(prepare_bundle(ROOT / family), {"one": tmp_path})
    expected = tiny.oracle_logits(merged, PROMPT[:30])
    others = OnnxCpuRuntime(bundle, LIMITS, 1), TorchRuntime(bundle, LIMITS, Device())
    for runtime in (native_runtime(bundle), *others):
        groups = len(runtime.layout.windows)
        batch = ForwardBatch.of([text_pass(0, PROMPT[:30])], [range(groups)], groups, [1])
        # Native rounds a LoRA to 16 bits, and this one changes the logits by several units.
        tolerance = 2e-3 if runtime in others else 2e-2
        np.testing.assert_allclose(runtime.run(batch), expected, atol=tolerance)


@pytest.mark.parametrize("family", ["sdar", "llada", "dream", "nemotron"])
def test_what_finetune_writes_serves_a_diffusion_model_as_its_merged_weights_do(tmp_path, family):
    base = shutil.copytree(ROOT / family, tmp_path / "base")
    tensors = load_file(base / "model.safetensors")  # in fp32, merging rounds nothing
    save_file({n: t.astype(np.float32) for n, t in tensors.items()}, base / "model.safetensors")
    checkpoint, chance, trained = Checkpoint.open(base), np.random.default_rng(0), {}
    for name, (outputs, inputs) in checkpoint.architecture.layer_matrices.items():
        for half, shape in (("a", (3, inputs)), ("b", (outputs, 3))):
            trained[f"{name}.{half}"] = chance.choice(
                np.float32([-0.1, 0.1]), shape
            )  # exact in int16
    (tuned := tmp_path / "tuned").mkdir()
    write_merged(checkpoint, trained, tuned)
    cases = GOLDENS[family]["cases"][:6]
    with Engine.load(tuned) as merged, Engine.load(base, lora_modules=[f"t={tuned}"]) as engine:
        expected = [merged.generate(**request_of(case)).token_ids for case in cases]
        requests = [request_of(case, lora=lora) for lora in ("t", None) for case in cases]
        found = [Reply.join(each).token_ids for each in start_together(engine, requests)]
    assert expected != [case["output_ids"] for case in cases]
    assert found == expected + [case["output_ids"] for case in cases]


def test_prompt_logprobs_are_the_loras(tiny_bundle, three):
    with Engine.load(tiny_bundle.path, lora_modules=three[0]) as engine:
        reply = engine.generate(PROMPT, max_tokens=1, prompt_logprobs=True, lora="qv")
        with pytest.raises(InvalidRequest, match="no LoRA 'vq': use all, qv, mixed"):
            engine.generate(PROMPT, lora="vq")
    logprobs = torch.tensor(tiny.oracle_logits(three[1]["qv"], PROMPT)).log_softmax(1)
    np.testing.assert_allclose(reply.prompt_logprobs, logprobs[range(69), PROMPT[1:]], atol=1e-3)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "has use_dora, which Remask doesn't apply"),
        ({"modules_to_save": ["norm"]}, "norm.weight, which Remask doesn't apply"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "has model.embed_tokens"),
        ({"target_modules": ["lm_head"]}, "has lm_head"),
        ({"init_lora_weights": "olora"}, "changes the base's weights"),
    ],
)
def test_parts_that_are_not_applied_are_refused(tmp_path, tiny_model, config, cause):
    write_lora(tmp_path, tiny.load_oracle(tiny_model), **config)
    with pytest.raises(SettingError, match=f"LoRA one: .*{cause}"):
        Engine.load(tiny_model, lora_modules={"one": tmp_path})


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"hidden_size": 96}, "is for another model: its model.layers.0.self_attn.q_proj"),
        ({"num_hidden_layers": 3}, "is for another model: this one has no model.layers.2"),
        ({"spread": 0.3}, "it was trained on .*other, and not on"),
    ],
)
def test_a_lora_for_another_base_is_refused(tmp_path, tiny_model, other, cause):
    write_lora(tmp_path, tiny.load_oracle(tiny.write_checkpoint(tmp_path / "other", **other)))
    with pytest.raises(SettingError, match=cause):
        Engine.load(tiny_model, lora_modules={"one": tmp_path})


def test_a_renamed_base_is_known_by_its_weights_and_a_damaged_lora_is_named(
    tmp_path, tiny_model, three
):
    copy, lora = (
        shutil.copytree(x, tmp_path / n) for x, n in ((tiny_model, "m"), (three[0]["qv"], "l"))
    )
    assert list(choose(copy, lora_modules={"one": lora}).bundle.loras) == ["one"]
    tensors = load_file(path := lora / "adapter_model.safetensors")
    next(iter(tensors.values()))[0, 0] = np.nan
    save_file(tensors, path)
    with pytest.raises(SettingError, match="holds NaN"):
        choose(copy, lora_modules={"one": lora})
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SettingError, match=r"adapter_model\.safetensors"):
        choose(copy, lora_modules={"one": lora})
    edit_json(lora / "adapter_config.json", peft_type="IA3")
    with pytest.raises(SettingError, match="of the type IA3"):
        choose(copy, lora_modules={"one": lora})
    with pytest.raises(SettingError, match=r"has no adapter_config\.json"):
        choose(copy, lora_modules={"one": copy})


def test_a_lora_comes_from_the_hub(monkeypatch, tiny_model, three):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: three[0][name[5:]])
    setup = choose(tiny_model, lora_modules={"one": "team/qv"})
    assert setup.lora_folders == {"one": str(three[0]["qv"])}


@pytest.mark.parametrize(
    "text", ["a=/x y,z b=t/u", "a=/x y,z,b=t/u", '{"a": "/x y,z", "b": "t/u"}'], ids=range(3)
)
def test_a_variable_names_several(monkeypatch, text):
    monkeypatch.setenv("REMASK_LORA_MODULES", text)
    variables = EngineConfig.from_environment().to_environment()
    assert variables["REMASK_LORA_MODULES"] == '{"a": "/x y,z", "b": "t/u"}'


@pytest.mark.parametrize("given", [["a"], ["=x"], ["a=x", "a=y"], {"a": 3}, ["{"]], ids=str)
def test_unusable_names_are_refused(given):
    with pytest.raises(SettingError, match="NAME=PATH, each with a name of its own"):
        EngineConfig(lora_modules=given)


def test_each_api_chooses_one_by_its_model(tmp_path, tiny_bundle, three, texts):
    named = [f"{name}={folder}" for name, folder in three[0].items()]
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12}
    flags = "--enable-lora", "--lora-modules", *named, "--served-model-name=base"
    with serving(tmp_path, tiny_bundle.path, *flags) as server, Client(server.url("grpc")) as grpc:
        assert {n: grpc.generate(PROMPT, max_tokens=24, lora=n).token_ids for n in texts} == texts
        expected = grpc.generate(**chat, lora="qv").text
        assert expected != grpc.generate(**chat).text
        http = httpx.Client(trust_env=False)
        ours = openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="none", http_client=http)
        reply = ours.chat.completions.create(model="qv", temperature=0, **chat)
        assert (reply.model, reply.choices[0].message.content) == ("qv", expected)
        given = {"input": "Hello", "max_output_tokens": 12, "temperature": 0}
        assert ours.responses.create(model="qv", **given).output_text == expected
        theirs = anthropic.Anthropic(base_url=server.gateway, api_key="none")
        greedy = {"extra_body": {"temperature": 0}}
        assert theirs.messages.create(model="qv", **chat, **greedy).content[0].text == expected
        listed = [(each.id, getattr(each, "parent", None)) for each in ours.models.list()]
        assert listed == [("base", None), ("all", "base"), ("qv", "base"), ("mixed", "base")]
        assert ours.models.retrieve("mixed").id == "mixed"
        with pytest.raises(openai.NotFoundError, match="use base, all, qv, mixed"):
            ours.chat.completions.create(model="vq", **chat)


@pytest.mark.slow
def test_three_loras_and_the_base_give_pefts_texts_on_the_default_model(tmp_path):
    bundle = prepare_bundle(DEFAULT_MODEL)
    folders, merged = write_three(tmp_path, DEFAULT_MODEL, spread=0.2, r=16)
    engine, runtime = probed_engine(with_loras(bundle, folders))
    with engine:
        ids = engine.tokenize(messages=[{"role": "user", "content": "Describe a harbour at dawn."}])
        merged[None] = tiny.load_oracle(DEFAULT_MODEL)
        expected = {name: tiny.oracle_greedy(model, ids, 24) for name, model in merged.items()}
        assert len(set(map(tuple, expected.values()))) == 4
        assert answers(engine, list(merged), prompt=ids) == expected
    assert most_sequences(runtime) == 4
