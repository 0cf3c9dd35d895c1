"""What someone who comes from vLLM or llama-server types first."""

import os
import shutil

import huggingface_hub
import pytest

from remask import Engine
from remask.bundle.files import unique_slug
from remask.cli import flags, main, make_parser
from remask.errors import ModelError
from remask.loading.models import prepare_bundle
from tests.goldens import ROOT


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--max-model-len 8k --max-num-seqs 4", {"max_context": 8000, "max_batch": 4}),
        ("-c 8K -np 2 -t 1 -ngl 99 --jinja", {"max_context": 8192, "max_batch": 2, "threads": 1}),
        ("--dtype bfloat16 --trust-remote-code", {"precision": "bf16"}),
        ("-tp 2", {"tensor_parallel_size": 2}),
        ("--quantization fp8 --dtype bfloat16", {"precision": "fp8"}),
        ("--dtype auto --enable-auto-tool-choice --tool-call-parser hermes", {}),
        ("--no-enable-prefix-caching -md small", {"prefix_cache_mb": 0, "drafter": "small"}),
        ("--max_num_batched_tokens 2K", {"max_num_batched_tokens": 2048}),
        ("--gpu-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
    ],
)
def test_their_flags_set_ours(words, expected):
    assert flags.loading_options(make_parser().parse_args(["serve", *words.split()])) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [("--chat-template x", "chat_template.jinja"), ("-c 8q", "8k or 8K")],
)
def test_a_flag_that_cannot_be_honoured_is_refused(capsys, words, message):
    with pytest.raises(SystemExit):
        main(["serve", *words.split()])
    assert message in capsys.readouterr().err


@pytest.fixture
def downloaded(tmp_path, monkeypatch, tiny_model, tiny_adapter):
    """A fine-tuned model in the hub's cache, on a machine with no network."""

    def offline(*_, **__):
        raise ConnectionError("no route to the hub")

    snapshot = shutil.copytree(
        tiny_model, tmp_path / "hub/models--some--tuned/snapshots" / ("a" * 40)
    )
    shutil.copytree(tiny_adapter.parent, snapshot / "denoiser")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "model_info", offline)
    monkeypatch.setenv("REMASK_HOME", str(tmp_path / "home"))
    return snapshot


def test_a_downloaded_model_starts_offline_and_keeps_its_adapter(downloaded):
    assert prepare_bundle("some/tuned").masks == 3


def test_removing_a_model_leaves_its_namesakes_engines(tmp_path, monkeypatch):
    monkeypatch.setenv("REMASK_HOME", str(tmp_path / "home"))
    models = [str(shutil.copytree(ROOT / "sdar", tmp_path / owner / "m")) for owner in "ab"]
    for model in models:
        prepare_bundle(model)
    (engines := tmp_path / "home" / "engines").mkdir()
    names = [f"{prefix}-fp32-{'0' * 16}.engine" for prefix in (*map(unique_slug, models), "m")]
    for name in names:
        (engines / name).touch()
    for model, left in zip(models, (names[1:], []), strict=True):
        assert main(["models", "remove", model]) == 0
        assert {path.name for path in engines.iterdir()} == set(left)


def test_models_are_fetched_listed_and_removed(downloaded, capsys, tmp_path):
    def run(*words):
        assert main(["models", *words]) == 0
        return capsys.readouterr().out

    assert "No model is cached" in run()
    assert "ready for native in int8" in run("fetch", "some/tuned", "--precision=int8")
    for model in ("some/tuned", ROOT / "sdar"):
        Engine.load(model, threads=1).close()
    (row,) = [line for line in run("list").splitlines() if line.startswith("some/tuned")]
    assert "fp32, int8" in row
    assert row.count(" MB") == 2

    assert "Its download stays" in run("remove", "Some/Tuned")
    run("rm", str(ROOT / "sdar"))
    assert "No model is cached" in run()
    assert not list((tmp_path / "home").glob("packed/[!.]*"))
    assert main(["models", "remove", "some/tuned"]) == 1
    run("fetch", "some/tuned")
    run("remove", "some/tuned", "--download")
    assert not downloaded.exists()
    assert (ROOT / "sdar" / "config.json").exists()


def test_download_dir_is_where_hub_models_are_kept(downloaded, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", "restored afterwards")
    moved = (tmp_path / "hub").rename(tmp_path / "elsewhere")
    assert main(["export", "some/tuned"]) == 1
    assert main(["export", "some/tuned", f"--download-dir={moved}"]) == 0
    assert os.environ["HF_HUB_CACHE"] == str(moved)


def test_overrides_give_a_bundle_of_their_own(downloaded):
    overrides = {"rope_theta": 123.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    changed, plain = (prepare_bundle("some/tuned", hf_overrides=o) for o in (overrides, None))
    rope = changed.architecture.rope
    assert (rope["rope_theta"], rope["rope_type"]) == (123, "linear")
    assert plain.architecture.rope["rope_type"] == "default"
    assert prepare_bundle("some/tuned", hf_overrides=overrides).path == changed.path != plain.path
    with pytest.raises(ModelError, match="name the checkpoint"):
        prepare_bundle(plain.path, hf_overrides=overrides)


def test_max_num_batched_tokens_bounds_a_step_and_keeps_the_text(probed):
    prompt, answers = [1 + n % 200 for n in range(600)], []
    for budget in (8, 512):
        engine, runtime = probed(max_num_batched_tokens=budget)
        runtime.batches.clear()
        answers.append(engine.generate(prompt, max_tokens=6, strategy="autoregressive").token_ids)
        assert max(len(batch.input_ids) for batch in runtime.batches) == budget
    assert answers[0] == answers[1]
