"""`make accept-gpu` and the counting of bytes, on a toy shape and a pretend GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from transformers.utils.hub import get_checkpoint_shard_files

from benchmarks.accept import __main__ as accept
from benchmarks.random_checkpoint import SHAPES, write_random_bundle, write_random_checkpoint

ROOT = Path(__file__).parents[2]
ABSENT = "onnxruntime transformers huggingface_hub tritonclient grpc aiohttp rich scipy psutil"
ABSENT += " llguidance fastapi pydantic httpx pytest tensorrt"
PROGRAM = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
from remask.loading import devices
from remask.runtimes import device, gpus
devices.find_gpus = lambda: [gpus.Gpu(0, "Pretend", (9, 0), 80 * 10**9, "13")]
device.CudaDevice = lambda number: device.Device()
device.Device.free_memory = lambda self: 3 * 10**9
for arguments in sys.argv[1:]:
    sys.argv = arguments.split()[1:]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        assert not ending.code, ending
"""
SHORTER = {
    "kernels": "--seeds=1",
    "goldens": "--only sdar",
    "passes": "--streams 1 256 --positions 1 32 --context=8 --rounds=1",
    "seeds": "--seeds=1 --crowds=1 --max-tokens=3",
}


def python(*arguments, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    return subprocess.check_output(
        [sys.executable, *arguments], env=environment, cwd=ROOT, text=True
    )


def test_the_offline_parts_need_neither_the_network_nor_the_server(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES["nemotron-toy"], "max_position_embeddings", 2048)
    bundle = write_random_bundle(tmp_path, "nemotron-toy", "fp8")
    parts = [words for _, words in accept.offline_parts(bundle.path, "nemotron-8b", ["torch"])]
    lines = [" ".join([*words, SHORTER[words[1].split(".")[-1]]]) for words in parts]
    output = python("-c", PROGRAM, *lines)
    assert "sdar: 12 of 12 match" in output
    assert "torch in fp8" in output
    rows = [line.split(" | ")[:2] for line in output.splitlines() if line[2:3].isdigit()]
    assert rows == [["| 1", "1"], ["| 1", "32"], ["| 256", "1"]]
    assert "Projected, not measured" in output
    assert output.count("1 of 1 seeds give the same text") == 2


def test_transformers_opens_a_random_checkpoint(tmp_path):
    """As `benchmarks.blocks` does, for its baseline."""
    folder = write_random_checkpoint(tmp_path, "diffusion-gemma-toy")
    shards, _ = get_checkpoint_shard_files(folder, folder / "model.safetensors.index.json")
    assert set(map(Path, shards)) == set(folder.glob("*.safetensors"))


def test_a_part_that_fails_is_named_and_the_rest_still_run(capfd):
    parts = [("One", ["-c", "exit(3)"]), ("Two", ["-c", "print('ran')"])]
    assert accept.failures_of(parts) == ["One"]
    assert "ran" in capfd.readouterr().out


def test_each_key_and_value_is_read_once():
    pytest.importorskip("triton")
    flags = "--shape=nemotron-toy", "--steps=1x1", "--context=8000"
    output = python("-m", "benchmarks.traffic", *flags, TRITON_INTERPRET="1")
    ratios = [float(line.split("|")[-2]) for line in output.splitlines()[2:]]
    assert len(ratios) == 2
    assert all(1 < ratio < 1.15 for ratio in ratios)
