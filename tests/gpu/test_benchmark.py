import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ABSENT = "onnxruntime transformers huggingface_hub tritonclient grpc aiohttp rich scipy psutil"
PROGRAM = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
from remask.loading import devices
from remask.runtimes import device, gpus
devices.find_gpus = lambda: [gpus.Gpu(0, "Pretend", (9, 0), 80 * 10**9, "13")]
device.CudaDevice = lambda number: device.Device()
device.Device.free_memory = lambda self: 3 * 10**9
from benchmarks import gpu
gpu.main()
"""


def test_the_gpu_benchmark_runs_on_pytorch_and_five_small_libraries():
    flags = ["--shape=nemotron-toy", "--runtime=torch", "--max-tokens=4", "--max-context=256"]
    flags += ["--streams", "1", "8"]
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, *flags],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        cwd=ROOT,
        text=True,
    )
    assert "torch in bf16" in output
    assert [row.split("|")[1].strip() for row in output.splitlines()[-2:]] == ["1", "8"]
