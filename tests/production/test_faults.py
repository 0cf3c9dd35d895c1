"""Faults inside a real Triton, under load."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from remask_client import Client, InternalError, RemaskError, Reply, Unavailable
from tests.gateway.calls import events, joined
from tests.production import faulty
from tests.servers import is_gone, scrape, serving, wait_until

LONG = {"max_tokens": 300, "regex": "[a-z]{999}", "temperature": 0, "strategy": "autoregressive"}


def start_faulty(folder, bundle):
    return serving(folder, bundle.path, "--hang-timeout=4", command=faulty.COMMAND)


@pytest.fixture(scope="module")
def frail(tmp_path_factory, tiny_bundle):
    with start_faulty(tmp_path_factory.mktemp("frail"), tiny_bundle) as server:
        yield server


def post(server, **body):
    return httpx.post(f"{server.gateway}/v1/completions", json=body, timeout=60, trust_env=False)


def is_back(server):
    with suppress(httpx.HTTPError):
        return post(server, prompt=[1], max_tokens=1).status_code == 200


@pytest.mark.parametrize("mark", [faulty.OUT_OF_MEMORY, faulty.NAN])
def test_a_failed_pass_fails_only_its_own_request(frail, mark):
    with Client(frail.url("grpc")) as client:
        expected = client.generate([1], **LONG).text
        streams = [client.stream([1], **LONG) for _ in range(3)]
        firsts = list(map(next, streams))
        before = scrape(frail.url("metrics"))['remask_requests_total{code="internal"}']
        with pytest.raises(InternalError):
            client.generate([mark, 1], request_id=f"bad-{mark}")
        for first, stream in zip(firsts, streams, strict=True):
            assert Reply.join([first, *stream]).text == expected
    assert scrape(frail.url("metrics"))['remask_requests_total{code="internal"}'] == before + 1
    assert f"request=bad-{mark} code=internal" in frail.output()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("stub", "a model's process ended"),
        ("triton", "Triton ended with status -9"),
        (faulty.END_THREAD, "the loop has ended"),
        (faulty.DEVICE_FAULT, "the GPU failed (an illegal memory access)"),
        (faulty.HANG, "no answer in 4 s"),
    ],
)
def test_no_client_hangs_and_the_service_comes_back(frail, fault, cause):
    children, restarts = frail.children(), frail.output().count("Triton is back")
    endless = LONG | {"max_tokens": 990}
    with (
        Client(frail.url("grpc"), timeout=60) as grpc,
        Client(frail.url("http"), timeout=60) as http,
        ThreadPoolExecutor() as pool,
    ):
        direct = [pool.submit(client.generate, [1], **endless) for client in (grpc, http)]
        streamed = pool.submit(post, frail, prompt=[1], stream=True, **endless)
        wait_until(lambda: scrape(frail.url("metrics"))["remask_requests_running"] == 3)
        if fault == "triton":
            children[0].kill()
        elif fault == "stub":
            next(c for c in children if "generator_0_0" in c.cmdline()).kill()
        else:
            with pytest.raises(RemaskError):
                grpc.generate([fault, 1])
        assert all(isinstance(call.exception(), Unavailable) for call in direct)
        assert "service_unavailable" in streamed.result().text
    wait_until(lambda: frail.output().count("Triton is back") > restarts and is_back(frail))
    assert cause in frail.output().rpartition("Restarting Triton")[2]
    assert all(map(is_gone, children))


def test_two_replicas_share_the_load_and_losing_one_fails_only_what_it_had_begun(
    frail, tmp_path, tiny_bundle
):
    with start_faulty(tmp_path, tiny_bundle) as other, ThreadPoolExecutor(8) as pool:
        both = f"tiny={frail.url('grpc')},{other.url('grpc')}"
        with serving(tmp_path, both, verb="gateway") as gateway:
            expected = post(frail, prompt=[1], **LONG).json()["choices"][0]["text"]

            def begin(stream):
                calls = [
                    pool.submit(post, gateway, prompt=[1], stream=stream, **LONG) for _ in "ab"
                ]
                count = 1 + stream
                wait_until(lambda: (frail.in_flight(), other.in_flight()) == (count, count))
                return calls

            whole, streamed = begin(stream=False), begin(stream=True)
            wait_until(
                lambda: scrape(other.url("metrics"))["remask_first_token_seconds_count"] == 2
            )
            other.process.send_signal(signal.SIGSTOP)  # so that it restarts nothing
            other.children()[0].kill()

            assert [call.result().json()["choices"][0]["text"] for call in whole] == [expected] * 2
            lost, kept = sorted(
                (events(c.result()) for c in streamed), key=lambda e: "error" not in e[-1]
            )
            assert lost[-1]["error"]["code"] == "service_unavailable"
            assert joined(kept) == expected
            assert all(is_back(gateway) for _ in range(10))
            other.process.send_signal(signal.SIGCONT)


def test_each_request_goes_to_the_instance_with_the_fewest(tmp_path, tiny_bundle):
    """Two CPU instances stand for two GPUs. Long and short requests arrive in turn."""
    environment = os.environ | {faulty.INSTANCES: "2"}
    arguments = tiny_bundle.path, "--max-batch=3", "--max-wait=0.5"
    with (
        serving(tmp_path, *arguments, command=faulty.COMMAND, env=environment) as server,
        Client(server.url("grpc")) as client,
    ):
        streams = []
        for _ in range(5):
            streams.append(client.stream([1], **LONG | {"max_tokens": 990}))
            next(streams[-1])
            assert client.generate([2], max_tokens=1).completion_tokens == 1
        wait_until(lambda: scrape(server.url("metrics"))["remask_requests_running"] == 5, 3)
        for stream in streams:
            stream.close()


def test_sigterm_completes_the_gateways_streams(tmp_path, tiny_bundle):
    with start_faulty(tmp_path, tiny_bundle) as server, ThreadPoolExecutor() as pool:
        calls = [pool.submit(post, server, prompt=[1], stream=True, **LONG) for _ in range(3)]
        wait_until(lambda: scrape(server.url("metrics"))["remask_requests_running"] == 3)
        server.process.terminate()
        assert [len(joined(events(call.result()))) for call in calls] == [300] * 3
        assert server.process.wait(30) == 0
