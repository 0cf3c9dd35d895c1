"""Choosing a drafter with no flag, and the reading of its config."""

import logging
import shutil

import huggingface_hub
import pytest

from remask import Engine
from remask.cli import main
from remask.config import EngineConfig
from remask.engine import limits
from remask.errors import ModelError
from remask.loading import pairs, selection
from remask.loading.pairs import PAIRS, Pair, pair_of
from remask.loading.setup import Setup
from remask.serving.supervisor import plan_here
from tests.dflash.golden import HEAD, LIMITS, TARGET, changed_head
from tests.dflash.test_formats import changed
from tests.goldens import ROOT

HYBRID = ROOT / "qwen3.5"


@pytest.mark.parametrize(
    "model",
    [
        "Qwen/Qwen3.5-9B",
        "qwen/qwen3.5-9b",
        "unsloth/Qwen3.5-9B-GGUF:Q4_K_M",
        "Qwen/Qwen3.5-9B-FP8",
        "x/Qwen3.5-9B-AWQ-4bit",
        "x/Qwen3.5-9B-GPTQ-Int4",
        "x/Qwen3.5-9B-quantized.w4a16",
        "bartowski/Qwen_Qwen3.5-9B-GGUF",
        "/models/Qwen3.5-9B",
        "/models/Qwen3.5-9B-UD-Q4_K_XL.gguf",
        "/models/Qwen3.5-9B.i1-IQ3_XXS.gguf",
        "/models/Qwen3.5-9B-BF16-00001-of-00002.gguf",
        "/hub/models--Qwen--Qwen3.5-9B/snapshots/0a1b",
        "/hub/models--x--Qwen3.5-9B-GGUF/snapshots/0a1b/Q8_0/model.gguf",
    ],
)
def test_a_copy_has_its_original_s_head(model):
    assert pair_of(model).heads == ["z-lab/Qwen3.5-9B-DFlash"]


@pytest.mark.parametrize(
    "model",
    [
        "Qwen/Qwen3.5-9B-Base",
        "Qwen/Qwen3.5-2B",
        "Qwen/Qwen3-4B-Instruct-2507",
        "x/Qwen3.5-9B-abliterated-GGUF",
        "x/Coder-Qwen3.5-9B",
        "x/Coder_Qwen3.5-9B",
        "google/gemma-4-12B",
        "/models/Qwen3.5-9B/checkpoint-500",
    ],
)
def test_another_model_has_none(model):
    assert pair_of(model) == Pair()


def test_each_target_finds_its_own_row():
    assert {target: pair_of(target) for target in PAIRS} == PAIRS


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Makes the table one row, in a home where nothing is exported yet."""
    monkeypatch.setenv("REMASK_HOME", str(tmp_path / "home"))

    def row(target, *heads, built_in=None):
        pair = Pair(list(map(str, heads)), built_in and str(built_in))
        monkeypatch.setattr(pairs, "PAIRS", {f"us/{target.name}": pair})

    return row


def warnings_in(caplog):
    return [each.message for each in caplog.records if each.levelno >= logging.WARNING]


def refuse(*_, **__):
    raise AssertionError("a later start must not do this")


def test_the_head_is_fetched_once_and_named_in_the_banner(publish, fake_hub, monkeypatch, caplog):
    publish(TARGET, "someone/head")
    fake_hub(HEAD)
    launch = plan_here(EngineConfig(TARGET, **LIMITS))
    assert launch.description.endswith("drafted by someone/head")
    monkeypatch.setattr(huggingface_hub, "model_info", refuse)
    assert plan_here(EngineConfig(TARGET, **LIMITS)).config == launch.config
    assert selection.set_up(launch.config).drafter.path == launch.config.drafter
    assert selection.choose(TARGET, drafter=False).drafter is None
    assert not warnings_in(caplog)


def test_an_export_suggests_an_adapter_only_if_no_drafter_is_published(publish, tiny_model, capfd):
    for heads, suggests in (([], True), (["someone/head"], False)):
        publish(tiny_model, *heads)
        main(["export", str(tiny_model)])
        assert ("remask adapt" in capfd.readouterr().err) == suggests


def test_a_head_that_cannot_be_fetched_gives_way_to_the_mtp_layer(publish, monkeypatch, caplog):
    def offline(*_, **__):
        raise huggingface_hub.errors.OfflineModeIsEnabled

    publish(HYBRID, "someone/head")
    monkeypatch.setattr(huggingface_hub, "model_info", offline)
    with Engine.load(HYBRID, **LIMITS) as engine:
        assert engine.describe()["drafter"] == "qwen3.5's mtp layer"
    [warning] = warnings_in(caplog)
    assert "mtp layer, since we can't use someone/head" in warning


def test_all_failures_give_one_warning(publish, tmp_path, caplog):
    other = changed_head(tmp_path / "other", hidden_size=128)
    unknown = changed_head(tmp_path / "unknown", use_gemma_norm=True)
    publish(TARGET, other, built_in=unknown)
    assert selection.choose(TARGET).drafter is None
    [warning] = warnings_in(caplog)
    assert all(each in warning for each in ("by copying", "hidden size", "use_gemma_norm"))
    with pytest.raises(ModelError, match=f"{other} was made for another target"):
        selection.choose(TARGET, drafter=other)


@pytest.mark.parametrize(("spare", "reason"), [(1.1, "the model takes"), (2.2, "it leaves")])
def test_a_head_that_takes_the_memory_is_passed_over(publish, monkeypatch, caplog, spare, reason):
    """`spare` is the memory beside the target's weights, in the head's weights."""
    publish(TARGET, HEAD)
    roomy = selection.choose(TARGET)
    target, head = (limits.weight_bytes(each, "native") for each in (roomy.bundle, roomy.drafter))
    page = limits.page_bytes(roomy.bundle.architecture, "fp32")
    scale = 10 * page / head
    sizes = {roomy.bundle.path: target, roomy.drafter.path: head * scale}
    monkeypatch.setattr(limits, "weight_bytes", lambda bundle, *_: sizes[bundle.path])
    monkeypatch.setattr(limits, "usable_memory", lambda: target + spare * head * scale)
    tight = selection.choose(TARGET)
    assert (tight.drafter, tight.limits) == (None, selection.choose(TARGET, drafter=False).limits)
    [warning] = warnings_in(caplog)
    assert f"not enough memory: {reason}" in warning


def test_a_head_that_fails_on_the_gpu_is_passed_over(publish, gpus, monkeypatch, caplog):
    def out_of_memory(*_):
        raise RuntimeError("CUDA out of memory")

    publish(TARGET, HEAD)
    monkeypatch.setattr(Setup, "_open_drafter", out_of_memory)
    setup = selection.choose(TARGET, runtime="torch", precision="fp32", **LIMITS)
    assert setup.choice.gpu and not setup.drafter
    assert [each for each in warnings_in(caplog) if "by copying" in each and "CUDA" in each]


def test_doctor_lists_the_choices(tmp_path, capsys):
    copy = shutil.copytree(HYBRID, tmp_path / "Qwen3.6-27B-FP8")
    assert main(["doctor", str(copy)]) == 0
    output = capsys.readouterr().out
    assert "z-lab/Qwen3.6-27B-DFlash, or else mtp, or else copying" in output
    assert "satgeze/Qwen3.6-27B-DSpark" in output


@pytest.mark.parametrize("runtime", ["native", "torch"])
@pytest.mark.parametrize("name", ["speculators-dspark", "speculators"])
@pytest.mark.default_cases("speculators-dspark-native", "speculators-native")
def test_the_reading_that_drafts_best_is_kept(
    request, tmp_path, monkeypatch, caplog, name, runtime
):
    """The DSpark head guesses from its anchor, which is not the usual reading."""
    if runtime == "torch":
        request.getfixturevalue("gpus")
    head = changed(tmp_path, name, sample_from_anchor=None)
    monkeypatch.setenv("REMASK_HOME", str(tmp_path / "home"))
    caplog.set_level(logging.INFO, "remask")
    options = {"drafter": head, "runtime": runtime, "precision": "fp32", **LIMITS}
    chosen = selection.choose(TARGET, **options).drafter
    assert chosen.architecture.from_anchor == (name == "speculators-dspark")
    assert "tokens a pass in the usual reading" in caplog.text
    assert list((tmp_path / "home/heads").glob("[!.]*")) == [chosen.path]
    monkeypatch.setattr(selection, "tokens_a_pass", refuse)
    assert selection.choose(TARGET, **options).drafter == chosen
