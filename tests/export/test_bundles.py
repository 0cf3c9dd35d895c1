import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import remask_export
from remask import Engine
from remask.bundle.bundle import WEIGHTS_FILE, Bundle
from remask.errors import ModelError
from remask.loading.models import prepare_bundle
from tests import tiny
from tests.files import edit_json

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def configure(**changes):
    return lambda model: edit_json(model / "config.json", **changes)


def set_tensor(name, tensor):
    def damage(model):
        tensors = load_file(model / "model.safetensors") | {name: tensor}
        kept = {key: value.clone() for key, value in tensors.items() if value is not None}
        save_file(kept, model / "model.safetensors")

    return damage


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-100])


def remove(name):
    return lambda folder: (folder / name).unlink()


FAULTS = {
    "unsupported architecture GPT2LMHeadModel": configure(architectures=["GPT2LMHeadModel"]),
    "unsupported activation": configure(hidden_act="gelu"),
    "sliding-window": configure(use_sliding_window=True),
    "unsupported quantisation": configure(quantization_config={"bits": 4}),
    "unsupported rope scaling longrope": configure(rope_parameters={"rope_type": "longrope"}),
    "incomplete rope": configure(rope_parameters={"rope_type": "llama3"}),
    "positive integer for hidden_size": configure(hidden_size="wide"),
    "config.json implies": configure(intermediate_size=64),
    f"lacks the tensor {UP}": set_tensor(UP, None),
    "can't use.*extra": set_tensor("extra.weight", torch.zeros(2)),
    "lacks the tensor.*0.self_attn.q_norm": set_tensor(
        "model.layers.1.self_attn.q_norm.weight", torch.ones(8)
    ),
    "holds NaN": set_tensor(UP, torch.full((80, 48), torch.nan)),
    "unsupported type I8": set_tensor(UP, torch.zeros(80, 48, dtype=torch.int8)),
    "model.safetensors is damaged or half downloaded": cut("model.safetensors"),
    "model.safetensors is missing": remove("model.safetensors"),
    "config.json is not valid JSON": cut("config.json"),
    "config.json is missing": remove("config.json"),
    "tokenizer.json is damaged": cut("tokenizer.json"),
}


@pytest.mark.parametrize(("message", "damage"), FAULTS.items(), ids=FAULTS)
def test_a_bad_checkpoint_is_named_and_leaves_no_bundle(model, tmp_path, message, damage):
    damage(model)
    with pytest.raises(ModelError, match=message):
        prepare_bundle(model, output=tmp_path / "out" / "bundle")
    assert not [path for path in tmp_path.glob("out/*") if path.is_dir()]


def test_a_bundle_is_written_once_even_by_racing_callers(model):
    with ThreadPoolExecutor(4) as pool:
        (path,) = {bundle.path for bundle in pool.map(prepare_bundle, [model] * 4)}
    written = (path / WEIGHTS_FILE).stat().st_mtime_ns
    assert (prepare_bundle(model).path / WEIGHTS_FILE).stat().st_mtime_ns == written


def test_other_weights_or_options_get_another_bundle(model, tiny_adapter):
    bundles = [
        prepare_bundle(model),
        prepare_bundle(model, precision="int8"),
        prepare_bundle(model, adapter=tiny_adapter),
    ]
    set_tensor(UP, torch.ones(80, 48))(model)
    assert len({bundle.path for bundle in [*bundles, prepare_bundle(model)]}) == 4


def test_a_damaged_bundle_is_named_and_exported_again(model):
    path = prepare_bundle(model).path
    cut(WEIGHTS_FILE)(path)
    with pytest.raises(ModelError, match="cut short"):
        Bundle.open(path)
    assert prepare_bundle(model) == Bundle.open(path)


def test_a_bundle_works_when_moved_and_without_its_checkpoint(model, tmp_path, tiny_oracle):
    prepare_bundle(model, output=tmp_path / "bundle").path.rename(tmp_path / "moved é")
    shutil.rmtree(model)
    with Engine.load(tmp_path / "moved é") as engine:
        reply = engine.generate([1, 2, 3], max_tokens=8)
    assert reply.token_ids == tiny.oracle_greedy(tiny_oracle, [1, 2, 3], 8)


def test_export_replaces_a_bundle_but_nothing_else(model, tmp_path):
    output = tmp_path / "bundle"
    prepare_bundle(model, output=output)
    assert prepare_bundle(model, precision="int8", output=output).recipe.precision == "int8"
    (output / "notes.txt").write_text("mine")
    for folder in (output, model):
        with pytest.raises(ModelError, match="holds other files"):
            prepare_bundle(model, output=folder)
    assert (output / "notes.txt").read_text() == "mine"


def test_a_bundle_refuses_options_that_it_cannot_honour(tiny_bundle):
    assert prepare_bundle(tiny_bundle.path, precision="fp32") == tiny_bundle
    with pytest.raises(ModelError, match="finished fp32 bundle"):
        prepare_bundle(tiny_bundle.path, precision="int8")


def test_a_newer_format_is_refused(model, tmp_path):
    path = prepare_bundle(model, output=tmp_path / "bundle").path
    edit_json(path / "manifest.json", format_version=99)
    with pytest.raises(ModelError, match="newer Remask"):
        prepare_bundle(path)


def test_an_adapter_of_another_shape_is_refused(tmp_path, tiny_adapter):
    other = tiny.write_checkpoint(tmp_path, intermediate_size=64)
    with pytest.raises(ModelError, match="of another shape"):
        prepare_bundle(other, adapter=tiny_adapter)


def test_a_hub_model_starts_again_without_the_hub(fake_hub, model):
    hub = fake_hub(model)
    bundle = prepare_bundle("someone/tiny")
    hub.clear()
    shutil.rmtree(model)
    assert prepare_bundle("someone/tiny") == bundle
    assert not hub


def test_an_unsupported_model_is_refused_before_its_weights_download(fake_hub, model):
    hub = fake_hub(model)
    configure(architectures=["GPT2LMHeadModel"])(model)
    with pytest.raises(ModelError, match="unsupported architecture"):
        prepare_bundle("someone/other")
    assert "config.json" in hub
    assert "model.safetensors" not in hub


@pytest.mark.parametrize(
    ("status", "blamed"), [(403, "spelling"), (404, "spelling"), (503, "network")]
)
def test_only_a_hub_that_fails_is_blamed_on_the_network(monkeypatch, status, blamed):
    def refuse(*_, **__):
        httpx.Response(status, request=httpx.Request("GET", "http://hub.test")).raise_for_status()

    monkeypatch.setattr("remask_export.checkpoint.hub._RETRY_SECONDS", (0,))
    monkeypatch.setattr(huggingface_hub, "model_info", refuse)
    with pytest.raises(ModelError) as refusal:
        prepare_bundle("some/typo", revision="v9")
    assert [word for word in ("spelling", "network") if word in str(refusal.value)] == [blamed]


def test_the_package_exports_a_checkpoint(model, tmp_path):
    bundle = remask_export.export(model, output=tmp_path / "bundle")
    assert isinstance(bundle, remask_export.Bundle)
    assert bundle.recipe.origin == remask_export.Checkpoint.open(model).origin
    with pytest.raises(remask_export.ModelError):
        remask_export.Checkpoint.open(tmp_path)
