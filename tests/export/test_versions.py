"""Bundles from an older format or exporter."""

import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx_ir as ir
import pytest

from remask import Engine
from remask.bundle.bundle import GRAPH_FILE, Bundle
from remask.errors import ModelError
from remask.loading.models import prepare_bundle
from remask_export import exporter, writer
from remask_export.adapter import Adapter, adapter_shapes
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.exporter import export
from tests.files import edit_json
from tests.goldens import ROOT

RELEASED = Path(__file__).parents[1] / "released" / "0.1"
ANSWERS = json.loads((RELEASED / "answers.json").read_text())["sdar-fp32"]

# What each version of the exporter writes. Add an entry for a new version, and never edit one.
OUTPUT_DIGESTS = {
    2: "82887ef470d19a40",
    3: "0415e2f55b013688",
    4: "db1003245d9891c3",
    5: "6d343e6d00847845",
    6: "6389a612187389fc",
    7: "08f3a9f4fd88b22b",
    8: "86cf04a038d8b272",
    9: "58145c013f9c01be",
    10: "5094ecddf901b047",
    11: "5dc683a490cfbfc1",
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def nodes_of(model):
    return [
        (
            node.op_type,
            [value.name for value in (*node.inputs, *node.outputs)],
            {name: attribute.value for name, attribute in node.attributes.items()},
        )
        for node in model.graph
    ]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("REMASK_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def cached_format_1(home):
    """The bundle of the hub model `tiny/sdar`, in the cache as release 0.1 left it."""
    folder = home / "bundles" / "sdar-fp32-0123456789ab"
    return Bundle.open(shutil.copytree(RELEASED / "sdar-fp32", folder))


@pytest.mark.parametrize("runtime", ["native", "onnxruntime", "torch"])
def test_format_1_runs_from_a_read_only_folder_and_nothing_is_copied(tmp_path, home, runtime):
    folder = shutil.copytree(RELEASED / "sdar-fp32", tmp_path / "bundles" / "old")
    for path in (*folder.iterdir(), folder, folder.parent):
        path.chmod(0o555)
    before = contents(folder.parent)
    with Engine.load(folder, runtime=runtime, device="cpu") as engine:
        found = [engine.generate(**case["options"]).token_ids for case in ANSWERS]
    assert found == [case["token_ids"] for case in ANSWERS]
    assert contents(folder.parent) == before
    assert not (home / "bundles").exists()


def test_a_format_1_graph_that_lacks_a_weight_is_named(cached_format_1):
    model = ir.load(cached_format_1.path / GRAPH_FILE)
    model.graph.initializers["norm.weight"].name = "other"
    ir.save(model, graph := cached_format_1.path / GRAPH_FILE)
    edit_json(cached_format_1.path / "manifest.json", files={GRAPH_FILE: graph.stat().st_size})
    with pytest.raises(ModelError, match=r"lacks the weight norm\.weight"):
        Bundle.open(cached_format_1.path).program()


def test_a_cached_format_1_bundle_starts_offline(cached_format_1, monkeypatch, caplog):
    def offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "model_info", offline)
    family = cached_format_1.recipe.named_family
    with Engine.load("tiny/sdar", family=family) as engine:
        assert engine.bundle == cached_format_1
        assert engine.generate(**ANSWERS[0]["options"]).token_ids == ANSWERS[0]["token_ids"]
    assert "no network" in caplog.text
    with pytest.raises(ModelError, match="can't download"):
        prepare_bundle("tiny/sdar", family=family, precision="int8")


def test_a_cached_format_1_bundle_is_exported_again_online(cached_format_1, fake_hub, tmp_path):
    origin, before = cached_format_1.recipe.origin, contents(cached_format_1.path)
    fake_hub(shutil.copytree(ROOT / "sdar", tmp_path / origin.revision))
    new = prepare_bundle(origin.model, family=cached_format_1.recipe.named_family)
    assert (new.format_version, new.recipe) == (3, cached_format_1.recipe)
    assert contents(cached_format_1.path) == before


def test_a_new_exporter_does_not_reuse_a_bundle(tiny_model, tmp_path, home, monkeypatch):
    cached, named = export(tiny_model), export(tiny_model, output=tmp_path / "named")
    version = writer.EXPORTER_VERSION + 1
    for module in (writer, exporter):
        monkeypatch.setattr(module, "EXPORTER_VERSION", version)
    again = export(tiny_model)
    assert again.path != cached.path
    assert again.exporter_version == version
    assert export(tiny_model, output=named.path).exporter_version == version


def test_the_exporters_output_changes_only_with_its_version(tmp_path):
    """Over the golden checkpoints, which are fixed files, and every precision."""
    bundles = [export(ROOT / family) for family in ("dream", "llada", "nemotron", "sdar")]
    bundles += [export(ROOT / family) for family in ("llada2", "diffusion-gemma")]
    bundles += [
        export(ROOT / "sdar", precision=precision, calibrate=writer.Fp8Plan)
        for precision in ("int8", "int4", "bf16", "fp16", "fp8")
    ]
    bundles.append(adapted_bundle(tmp_path))
    digest = hashlib.sha256()
    for each in bundles:
        manifest = json.loads((each.path / "manifest.json").read_text())
        # These depend on the checkpoint's path and on the versions of libraries.
        manifest["recipe"], manifest["files"] = list(manifest["recipe"]), list(manifest["files"])
        manifest["checksums"] = list(manifest["checksums"])
        vocabulary = each.vocabulary()
        tokens = sorted(json.loads(vocabulary.tokenizer_json)["model"]["vocab"].items())
        described = (
            manifest,
            nodes_of(ir.load(each.path / GRAPH_FILE)),
            tokens,
            vocabulary.chat_template,
        )
        digest.update(repr((described, each.pairs().tolist())).encode())
        for name, array in each.tensors():
            digest.update(repr((name, array.shape, array.dtype.name)).encode())
            if name.startswith("rope."):  # the last bits of a cosine differ between machines
                array = array.astype(np.float64).mean(0).round(2) + 0
            digest.update(array.tobytes())
    assert digest.hexdigest()[:16] == OUTPUT_DIGESTS.get(writer.EXPORTER_VERSION), (
        "the exporter's output changed: raise EXPORTER_VERSION, and add its digest"
    )


def adapted_bundle(folder):
    """SDAR's weights as a Qwen3 with a sliding window, and with an adapter."""
    model = shutil.copytree(ROOT / "sdar", folder / "model")
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    edit_json(model / "config.json", architectures=["Qwen3ForCausalLM"], **window)
    checkpoint = Checkpoint.open(model, family="causal")
    adapter = Adapter(folder / "adapter.safetensors", checkpoint.origin, 3)
    shapes = adapter_shapes(checkpoint.architecture, rank=2)
    adapter.write({name: np.full(shape, 0.5) for name, shape in shapes.items()}, np.ones((1, 3)))
    return export(model, family="causal", adapter_for=lambda origin: adapter)
