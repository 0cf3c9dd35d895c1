"""The gateway alone, and without Triton: keys, CORS, limits, and several models."""

import sys

import httpx
import pytest

from tests.gateway.calls import CHAT, ENDLESS, FRANCE, events, joined
from tests.servers import free_addresses, serving

ASK = {"messages": FRANCE, "max_tokens": 12, "temperature": 0}
SITE = "http://app.test"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, server):
    models = [f"up={server.url('grpc')}", f"down={free_addresses().url('grpc')}"]
    flags = ["--api-key=one", "--api-key=two", f"--cors-origin={SITE}", "--max-body-mb=0.01"]
    with (
        serving(tmp_path_factory.mktemp("gateway"), *models, *flags, verb="gateway") as gateway,
        httpx.Client(base_url=gateway.gateway, timeout=60, trust_env=False) as client,
    ):
        client.headers["Authorization"] = "Bearer two"
        yield client


def test_each_id_goes_to_its_own_triton(guarded):
    assert "Paris" in guarded.post(CHAT, json=ASK | {"model": "up"}).text
    down = guarded.post(CHAT, json=ASK | {"model": "down"})
    assert (down.status_code, down.headers["retry-after"]) == (503, "1")
    assert [model["id"] for model in guarded.get("/v1/models").json()["data"]] == ["up"]


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer on", "Basic one", b"Bearer \xe9"])
def test_a_wrong_key_is_a_401_but_health_needs_none(guarded, header):
    response = guarded.post(CHAT, json=ASK, headers={"Authorization": header})
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert guarded.get("/health", headers={"Authorization": header}).status_code == 200


def test_only_the_named_origin_may_call(guarded, api):
    def allowed(client, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        return client.options(CHAT, headers=asking).headers.get("access-control-allow-origin")

    assert allowed(guarded, SITE) == SITE
    assert allowed(guarded, "http://other.test") is allowed(api, SITE) is None


def test_a_large_body_is_a_413_with_or_without_its_length(guarded):
    for content in (b" " * 20000, iter([b" " * 1000] * 20)):
        assert guarded.post(CHAT, content=content).status_code == 413


def test_without_triton_the_model_runs_in_process_and_a_full_queue_is_a_429(tmp_path):
    hidden = "import sys, remask.cli; sys.modules['pytriton'] = None; sys.exit(remask.cli.main())"
    flags = ["--max-batch=1", "--max-wait=0"]
    with (
        serving(tmp_path, *flags, command=[sys.executable, "-c", hidden]) as server,
        httpx.Client(base_url=server.gateway, timeout=60, trust_env=False) as client,
    ):
        assert "runs in this process" in server.output()
        assert "Paris" in joined(events(client.post(CHAT, json=ASK | {"stream": True})))
        assert len(client.post(CHAT, json=ASK | {"n": 3}).json()["choices"]) == 3
        with client.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}):
            refused = client.post(CHAT, json=ASK | {"n": 2})
            assert client.get("/health").status_code == 200
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
    assert server.process.returncode == 0
