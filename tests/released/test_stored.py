"""What users stored with release 0.1 still opens: bundles, a batch run and the adapter."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import remask
from remask import Engine
from remask.cli import main
from remask_export.adapter import Adapter
from tests.goldens import GOLDENS, request_of

STORED = Path(__file__).parent / "0.1"
ANSWERS = json.loads((STORED / "answers.json").read_text())
ADAPTER_SHA256 = "e806d3a731a8194a7826f0e52db050878b638fcd04cd3b7d7f73a64dcd2cbb86"


@pytest.fixture
def copy(tmp_path):
    """A migration may write to what it opens."""
    return lambda name: Path(shutil.copytree(STORED / name, tmp_path / name))


def agreement(engine, cases):
    """The share of the expected tokens that the engine gives, each in its place."""
    same = 0
    for options, expected in cases:
        found = engine.generate(**options).token_ids
        same += sum(a == b for a, b in zip(found, expected, strict=False))
    return same / sum(len(expected) for _, expected in cases)


@pytest.mark.parametrize("runtime", ["native", "onnxruntime", "torch"])
def test_the_fp32_bundle_gives_its_recorded_answers(copy, runtime):
    bundle, cases = copy("sdar-fp32"), ANSWERS["sdar-fp32"]
    for _ in range(2):  # the second load opens whatever the first one left
        with Engine.load(bundle, runtime=runtime) as engine:
            assert engine.describe()["runtime"] == runtime
            found = [engine.generate(**case["options"]).token_ids for case in cases]
        assert found == [case["token_ids"] for case in cases]


@pytest.mark.parametrize("runtime", ["native", "onnxruntime"])
def test_the_int8_bundle_stays_near_its_recorded_answers(copy, runtime):
    """Rounding differs between kernels, and one other token changes those that follow it."""
    cases = [(case["options"], case["token_ids"]) for case in ANSWERS["nemotron-int8"]]
    with Engine.load(copy("nemotron-int8"), runtime=runtime) as engine:
        assert engine.describe()["precision"] == "int8"
        assert agreement(engine, cases) > 1 / 3


def test_the_bf16_bundle_stays_near_its_checkpoints_answers(copy):
    """The release recorded none for it, so these are the short golden ones, made in fp32."""
    short = [case for case in GOLDENS["llada"]["cases"] if case["max_tokens"] <= 32]
    with Engine.load(copy("llada-bf16"), runtime="torch") as engine:
        assert engine.describe()["precision"] == "bf16"
        assert agreement(engine, [(request_of(c), c["output_ids"]) for c in short]) > 2 / 3


def test_the_released_keywords_of_load_take_effect(copy):
    limits = {"max_context": 128, "max_batch": 2, "prefix_cache_mb": 1, "max_wait": 5, "threads": 1}
    model = {"precision": "fp32", "family": "sdar", "revision": None, "adapter": True}
    with Engine.load(copy("sdar-fp32"), runtime="auto", device="cpu", **model, **limits) as engine:
        assert {name: getattr(engine.limits, name) for name in limits} == limits


@pytest.mark.parametrize("release", ["0.1", "format-2"])
def test_the_batch_run_resumes_and_keeps_its_rows(tmp_path, capsys, release):
    folder = shutil.copytree(STORED.parent / release / "batch", tmp_path / "batch")
    results = folder / "prompts.results.jsonl"
    before = list(map(json.loads, results.read_text().splitlines()))

    status = main(["batch", str(folder / "prompts.txt"), "--max-tokens", "8", "--temperature", "0"])

    *kept, added = map(json.loads, results.read_text().splitlines())
    assert (status, kept) == (0, before)
    assert (added["line"], added["error"], added["response"]["status_code"]) == (3, None, 200)
    assert added["response"]["body"]["choices"][0]["message"]["content"]
    assert "3 answered (2 by an earlier run)" in capsys.readouterr().out


def test_the_adapter_opens_and_drafts(tmp_path):
    folders = (Path(remask.__file__).parent / "adapters", STORED)
    paths = [path for folder in folders for path in folder.glob("*/adapter.safetensors")]
    released = [p for p in paths if hashlib.sha256(p.read_bytes()).hexdigest() == ADAPTER_SHA256]
    assert released, f"the released adapter is no longer shipped: keep it in {STORED / 'adapter'}"
    path = shutil.copy(released[0], tmp_path)
    adapter = Adapter.open(path)
    chat = [{"role": "user", "content": "What is the capital of France?"}]

    with Engine.load(adapter.base.model, adapter=path) as engine:
        reply = engine.generate(messages=chat, width=8, copy_guesses=False)

    assert reply.text == "The capital of France is Paris."
    assert reply.passes < reply.completion_tokens
