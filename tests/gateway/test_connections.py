"""Clients that send too much or too little, and a gateway that stops."""

import json
import socket
import threading

import httpx
import pytest

from remask.gateway.app import Settings
from remask.gateway.routing.backends import LocalBackend, TritonBackend
from remask.gateway.routing.models import Catalogue
from remask.gateway.server import GatewayServer
from tests.servers import free_addresses, wait_until

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n"


@pytest.fixture
def gateway(probed):
    engine, runtime = probed()
    down = TritonBackend(free_addresses().url("grpc"))
    with GatewayServer("127.0.0.1", free_addresses().gateway, Settings()) as server:
        server.start(Catalogue({"up": LocalBackend(engine), "down": down}))
        server.engine, server.runtime = engine, runtime
        yield server


def connect(gateway, data):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port), 30)
    connection.sendall(data)
    return connection


def test_headers_have_a_limit_above_ordinary_ones(gateway):
    with httpx.Client(base_url=gateway.url, trust_env=False) as client:
        for size, status in [(60_000, 200), (60_000, 200), (66_000, 431)]:
            assert client.get("/health/live", headers={"Cookie": "a" * size}).status_code == status
        body = json.dumps({"prompt": "a", "max_tokens": 1}) + " " * 500_000
        assert client.post("/v1/completions", content=body).status_code == 200


@pytest.mark.parametrize(("sent", "reply"), [(HEAD, b"HTTP/1.1 408"), (b"", b"")])
def test_headers_that_never_end_lose_their_connection(gateway, monkeypatch, sent, reply):
    monkeypatch.setattr("remask.gateway.server.HEADER_SECONDS", 0.1)
    with connect(gateway, sent) as connection:
        assert connection.recv(12) == reply


def test_a_stray_byte_after_a_reply_does_not_keep_the_connection(gateway, monkeypatch):
    with connect(gateway, b"GET /health/live HTTP/1.1\r\n\r\n") as connection:
        while not connection.recv(999).endswith(b"}"):
            pass
        monkeypatch.setattr("remask.gateway.server.HEADER_SECONDS", 0.1)
        connection.sendall(b"\r\n")
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_half_sent_body_does_not_hold_the_drain(gateway, monkeypatch):
    monkeypatch.setattr("remask.gateway.server._GRACE_SECONDS", 0.1)
    with connect(gateway, HEAD + b"Expect: 100-continue\r\n\r\n") as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 100")
        gateway.finish(lambda: False)
        assert connection.recv(12) == b"HTTP/1.1 503"


def test_a_drain_that_is_cut_short_gives_each_request_an_error(gateway, caplog):
    gateway.runtime.may_run.clear()
    replies, url = [], f"{gateway.url}/v1/completions"
    client = threading.Thread(
        target=lambda: replies.append(httpx.post(url, json={"prompt": "a"}, trust_env=False))
    )
    client.start()
    wait_until(lambda: any(gateway.engine.load_now().values()))
    gateway.finish(lambda: True)
    client.join()
    assert "was stopped" in replies[0].json()["error"]["message"]
    assert not [record for record in caplog.records if record.exc_info]


def test_an_outage_is_told_without_any_address(gateway):
    body = {"model": "down", "prompt": "a"}
    reply = httpx.post(f"{gateway.url}/v1/completions", json=body, trust_env=False)
    assert (reply.status_code, "restarting" in reply.text) == (503, True)
    assert "127.0.0.1" not in reply.text
