"""Tensor parallelism, with a process for each rank, on gloo."""

import logging
import os
import signal
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest

from remask import Engine
from remask.bundle.shards import ShardedTensors
from remask.config import EngineConfig, SettingError
from remask.loading import preflight
from remask.loading.choices import choices_for
from remask.loading.models import prepare_bundle
from remask.loading.selection import choose
from remask.program.sharding import shard
from remask.runtimes.gpu import ranks
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.ops import TorchRuntime
from remask.serving.supervisor import plan_here
from remask_client import Client, RemaskError, Reply, Unavailable
from tests import tiny
from tests.dflash import golden
from tests.export.quantised_layouts import write_quantised
from tests.goldens import GOLDENS, ROOT, expected_of, request_of, result_of, shortest_cases
from tests.gpu.conftest import H100, gpus  # noqa: F401  (a fixture)
from tests.loras import write_three
from tests.passes import LIMITS, batch_of, text_pass
from tests.probe import start_together
from tests.servers import is_gone, serving, wait_until

IDS = tiny.random_ids(30)
LONG = {"prompt": [1], "max_tokens": 900, "ignore_eos": True, "strategy": "autoregressive"}


def ranks_of(process):
    found = []
    for child in psutil.Process(process).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * (ranks.__name__ in child.cmdline())
    return found


@pytest.mark.parametrize("family", GOLDENS)
@pytest.mark.default_cases("qwen3.5-moe")
def test_every_family_matches_with_two_ranks(family):
    cases = shortest_cases(family)
    with Engine.load(ROOT / family, tensor_parallel_size=2, max_wait=600) as engine:
        streams = start_together(engine, map(request_of, cases))
        assert [result_of(Reply.join(each)) for each in streams] == list(map(expected_of, cases))


@pytest.mark.slow
def test_fewer_kv_heads_than_ranks_match_through_triton(tmp_path):
    family, size = "gemma4-moe", 4
    cases = shortest_cases(family)
    with (
        serving(tmp_path, ROOT / family, "-tp", size, "--no-gateway", "--max-wait=600") as server,
        Client(server.url("grpc")) as client,
    ):
        assert client.describe()["tensor_parallel_size"] == size
        others = ranks_of(server.process.pid)
        assert len(others) == size - 1
        streams = [client.stream(**request_of(case)) for case in cases]
        assert [result_of(Reply.join(each)) for each in streams] == list(map(expected_of, cases))
        listening = (c for p in others for c in p.net_connections() if c.status == "LISTEN")
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    assert all(map(is_gone, others))


@pytest.mark.parametrize("family", GOLDENS)
def test_two_ranks_each_hold_under_60_percent_of_the_weights(family):
    bundle = prepare_bundle(ROOT / family)
    whole, stored = bundle.program(), dict(bundle.tensors())
    total = sum(stored[name].size for name in whole.weights)
    for rank in range(2):
        own = shard(whole, rank, 2)
        tensors = ShardedTensors(bundle, own)
        assert all(tensors[name].shape == each.shape for name, each in own.weights.items())
        assert 0.49 * total < sum(tensors[name].size for name in own.weights) < 0.6 * total


@pytest.mark.slow
def test_a_head_drafts_as_its_authors_code_does():
    cases = golden.cases_of(16)
    with Engine.load(golden.TARGET, drafter=golden.HEAD, tensor_parallel_size=2) as engine:
        replies = list(map(Reply.join, start_together(engine, map(golden.request_of, cases))))
    assert [each.token_ids for each in replies] == [case["output_ids"] for case in cases]
    assert sum(each.passes for each in replies) < 0.6 * sum(len(c["output_ids"]) for c in cases)


def test_an_adapter_a_draft_model_and_loras_work_with_uneven_shares(tmp_path):
    sizes = {"intermediate_size": 83, "num_key_value_heads": 1, "vocab_size": 259}
    model = tiny.write_checkpoint(tmp_path / "model", attention_bias=True, mlp_bias=True, **sizes)
    folders, merged = write_three(tmp_path, model)
    adapter, merged[None] = tiny.write_adapter(tmp_path, model), tiny.load_oracle(model)
    expected = [tiny.oracle_greedy(each, IDS, 20) for each in merged.values()]
    requests = [{"prompt": IDS, "max_tokens": 20, "lora": name, "width": 6} for name in merged]
    for drafting in ({"adapter": adapter}, {"drafter": model}):
        with Engine.load(model, tensor_parallel_size=2, lora_modules=folders, **drafting) as engine:
            for _ in range(2):  # and from cached prefixes
                replies = list(map(Reply.join, start_together(engine, requests)))
                assert [each.token_ids for each in replies] == expected
        assert not ranks_of(os.getpid())
    assert replies[-1].passes < 10


@pytest.mark.parametrize("layout", ["gptq", "fp8 blocks"])
@pytest.mark.slow
def test_a_quantised_checkpoint_is_divided_as_it_is_stored(tmp_path, tiny_model, layout):
    quantised, plain = write_quantised(tiny_model, tmp_path, layout)
    runtime = TorchRuntime(prepare_bundle(quantised), LIMITS._replace(ranks=2), Device())
    with closing(runtime.group):
        logits = runtime.run(batch_of(text_pass(0, IDS)))
    np.testing.assert_allclose(logits, tiny.oracle_logits(tiny.load_oracle(plain), IDS), atol=1e-3)


@pytest.mark.slow
def test_fp8_weights_and_an_fp8_cache_are_gated_and_run_on_the_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr("remask.loading.fp8.gate.LEAST_FP8_AGREEMENT", 0.5)
    monkeypatch.setattr("remask.loading.fp8.gate._AIM", 0.5)
    monkeypatch.setattr("remask.loading.fp8.gate._ANSWER_TOKENS", 6)
    model = tiny.write_checkpoint(tmp_path, spread=0.05)
    setup = choose(model, tensor_parallel_size=2, precision="fp8", kv_cache_dtype="fp8")
    assert setup.runtime.limits.fp8_cache
    assert (setup.cache_scales[:, :2] < 1).all()  # of both ranks' KV heads
    with closing(setup.runtime.group):
        found = setup.runtime.run(batch_of(text_pass(0, IDS))).float().numpy()
    expected = tiny.oracle_logits(tiny.load_oracle(model), IDS)
    assert 0.005 < np.std(found - expected) / np.std(expected) < 0.1


def test_a_size_that_does_not_divide_the_model_is_refused(tiny_model):
    with pytest.raises(SettingError, match=r"divide the model's 6 heads\. These sizes do: 1, 2, 6"):
        Engine.load(tiny_model, tensor_parallel_size=4)
    with pytest.raises(SettingError, match="is 3, which doesn't divide the model's 2 KV heads"):
        Engine.load(tiny_model, tensor_parallel_size=3)
    with pytest.raises(SettingError, match="tensor parallelism needs the torch runtime"):
        Engine.load(tiny_model, tensor_parallel_size=2, runtime="native")


def test_gpus_form_groups_and_tensorrt_is_left_out(gpus, tiny_model, monkeypatch, caplog):  # noqa: F811
    config = EngineConfig(tiny_model, tensor_parallel_size=2, precision="bf16", enforce_eager=True)
    with pytest.raises(SettingError, match="is 2, but the number of GPUs is 1"):
        choices_for(config)
    gpus += (H100._replace(number=number) for number in range(1, 5))
    monkeypatch.setattr("remask.loading.selection._tried", lambda setup, choices: setup)
    with caplog.at_level(logging.INFO):
        launch = plan_here(config)
    assert (launch.gpus, launch.config.tensor_parallel_size) == ([0, 2], 2)
    assert "TensorRT is left out: tensor parallelism needs the torch runtime" in caplog.text


def test_doctor_says_how_many_gpus_a_model_needs(tmp_path, monkeypatch):
    model = tiny.write_checkpoint(tmp_path)
    assert preflight.verdict_on(str(model), None, None)["GPUs"].startswith("1 of 80 GB")
    monkeypatch.setattr(preflight, "gpu_reserve", lambda a: 0)
    monkeypatch.setattr(preflight, "_H100_BYTES", 70_000)
    assert preflight.verdict_on(str(model), None, None)["GPUs"].startswith("2 of 80 GB")


@pytest.mark.parametrize(
    ("sent", "cause"), [(signal.SIGKILL, "rank 1 ended"), (signal.SIGSTOP, "gave no answer")]
)
@pytest.mark.slow
def test_an_engine_whose_rank_dies_or_hangs_fails_its_requests(
    tiny_model, monkeypatch, sent, cause
):
    with Engine.load(tiny_model, tensor_parallel_size=2) as engine:
        next(stream := engine.stream(**LONG))
        monkeypatch.setattr(ranks, "HANG_SECONDS", 3)
        (other,) = ranks_of(os.getpid())
        other.send_signal(sent)
        with pytest.raises(Unavailable, match=cause):
            list(stream)
        assert is_gone(other)


@pytest.mark.slow
def test_a_server_restarts_its_ranks_when_one_is_killed(tmp_path, tiny_model):
    def answer():
        with suppress(RemaskError), Client(server.url("grpc")) as client:
            return client.generate(IDS, max_tokens=8, timeout=20).token_ids

    with serving(tmp_path, tiny_model, "--tensor-parallel-size=2") as server:
        expected, before = answer(), server.children()
        with Client(server.url("grpc")) as client:
            next(stream := client.stream(**LONG))
            ranks_of(server.process.pid)[0].kill()
            with pytest.raises(Unavailable):
                list(stream)
        wait_until(answer, 120)
        assert answer() == expected
        assert all(map(is_gone, before))
        (idle,) = ranks_of(server.process.pid)
        idle.kill()
        wait_until(lambda: server.output().count("Triton is back") == 2, 120)
        assert answer() == expected
