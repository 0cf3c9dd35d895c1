"""A gateway in front of two replicas: where a conversation goes, and what a freeze costs."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import pytest

from remask.gateway.routing.replicas import Replicas, prefix_keys
from remask_client import Request
from tests.gateway.calls import CHAT, ENDLESS, user
from tests.servers import scrape, serving, wait_until

SCHEMA = {"type": "object", "properties": {"far": {"type": "boolean"}}, "required": ["far"]}
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": SCHEMA}}]
SLACK = 24  # tokens at a prompt's end that the next turn may write differently


@pytest.fixture(scope="module")
def pair(tmp_path_factory, server):
    folder = tmp_path_factory.mktemp("pair")
    flags = ["--served-model-name", "first", "second", "--log-format=json"]
    with serving(folder, *flags) as other:
        models = [f"two={server.url('grpc')},{other.url('grpc')}", f"one={other.url('grpc')}"]
        with (
            serving(folder, *models, verb="gateway") as gateway,
            httpx.Client(base_url=gateway.gateway, timeout=60, trust_env=False) as client,
        ):
            yield SimpleNamespace(other=other, gateway=gateway, client=client)


@pytest.mark.parametrize("model", ["one", "two"])
def test_a_ten_turn_tool_loop_prefills_only_what_is_new(pair, model):
    body = {"model": model, "tools": TOOLS, "tool_choice": "required", "temperature": 0}
    body |= {"messages": user(f"Walk, {model}."), "parallel_tool_calls": False, "max_tokens": 40}
    before = 0
    for turn in range(10):
        reply = pair.client.post(CHAT, json=body).json()
        usage, message = reply["usage"], reply["choices"][0]["message"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= before - SLACK
        assert usage["prompt_tokens"] > before + SLACK
        before, id_ = usage["prompt_tokens"], message["tool_calls"][0]["id"]
        body["messages"] += [message, {"role": "tool", "tool_call_id": id_, "content": f"{turn} m"}]


def test_an_overloaded_replica_gives_up_its_conversation():
    async def check():
        pool = Replicas(["grpc://127.0.0.1:1", "grpc://127.0.0.1:2"])
        holder, other = await pool.live()
        holder.prefixes.add(prefix_keys(Request(prompt="a" * 600)))
        keys = prefix_keys(Request(prompt="a" * 900))
        for in_flight, places, stays in ((3, 8, True), (4, 8, False), (2, 2, False)):
            holder.in_flight, holder.max_batch = in_flight, places
            assert (await pool.ranked(keys))[0] is (holder if stays else other)
        await pool.close()

    asyncio.run(check())


def test_a_server_has_several_names_and_logs_json_from_every_process(pair):
    listed = httpx.get(f"{pair.other.gateway}/v1/models", trust_env=False).json()["data"]
    assert [model["id"] for model in listed] == ["first", "second"]
    pair.client.post("/v1/completions", json={"model": "one", "prompt": "Hi", "max_tokens": 1})
    wait_until(lambda: "code=ok" in pair.other.output())
    lines = list(map(json.loads, pair.other.output().splitlines()))
    assert "remask.serving.generator" in {line["logger"] for line in lines}


def test_a_frozen_replica_is_dropped_with_its_streams(pair):
    processes, body = pair.other.children(), ENDLESS | {"model": "one", "stream": True}
    with pair.client.stream("POST", "/v1/completions", json=body) as stream:
        try:
            for process in processes:
                process.suspend()
            assert b"stopped answering" in stream.read()
            for _ in range(4):
                ask = {"model": "two", "prompt": "Hi", "max_tokens": 1}
                assert pair.client.post("/v1/completions", json=ask).status_code == 200
            ups = [v for k, v in scrape(pair.gateway.gateway).items() if "replica_up" in k]
            assert sorted(ups) == [0, 0, 1]
        finally:
            for process in processes:
                process.resume()
    wait_until(lambda: pair.client.get("/v1/models/one").status_code == 200, 10)
