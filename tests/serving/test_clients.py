import asyncio
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from remask_client import (
    AsyncClient,
    Client,
    ContextLengthExceeded,
    DeadlineExceeded,
    InvalidRequest,
    Reply,
    Unavailable,
)
from tests.servers import REMASK, free_addresses, wait_until

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 2000, "strategy": "autoregressive"}
REQUESTS = [
    {"messages": FRANCE, "top_logprobs": 2},
    {"prompt": "你好🙂 你好🙂 你好🙂 你", "max_tokens": 20},
    {"prompt": [504], "max_tokens": 1, "logprobs": True, "user": "zoë", "priority": -3},
    {"messages": FRANCE, "stop": ["The"], "stop_ids": [3], "diffusing": True},
    {"prompt": "Once", "max_tokens": 20, "temperature": 0.7, "top_p": 0.9, "seed": 2**63},
]


def test_both_clients_give_what_the_engine_gives(url, default_engine):
    async def ask_all():
        async with AsyncClient(url) as client:
            return await asyncio.gather(*(client.generate(**request) for request in REQUESTS))

    with Client(url) as client, ThreadPoolExecutor(len(REQUESTS)) as pool:
        replies = list(pool.map(lambda request: client.generate(**request), REQUESTS))
    for request, *twins in zip(REQUESTS, replies, asyncio.run(ask_all()), strict=True):
        expected = default_engine.generate(**request)
        for reply in twins:
            for name in ("text", "token_ids", "finish_reason", "prompt_tokens", "canvas"):
                assert getattr(reply, name) == getattr(expected, name)
            assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
            assert [dict(top) for top in reply.top_logprobs] == [
                pytest.approx(dict(top), abs=1e-3) for top in expected.top_logprobs
            ]


@pytest.mark.parametrize("diffusing", [False, True])
def test_a_stream_never_splits_a_character(url, diffusing):
    with Client(url) as client:
        updates = list(client.stream(**REQUESTS[1], width=2, diffusing=diffusing))
        whole = client.generate(**REQUESTS[1])
    assert "🙂" in whole.text
    assert len(updates) > 2
    assert not any("\ufffd" in update.text for update in updates)
    assert Reply.join(updates).text == whole.text


def generate_sync(url, **request):
    with Client(url) as client:
        return client.generate(**request)


def generate_async(url, **request):
    async def ask():
        async with AsyncClient(url) as client:
            return await client.generate(**request)

    return asyncio.run(ask())


both_clients = pytest.mark.parametrize("generate", [generate_sync, generate_async])


@both_clients
def test_errors_are_typed(server, url, generate):
    with pytest.raises(ContextLengthExceeded, match=r"^the prompt has"):
        generate(url, prompt="word " * 9000)
    with pytest.raises(InvalidRequest, match="unknown strategy"):
        generate(url, prompt="a", strategy="magic")
    with pytest.raises(DeadlineExceeded):
        generate(url, **ENDLESS, timeout=0.3)
    wait_until(lambda: not server.in_flight(), 10)


@both_clients
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_an_absent_or_silent_server_is_a_typed_error(protocol, generate):
    with pytest.raises(Unavailable):
        generate(free_addresses().url(protocol), prompt="a")
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(DeadlineExceeded):
        generate(f"{protocol}://127.0.0.1:{silent.getsockname()[1]}", prompt="a", timeout=0.3)


@pytest.mark.parametrize("bad", ["localhost:8001", "ftp://localhost", "grpc://localhost:port"])
def test_a_bad_url_is_refused(bad):
    with pytest.raises(InvalidRequest, match="is not a URL"):
        Client(bad)


def test_closing_a_stream_cancels_its_work(server, url):
    with Client(url) as client:
        stream = client.stream(**ENDLESS)
        next(stream)
        assert server.in_flight() == 1
        stream.close()
        wait_until(lambda: not server.in_flight(), 10)


def test_cancelling_a_task_cancels_its_work(server, url):
    async def abandon():
        async with AsyncClient(url) as client:
            task = asyncio.create_task(client.generate(**ENDLESS))
            await asyncio.to_thread(wait_until, server.in_flight)
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: not server.in_flight(), 10)
            return task

    assert asyncio.run(abandon()).cancelled()


def test_closing_a_client_ends_its_calls_and_it_can_be_used_again(server, url):
    async def close_midway():
        async with AsyncClient(url) as client:
            task = asyncio.create_task(client.generate(**ENDLESS))
            await asyncio.to_thread(wait_until, server.in_flight)
            await client.close()
            with pytest.raises(Unavailable):
                await task
            await asyncio.to_thread(wait_until, lambda: not server.in_flight(), 10)
            return await client.generate("Once", max_tokens=1)

    assert asyncio.run(close_midway()).completion_tokens == 1


def test_a_client_that_closes_just_as_the_headers_arrive(server, monkeypatch):
    client, start = AsyncClient(server.url("http")), aiohttp.ClientResponse.start

    async def start_and_close(*arguments):
        await start(*arguments)
        await client.close()
        await asyncio.sleep(0)

    monkeypatch.setattr(aiohttp.ClientResponse, "start", start_and_close)
    with pytest.raises(Unavailable, match="was closed"):
        asyncio.run(client.generate(**ENDLESS))
    wait_until(lambda: not server.in_flight())


def test_the_command_line_asks_a_server(url):
    command = [REMASK, "generate", FRANCE[0]["content"], "--url", url, "--json"]
    reply = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert reply["text"] == "The capital of France is Paris."
