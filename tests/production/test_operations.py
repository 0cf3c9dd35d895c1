"""What an operator sees: metrics, logs, closed doors, new replicas, and load tests."""

import asyncio
import re
import socket
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from load_tests.objective import Outcome
from remask.gateway.routing import replicas
from remask.loading.models import DEFAULT_MODEL, DEFAULT_REVISION
from remask_client import Client, Overloaded, Unavailable
from tests.gateway.calls import CHAT, user
from tests.production import faulty
from tests.servers import free_addresses, scrape, serving, wait_until

LOCUSTFILE = Path(__file__).parents[2] / "load_tests" / "locustfile.py"


def test_metrics_add_up_and_logs_have_the_id_but_no_text(server, api):
    wait_until(lambda: not server.in_flight())
    before = scrape(server.url("metrics"))
    body = {"messages": user("Repeat: quetzal"), "max_tokens": 9, "temperature": 0}
    response = api.post(CHAT, json=body, headers={"X-Request-Id": "trace-1"})
    refused = api.post(CHAT, json=body | {"strategy": "quetzal"})
    wait_until(lambda: not server.in_flight())
    after, usage = scrape(server.url("metrics")), response.json()["usage"]
    gains = {name: after[name] - before[name] for name in before}
    for name in ("prompt_tokens", "completion_tokens", "passes"):
        assert gains[f"remask_{name}_total"] == usage[name]
    assert gains["remask_cached_tokens_total"] == usage["prompt_tokens_details"]["cached_tokens"]
    for code in ("ok", "invalid_request"):
        assert gains[f'remask_requests_total{{code="{code}"}}'] == 1
    assert 0 < gains["remask_first_token_seconds_sum"] < gains["remask_request_seconds_sum"]
    (info,) = (name for name in after if name.startswith("remask_model_info"))
    assert all(fact in info for fact in (DEFAULT_MODEL, DEFAULT_REVISION, "fp32"))
    assert scrape(server.gateway)[f'remask_gateway_responses_total{{route="{CHAT}",status="400"}}']
    lines = ["request=trace-1 code=ok", f"request=trace-1 route={CHAT} status=200"]
    lines.append(f"request={refused.headers['x-request-id']} code=invalid_request")
    wait_until(lambda: all(line in server.output() for line in lines))
    assert "quetzal" not in server.output()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_tritons_administration_is_closed(server, protocol):
    address = server.url(protocol).partition("//")[2]
    with getattr(tritonclient, protocol).InferenceServerClient(address) as client:
        calls = [client.get_model_repository_index, client.get_log_settings]
        calls += [client.get_trace_settings, client.get_system_shared_memory_status]
        for call in [*calls, lambda: client.unload_model("generator")]:
            with pytest.raises(InferenceServerException, match="restricted"):
                call()
        assert client.get_model_config("generator")


def test_the_probe_passes_with_a_full_queue_and_fails_with_no_server(tmp_path, tiny_bundle):
    def probe(url):
        return subprocess.run([sys.executable, "-m", "remask_client.probe", url]).returncode

    flags = [tiny_bundle.path, "--max-batch=1", "--max-wait=0", "--no-gateway"]
    with (
        serving(tmp_path, *flags, command=faulty.COMMAND) as server,
        Client(server.url("grpc")) as c,
    ):
        next(stream := c.stream([1], regex="[a-z]{999}", max_tokens=999, width=1))
        assert probe(server.url("grpc")) == 0
        with pytest.raises(Overloaded):
            c.generate([1])
        stream.close()
    assert probe(server.url("grpc")) == 1


def test_a_name_is_looked_up_again(monkeypatch):
    ports = []

    def look_up(*_, **__):
        if not ports:
            raise socket.gaierror
        return [(0, 0, 0, "", ("127.0.0.1", port)) for port in ports]

    async def counts():
        pool, seen = replicas.Replicas(["grpc://triton:8001"]), []
        with pytest.raises(Unavailable):
            await pool.ranked()
        for ports[:] in ([1], [1, 2, 3], [], [2]):
            for _ in range(20):
                found = await pool.ranked()
                await asyncio.sleep(0.01)
            seen.append(len(found))
        await pool.close()
        return seen

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(replicas, "_LOOK_UP_SECONDS", 0)
    assert asyncio.run(counts()) == [1, 3, 3, 1]


def locust(addresses, *flags):
    urls = [f"--{via}-url={addresses.url(via)}" for via in ("grpc", "http")]
    urls.append(f"--host=http://127.0.0.1:{addresses.gateway}")
    command = [sys.executable, "-m", "locust", "-f", LOCUSTFILE, "--headless", "--only-summary"]
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run([*command, *urls, *flags], **merged, text=True, timeout=120)
    assert "Traceback" not in result.stdout
    return result.returncode, result.stdout


def test_locust_loads_every_way_in_and_judges_by_the_objective(tmp_path, tiny_bundle):
    with serving(tmp_path, tiny_bundle.path) as server:
        flags = ["-t8s", "--think=0", "--max-tokens=16", "--exact"]
        status, report = locust(server.addresses, "-u6", "-r6", *flags)
        assert (status, "No objective was given" in report) == (0, True), report
        assert re.search(r"[1-6] unfinished", report)
        rows = {tuple(line.split()[:2]) for line in report.splitlines()}
        assert rows >= {(via, "chat") for via in ("gateway", "grpc", "http")}
        assert all(word in report for word in ("first token", "tokens/s", "json", "fim", "canary"))

        ramp = ["GrpcUser", "--ramp=1,2", "--step-seconds=2", "--think=0", "--max-tokens=9"]
        status, report = locust(server.addresses, *ramp, "--mix=chat", "--refused-share=0")
        assert (status, "meet the objective: 2" in report.rpartition("Aggregated")[2]) == (0, True)
        status, report = locust(server.addresses, "-t2s", "--first-token-ms=1e9", "--think=9")
        assert (status, "Met" in report) == (1, False)
    status, report = locust(free_addresses(), "-t60s")
    assert (status, "doesn't answer" in report) == (1, True)


@pytest.mark.parametrize(
    ("answers", "unfinished", "slowest", "verdict"),
    [
        (40, 6, 200, "Met"),
        (40, 6, 50, "MISSED: first token"),
        (40, 6, None, "No objective"),
        (2, 0, 200, "NOT JUDGED"),
        (40, 64, 200, "NOT JUDGED"),
        (0, 6, None, "MISSED: no answers"),
    ],
)
def test_a_load_is_met_only_with_an_objective_and_enough_answers(
    answers, unfinished, slowest, verdict
):
    outcome = Outcome(answers, 0, 0, unfinished, 100, 9, 9)
    options = Namespace(first_token_ms=slowest, tokens_per_second=None, refused_share=None)
    passes, words = outcome.verdict(options)
    assert (words[: len(verdict)], passes) == (verdict, verdict in ("Met", "No objective"))


def test_n_answers_share_one_prefill_and_the_metrics_show_it(server, api):
    before = scrape(server.url("metrics"))
    messages = [{"role": "user", "content": "Count these: " + "apple pear " * 100}]
    body = {"messages": messages, "n": 4, "max_tokens": 4, "temperature": 1, "seed": 1}
    prompt_tokens = api.post(CHAT, json=body).json()["usage"]["prompt_tokens"]

    def gain(name):
        return scrape(server.url("metrics"))[f"remask_{name}"] - before[f"remask_{name}"]

    wait_until(lambda: gain("prefix_cache_queries_total") == 4 * (prompt_tokens - 1))
    wait_until(lambda: scrape(server.url("metrics"))["remask_kv_cache_pages_used"] == 0)
    assert (
        200 <= gain("prefix_cache_queries_total") - gain("prefix_cache_hits_total") < prompt_tokens
    )
    assert gain("kv_cache_pages_cached") >= 6
    assert gain("preemptions_total") == 0
