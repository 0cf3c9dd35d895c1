"""What only a GPU can show."""

import importlib.util

import pytest

from remask import Engine
from remask.runtimes.hardware import find_gpus
from remask_client import Client, Reply
from tests.goldens import GOLDENS, ROOT, expected_of, request_of, result_of
from tests.servers import serving

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_gpus(), reason="the NVIDIA driver shows no GPU"),
    pytest.mark.timeout(3600),
]

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


def skip_without(runtime):
    if runtime == "tensorrt" and not importlib.util.find_spec("tensorrt"):
        pytest.skip("TensorRT is not installed")
    if runtime == "onnxruntime-gpu":
        providers = importlib.import_module("onnxruntime").get_available_providers()
        if "CUDAExecutionProvider" not in providers:
            pytest.skip("onnxruntime-gpu is not installed")


@pytest.mark.parametrize("runtime", ["tensorrt", "torch", "onnxruntime-gpu"])
@pytest.mark.parametrize("family", GOLDENS)
def test_the_goldens(runtime, family):
    skip_without(runtime)
    cases = GOLDENS[family]["cases"]
    with Engine.load(
        ROOT / family, runtime=runtime, device="cuda", precision="fp32", kv_cache_mb=64
    ) as engine:
        replies = [Reply.join(s) for s in [engine.stream(**request_of(case)) for case in cases]]
    assert list(map(result_of, replies)) == list(map(expected_of, cases))


@pytest.mark.parametrize("runtime", ["tensorrt", "torch"])
def test_the_default_model_through_triton(tmp_path, runtime):
    skip_without(runtime)
    with (
        serving(tmp_path, "--runtime", runtime, "--device=cuda", seconds=3000) as server,
        Client(server.url("grpc")) as client,
    ):
        assert "Paris" in client.generate(messages=FRANCE).text
        sampled = {"messages": FRANCE, "temperature": 0.7, "top_p": 0.9, "seed": 1}
        assert client.generate(**sampled).completion_tokens
