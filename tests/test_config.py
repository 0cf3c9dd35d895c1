"""`EngineConfig`, the table of runtimes, and refusing a bad setting before any export."""

from pkgutil import resolve_name

import pytest

from remask import Engine
from remask.bundle.files import home
from remask.cli import flags, make_parser
from remask.config import SETTINGS, EngineConfig, SettingError
from remask.errors import ModelError
from remask.loading import selection
from remask.loading.preflight import verdict_on
from remask.runtimes.registry import RUNTIMES
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.detect import Recognised
from tests.goldens import ROOT
from tests.gpu.conftest import H100, PretendDevice, gpus  # noqa: F401

EVERY_SETTING = EngineConfig(
    "some/model",
    precision="bf16",
    revision="v2",
    family="sdar",
    hf_overrides={"rope_theta": 5},
    adapter="my adapter",
    drafter=False,
    lora_modules=['{"tickets": "my lora"}'],
    allowed_media_domains=["a.example", "b.example"],
    runtime="torch",
    device="cuda:1",
    tensor_parallel_size=2,
    max_context=8192,
    kv_cache_mb=0.1,
    kv_cache_dtype="fp8",
    batch_invariant=False,
    max_batch=3,
    max_num_batched_tokens=64,
    enforce_eager=True,
    max_wait=float("inf"),
    scheduling_policy="priority",
    prefix_cache_mb=0,
    threads=2,
    gpu_memory_utilization=0.5,
)


def test_every_setting_is_a_variable_and_a_flag(monkeypatch):
    assert None not in vars(EVERY_SETTING).values()
    for variable, text in EVERY_SETTING.to_environment().items():
        monkeypatch.setenv(variable, text)
    assert EngineConfig.from_environment() == EVERY_SETTING
    arguments = make_parser().parse_args(["serve"])  # it turns variables into flags
    assert EngineConfig(arguments.model, **flags.loading_options(arguments)) == EVERY_SETTING

    for variable, text in EngineConfig().to_environment().items():
        monkeypatch.setenv(variable, text)
    assert EngineConfig.from_environment() == EngineConfig()
    monkeypatch.setenv("REMASK_MAX_BATCH", "many")
    with pytest.raises(SettingError, match="REMASK_MAX_BATCH must be an integer of at least 1"):
        EngineConfig.from_environment()


@pytest.mark.parametrize("name", SETTINGS)
def test_a_value_of_the_wrong_type_is_named(name):
    with pytest.raises(SettingError, match=f"^{name} must be"):
        EngineConfig(**{name: [1]})


@pytest.mark.usefixtures("gpus")
@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_context": 5000}, "model's limit is 1024"),
        ({"kv_cache_mb": 10**9}, "not enough memory"),
        ({"max_batch": 10**9}, "not enough memory: max_batch"),
        ({"kv_cache_mb": 0.05, "max_context": 1024}, "one context of 1024 tokens"),
        ({"max_wait": float("nan")}, "max_wait must be"),
        ({"runtime": "torch", "precision": "int8"}, "int8 runs only on a CPU"),
    ],
)
def test_a_bad_setting_exports_nothing_and_blames_no_runtime(
    tiny_model, caplog, device, settings, message
):
    with pytest.raises(SettingError, match=message):
        Engine.load(tiny_model, device=device, **settings)
    assert not list(home().glob("bundles/*"))
    assert not caplog.text


@pytest.mark.parametrize(
    ("capability", "room_for", "advice"),
    [
        ((9, 0), "fp8", "Try --precision fp8, or a larger --tensor-parallel-size, or a smaller"),
        ((9, 0), "int4", "Try a larger --tensor-parallel-size, or a smaller"),
        ((8, 0), "fp8", "Try a larger --tensor-parallel-size, or a smaller"),  # it has no FP8
        (None, "fp8", "Try --precision int8, or a smaller"),  # and neither has a CPU
    ],
)
def test_only_a_precision_that_would_work_is_advised(
    gpus,  # noqa: F811
    tiny_model,
    monkeypatch,
    capability,
    room_for,
    advice,
):
    gpus[:] = [H100._replace(capability=capability)] if capability else []
    memory = int(Recognised(None, Checkpoint.open(tiny_model).architecture, {}).bytes_in(room_for))
    monkeypatch.setattr(PretendDevice, "free_memory", lambda _: memory + 1)
    monkeypatch.setattr(selection, "usable_memory", lambda: memory + 1)
    with pytest.raises(ModelError, match=f"not enough memory.*in bf16.*{advice}"):
        Engine.load(tiny_model, precision="bf16")


@pytest.mark.parametrize("name", RUNTIMES)
def test_each_runtime_has_its_name_and_every_operator(name):
    spec, program = RUNTIMES[name], Checkpoint.open(ROOT / "llada2").architecture.program
    assert resolve_name(spec.implementation).name == name
    assert spec.why_not(program, EngineConfig()) is None


def test_a_runtime_that_lacks_an_operator_says_so_and_is_passed_over(
    tiny_model, monkeypatch, caplog
):
    monkeypatch.delattr("remask.runtimes.native.lower.LoweredProgram.attention")
    reason = "the native runtime lacks this model's operator Attention"
    assert selection.choose(tiny_model, device="cpu").choice.runtime == "onnxruntime"
    assert reason in caplog.text
    assert "onnxruntime" in verdict_on(str(tiny_model), None, None)["Verdict"]
    with pytest.raises(ModelError, match=reason):
        selection.choose(tiny_model, runtime="native")
