"""What is decided from a checkpoint's config and its list of files, before any weights come."""

import json
import shutil
from types import SimpleNamespace

import pytest

from benchmarks.random_checkpoint import GPT_OSS_120B, SHAPES
from remask.cli import main
from remask.errors import ModelError
from remask.loading import preflight
from remask.loading.fp8.gate import prepare_calibrated
from remask.loading.models import prepare_bundle

GB = 10**9


@pytest.fixture
def on_hub(tmp_path, fake_hub, monkeypatch):
    """Publishes small files, and weights that are only listed. None of those may be asked for."""
    asked = []

    def publish(files, sizes, memory=64 * GB, disk=500 * GB):
        for name, content in files.items():
            (tmp_path / name).write_text(json.dumps(content))
        asked.append(fake_hub(tmp_path, sizes))
        monkeypatch.setattr(preflight, "usable_memory", lambda: memory)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))

    yield publish
    assert not [name for names in asked for name in names if name.endswith(("tensors", "gguf"))]


def published(shape, **changes):
    return {"config.json": SHAPES[shape] | {"dtype": "bfloat16"} | changes}, {
        "model.safetensors": 33 * GB
    }


AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}


@pytest.mark.parametrize(
    ("shape", "changes", "memory", "expected"),
    [
        ("llada2-mini", {}, 64, ["16.25 billion", "33.0 GB to download", "fits: native in fp32"]),
        ("llada2-mini", {}, 24, ["fits: native in int8"]),
        ("diffusion-gemma", {}, 24, ["diffusion-gemma", "25.24 billion", "fits: native in int4"]),
        ("qwen3-30b-a3b", AWQ, 32, ["4 bits", "18.3 GB of weights", "fits: native in fp32"]),
    ],
)
def test_doctor_gives_the_precision_and_runtime(on_hub, capsys, shape, changes, memory, expected):
    on_hub(*published(shape, **changes), memory=memory * GB)
    assert main(["doctor", "someone/sparse"]) == 0
    output = capsys.readouterr().out
    assert [each for each in expected if each not in output] == [], output


@pytest.mark.parametrize(
    ("layers", "experts", "memory", "expected"),
    [
        (24, 32, 23, ["20.91 billion", "13.7 GB of weights"]),
        (24, 32, 16, ["13.7 GB of weights"]),
        (36, 128, 80, ["116.78 billion", "65.1 GB of weights"]),
    ],
)
def test_gpt_oss_keeps_its_published_size(on_hub, capsys, layers, experts, memory, expected):
    config = GPT_OSS_120B | {"num_hidden_layers": layers, "num_local_experts": experts}
    on_hub({"config.json": config}, {"model.safetensors": 14 * GB}, memory=memory * GB)
    assert main(["doctor", "someone/sparse"]) == 0
    output = capsys.readouterr().out
    assert all(each in output for each in [*expected, "MXFP4", "fits: native in fp32"]), output


@pytest.mark.parametrize(
    ("changes", "room", "message"),
    [
        ({}, {"memory": 8 * GB}, "not enough memory: someone/sparse takes 9.7 GB in int4"),
        ({}, {"disk": 40 * GB}, "not enough disk: someone/sparse needs"),
        ({"expert_capacity": 48}, {}, "unsupported llada2 variant: expert_capacity is 48"),
        ({"num_experts_per_tok": 999}, {}, "no usable router"),
        ({"architectures": ["MixtralForCausalLM"]}, {}, "unsupported architecture Mixtral"),
    ],
)
def test_doctor_says_why_not(on_hub, capsys, changes, room, message):
    on_hub(*published("llada2-mini", **changes), **room)
    assert main(["doctor", "someone/sparse"]) == 1
    assert message in capsys.readouterr().err


def test_a_full_disk_stops_an_export_before_its_download(on_hub):
    on_hub(*published("llada2-mini"), disk=20 * GB)
    with pytest.raises(ModelError, match=r"not enough disk.*move HF_HOME or REMASK_HOME"):
        prepare_bundle("someone/sparse")


@pytest.mark.parametrize(
    ("shape", "precision", "needed"),
    [
        ("nemotron-8b", "fp8", 33 + 2 * 9.6),  # the bundle and its engines
        ("nemotron-8b", "bf16", 33 + 2 * 17.0),
        ("qwen3-30b-a3b", "fp8", 33 + 61.1),  # the gate's bf16 bundle is larger than those
    ],
)
def test_the_disk_check_counts_the_gate_and_the_engines(on_hub, shape, precision, needed):
    on_hub(*published(shape), disk=45 * GB)
    with pytest.raises(ModelError, match="not enough disk") as refusal:
        prepare_calibrated("someone/large", precision, with_engines=True)
    assert float(str(refusal.value).split("needs ")[1].split()[0]) == pytest.approx(needed, abs=0.2)


@pytest.mark.parametrize("where", ["hub", "folder"])
@pytest.mark.parametrize(
    ("small", "listed", "message"),
    [
        (
            {"adapter_config.json": {"base_model_name_or_path": "some/base"}},
            ["adapter_model.safetensors"],
            "is a LoRA without its base: serve some/base with --lora-modules",
        ),
        (
            {},
            ["chat/config.json", "chat/model.safetensors"],
            r"sub-folder \(chat\): .*name \S*chat$",
        ),
        ({"config.json": {}}, ["pytorch_model.bin"], "not in safetensors format"),
    ],
)
def test_what_is_no_checkpoint_says_what_to_use(on_hub, tmp_path, where, small, listed, message):
    on_hub(small, dict.fromkeys(listed, 1))
    for name in listed if where == "folder" else ():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(ModelError, match=message):
        prepare_bundle("someone/other" if where == "hub" else tmp_path)
