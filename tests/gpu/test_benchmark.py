"""`make accept-gpu` and the counting of bytes, on a toy shape and a pretend GPU."""

import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import transformers

from benchmarks.accept import __main__ as accept
from benchmarks.accept import layers
from benchmarks.accept.runner import Part, Runner
from benchmarks.random_checkpoint import write_random_bundle, write_random_checkpoint
from remask.runtimes.gpu.device import Device
from remask.runtimes.hardware import Gpu
from remask.runtimes.kernels import reference_kernels

ROOT = Path(__file__).parents[2]
ABSENT = "onnxruntime transformers huggingface_hub tritonclient grpc aiohttp rich scipy psutil"
ABSENT += " llguidance fastapi pydantic httpx pytest tensorrt"
# Every process of the run imports this, if the run keeps the PYTHONPATH that it was given.
BORROWED_MACHINE = f"""
import os, sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
given = os.environ["PYTHONPATH"].split(os.pathsep)
installed = {[str(ROOT / name) for name in ("export", "build", "client")]}
sys.path[:] = [path for path in sys.path if path in given or path not in installed]
sys.path.append({str(ROOT)!r})

import benchmarks.accept
from remask.loading import devices
from remask.runtimes.hardware import Gpu

devices.find_gpus = lambda: [Gpu(0, "Pretend", (9, 0), 80 * 10**9, "13")]
if sys.orig_argv[2].startswith("benchmarks.accept."):  # the others don't wait for PyTorch
    from remask.runtimes.gpu import device

    class Pretend(device.Device):
        has_graphs = True

        def free_memory(self):
            return 3 * 10**9

    device.CudaDevice = lambda number: Pretend()
"""


def python(*arguments, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=ROOT, text=True, stdout=subprocess.PIPE
    )
    assert not done.returncode, done.stdout
    return done.stdout


def test_the_whole_run_needs_no_install_network_or_server(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BORROWED_MACHINE)
    results, bundle = tmp_path / "results.md", tmp_path / "bundle"
    flags = "--shape=nemotron-toy", "--layers=2", f"--bundle={bundle}", f"--results={results}"
    environment = {"PYTHONPATH": str(tmp_path), "TRITON_INTERPRET": "0", "HF_HUB_OFFLINE": "1"}
    python("-m", "benchmarks.accept", "--quick", *flags, **environment)
    text = results.read_text()
    titles = [line[3:] for line in text.splitlines() if line.startswith("## ")]
    assert set(titles[:3]) == {
        "Kernels against their references",
        "Random weights",
        "Goldens of sdar",
    }
    assert titles[3:] == [
        "Two layers",
        "Milliseconds a step",
        "Tokens a second",
        "Seeds with --batch-invariant",
        "Seeds with --no-batch-invariant",
    ]
    assert "sdar: 12 of 12 match" in text
    assert len(re.findall(r"\| [1-9]\d* graphs against launches .* passed", text)) == 4
    assert "nemotron with 2 layers, torch in fp8" in text
    assert re.search(r"at the measured \d+ GB/s", text)
    assert "| 1 | 32 | 0.95 |" in text
    assert "| All kernels |" in text
    assert "| self_speculation | scripted | 3 |" in text
    assert text.count("1 of 1 seeds give the same text") == 2
    assert "TensorRT was not run" in text
    assert "Real weights were not run" in text
    assert (bundle / "manifest.json").exists()


def test_a_part_that_fails_or_hangs_is_named_and_the_rest_still_run(tmp_path):
    results = tmp_path / "results.md"
    runner = Runner("A GPU", results)
    runner.run_together([Part("One", ["-c", "exit('why')"])])
    hangs = Part("Two", ["-c", "import signal; signal.pause()"], timeout=0.1)
    reads = Part("Three", ["-c", f"assert '| Two | timed out |' in open({str(results)!r}).read()"])
    runner.run_in_turn([hangs, reads])
    assert runner.failures == ["One", "Two"]
    assert "why" in results.read_text()
    assert "| Three | passed |" in results.read_text()


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--layers=3", "has layers 1, not 3"), ("--timeout=0", "Failed: Tokens a second$")],
)
def test_the_exit_status_names_what_went_wrong(tmp_path, monkeypatch, flag, message):
    bundle = write_random_bundle(tmp_path, "nemotron-toy", "bf16")
    flags = f"--bundle={bundle.path}", f"--results={tmp_path / 'results.md'}", "--only=tokens"
    monkeypatch.setattr(sys, "argv", ["accept", *flags, flag])
    monkeypatch.setattr(accept, "gpus_for", lambda _: [Gpu(0, "Pretend", (9, 0), 10**9, "13")])
    with pytest.raises(SystemExit, match=message):
        accept.main()


def test_two_layers_fail_on_a_wrong_kernel_and_on_nan(tmp_path, monkeypatch):
    bundle = write_random_bundle(tmp_path, "nemotron-toy", "fp8")
    expected, right = layers.reference_logits(bundle, None), reference_kernels()

    def check_with_values_times(factor):
        def attention(queries, cache, *rest):
            return right.attention(queries, cache._replace(values=cache.values * factor), *rest)

        monkeypatch.setattr(Device, "kernels", lambda self: right._replace(attention=attention))
        monkeypatch.setattr(Device, "free_memory", lambda self: 0)  # for the smallest pool
        return layers.check(bundle, None, expected, batch_invariant=False)

    assert check_with_values_times(1)
    assert not check_with_values_times(-1)
    with pytest.raises(ArithmeticError, match="NaN"):
        check_with_values_times(float("nan"))


def test_transformers_opens_a_random_checkpoint(tmp_path):
    """As `benchmarks.blocks` does, for its baseline."""
    small = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 256, "mask_token_id": 0}
    folder = write_random_checkpoint(tmp_path, "qwen3-0.6b-bd3lm", layers=1, **small)
    model, report = transformers.Qwen3ForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert model.model.norm.weight.mean().item() == pytest.approx(1, abs=0.02)
    assert model.model.layers[0].mlp.down_proj.weight.std().item() == pytest.approx(0.02, rel=0.2)


def test_each_key_and_value_is_read_once(interpreted, monkeypatch, capsys):
    flags = "--shape=nemotron-toy", "--steps=1x1", "--context=8000"
    monkeypatch.setattr(sys, "argv", ["traffic", *flags])
    import_module("benchmarks.traffic").main()  # it imports Triton
    ratios = [float(line.split("|")[-2]) for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(ratios) == 2
    assert all(1 < ratio < 1.15 for ratio in ratios)
