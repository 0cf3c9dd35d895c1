"""Keys and web pages, on every port of a real server."""

import asyncio
import os
import ssl
import subprocess

import grpc
import httpx
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from remask.serving.access import tenant_of
from remask_client import AsyncClient, Client, Unauthenticated, wire
from tests.servers import scrape, serving, wait_until

SITE = "https://app.test"
GENERATE = "/v2/models/generator/generate"
ASK = {"text_input": "Hi", "max_tokens": 2}


@pytest.fixture(scope="module")
def locked(tmp_path_factory, tiny_bundle):
    variables = {"REMASK_API_KEYS": "one", "REMASK_API_KEY": "two", "REMASK_MAX_BACH": "4"}
    flags = tiny_bundle.path, f"--cors-origin={SITE}", "--metrics-key=scraper"
    with serving(tmp_path_factory.mktemp("locked"), *flags, env=os.environ | variables) as server:
        yield server
    assert server.process.returncode == 0
    assert "Traceback" not in server.output()


def post(url, body=ASK, key=None, **headers):
    headers |= wire.key_header(key)
    return httpx.post(url, json=body, headers=headers, timeout=60, trust_env=False)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_our_clients_need_a_key_and_send_it(locked, protocol, monkeypatch):
    async def ask(key):
        async with AsyncClient(locked.url(protocol), api_key=key) as client:
            return await client.generate("Hi", max_tokens=2)

    for key in (None, "wrong"):
        with Client(locked.url(protocol), api_key=key) as client, pytest.raises(Unauthenticated):
            client.generate("Hi")
        with pytest.raises(Unauthenticated):
            asyncio.run(ask(key))
    assert asyncio.run(ask("one")).completion_tokens == 2
    monkeypatch.setenv("REMASK_API_KEY", "two")
    with Client(locked.url(protocol)) as client:
        assert client.generate("Hi", max_tokens=2).completion_tokens == 2


@pytest.mark.parametrize("api", [tritonclient.grpc, tritonclient.http])
def test_stock_clients_send_the_key_as_a_header_and_health_needs_none(locked, api):
    text = api.InferInput("text_input", [1], "BYTES")
    text.set_data_from_numpy(np.array(["Hi"], object))
    address = locked.url(api.__name__.rpartition(".")[2]).partition("//")[2]
    with api.InferenceServerClient(address) as client:
        assert client.is_model_ready(wire.UNARY_MODEL)
        with pytest.raises(InferenceServerException, match="send a key"):
            client.infer(wire.UNARY_MODEL, [text])
        options = {"headers": wire.key_header("one"), "parameters": {"max_tokens": 2}}
        assert client.infer(wire.UNARY_MODEL, [text], **options).as_numpy("completion_tokens") == 2


def test_tritons_private_ports_answer_no_one_without_a_key(locked):
    triton = next(child for child in locked.children() if "tritonserver" in child.name())
    flags = dict(word.split("=", 1) for word in triton.cmdline() if "=" in word)
    url = f"http://127.0.0.1:{flags['--http-port']}{GENERATE}"
    assert "restricted" in post(url, key="one").text
    with Client(f"grpc://127.0.0.1:{flags['--grpc-port']}") as c, pytest.raises(Unauthenticated):
        c.generate("Hi")


def test_a_caller_has_the_cache_of_its_key_on_every_port_and_cannot_claim_anothers(locked):
    prompt, claim = "The PIN is 481516. " * 12, {"tenant": tenant_of(b"one"), "max_tokens": 1}
    post(f"{locked.gateway}/v1/completions", {"prompt": prompt, "max_tokens": 1}, "one")
    with Client(locked.url("grpc"), api_key="one") as client:
        assert client.generate(prompt, max_tokens=1).cached_tokens > 100
    with Client(locked.url("grpc"), api_key="two") as client:
        assert client.generate(prompt, **claim).cached_tokens == 0
    prompt = f"Again: {prompt}"
    post(f"{locked.gateway}/v1/completions", {"prompt": prompt, "max_tokens": 1}, "two")
    claim |= {"text_input": prompt, "raw": True, "tenant": tenant_of(b"two")}
    url = f"{locked.url('http')}/v2/models/{wire.UNARY_MODEL}/generate"
    assert post(url, claim, "two").json()["cached_tokens"] > 100
    assert post(url, claim, "one").json()["cached_tokens"] == 0


def test_one_key_of_several_cannot_read_the_metrics_but_the_gateway_can(locked):
    refusal = post(locked.url("http") + GENERATE, {"query": "metrics"}, "one")
    assert "one key can't read them" in refusal.text
    page = httpx.get(
        f"{locked.gateway}/metrics", headers=wire.key_header("scraper"), trust_env=False
    )
    assert "remask_cached_tokens_total" in page.text


def test_only_an_allowed_page_may_call_tritons_http_port(locked):
    url = locked.url("http") + GENERATE
    for headers in ({"Origin": "https://other.test"}, {"Origin": "null"}, {"Host": "other.test"}):
        refusal = post(url, key="one", **headers)
        assert (refusal.status_code, "--cors-origin" in refusal.text) == (403, True)
    allowed = post(url, key="one", Origin=SITE)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, SITE)


def test_closing_a_relayed_stream_cancels_it(locked):
    name = 'remask_requests_total{code="cancelled"}'
    for count, protocol in enumerate(
        ["grpc", "http"], int(scrape(locked.url("metrics"))[name]) + 1
    ):
        with Client(locked.url(protocol), api_key="one") as client:
            next(stream := client.stream([1], regex="[a-z]{999}", max_tokens=999, width=1))
            stream.close()
        wait_until(lambda count=count: scrape(locked.url("metrics"))[name] == count, 10)


def test_the_banner_shows_the_header_and_the_log_a_misspelt_variable(locked):
    curls = [line for line in locked.output().splitlines() if "curl" in line]
    assert [line.count("Authorization: Bearer $REMASK_API_KEY") for line in curls] == [1, 1]
    assert "REMASK_MAX_BACH is ignored" in locked.output()


def test_a_certificate_puts_every_port_on_tls(tmp_path, tiny_bundle, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *more], check=True, capture_output=True)
    trusting = grpc.ssl_channel_credentials(cert.read_bytes())  # gRPC reads its variable only once
    monkeypatch.setattr(grpc, "ssl_channel_credentials", lambda: trusting)
    flags = f"--ssl-certfile={cert}", f"--ssl-keyfile={key}"
    with serving(tmp_path, tiny_bundle.path, *flags) as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        for url in (server.url(protocol, is_secure=True) for protocol in ("grpc", "http")):
            assert url in server.output()
            with Client(url) as client:
                assert client.generate("Hi", max_tokens=2).completion_tokens == 2
        health = f"{server.gateway.replace('http', 'https')}/health"
        trust = ssl.create_default_context(cafile=cert)
        assert httpx.get(health, verify=trust, trust_env=False).status_code == 200
