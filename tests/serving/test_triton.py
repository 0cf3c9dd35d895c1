"""The server as stock tools see it."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
import urllib3
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from remask_client import wire
from tests.servers import wait_until

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
ENDLESS = {"text_input": "1, 2, 3, 4, 5,", "raw": True, "max_tokens": 2000}


def post(server, route, body):
    return urllib3.request("POST", f"{server.url('http')}/v2/models/{route}", json=body, timeout=99)


def inputs(api, **arrays):
    tensors = []
    for name, array in arrays.items():
        tensors.append(api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        tensors[-1].set_data_from_numpy(array)
    return tensors


def text(data):
    return np.array([data], object)


def connect(server, protocol):
    api = getattr(tritonclient, protocol)
    return api, api.InferenceServerClient(server.url(protocol).partition("//")[2])


@pytest.mark.parametrize("model", [wire.STREAMING_MODEL, wire.UNARY_MODEL])
def test_generate(server, model):
    reply = post(server, f"{model}/generate", {"text_input": QUESTION}).json()
    assert (reply["text_output"], reply["finish_reason"]) == (ANSWER, "stop")


@pytest.mark.parametrize("model", [wire.STREAMING_MODEL, wire.UNARY_MODEL])
def test_the_configs_declare_the_tensors_that_the_code_uses(server, model):
    metadata = urllib3.request("GET", f"{server.url('http')}/v2/models/{model}").json()
    for side, table in (("inputs", wire.INPUTS), ("outputs", wire.OUTPUTS)):
        assert {t["name"]: (t["datatype"], t["shape"] == [-1]) for t in metadata[side]} == table


@pytest.mark.parametrize("model", [wire.STREAMING_MODEL, wire.UNARY_MODEL])
def test_user_and_priority_reach_the_model(server, model):
    """Triton has a `priority` of its own, which must not take the input's place."""
    body = {"text_input": QUESTION, "parameters": {"user": "alice", "priority": -1}}
    assert post(server, f"{model}/generate", body).json()["text_output"] == ANSWER
    refused = post(server, f"{model}/generate", {"text_input": QUESTION, "user": "x" * 257})
    assert "user must have at most 256 characters" in refused.json()["error"]


def test_generate_stream(server):
    body = {"text_input": QUESTION, "parameters": {"stream": True, "stop": " Paris"}}
    lines = post(server, "generator/generate_stream", body).data.split(b"\n\n")[:-1]
    events = [json.loads(line.removeprefix(b"data:")) for line in lines]
    assert "".join(event["text_output"] for event in events) == "The capital of France is"
    assert [event["finish_reason"] for event in events] == [""] * (len(events) - 1) + ["stop"]
    assert len(events) > 1


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_unary_infer(server, protocol):
    api, client = connect(server, protocol)
    with client:
        tensors = inputs(api, text_input=text(QUESTION), stream=np.array([True]))
        result = client.infer(wire.UNARY_MODEL, tensors, parameters={"max_tokens": 4})
        assert result.as_numpy("text_output")[0] == b"The capital of France"
        with pytest.raises(InferenceServerException, match="not valid UTF-8") as refusal:
            client.infer(wire.UNARY_MODEL, inputs(api, text_input=text(b"caf\xe9")))
        assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_one_grpc_stream_carries_a_bad_request_and_a_good_one(server):
    api, client = connect(server, "grpc")
    responses = queue.Queue()
    with client:
        client.start_stream(lambda result, error: responses.put(error or result))
        for extra in ({"temperature": np.float32([np.nan])}, {"stream": np.array([True])}):
            tensors = inputs(api, text_input=text(QUESTION), **extra)
            client.async_stream_infer(wire.STREAMING_MODEL, tensors)
        assert "invalid_request: temperature" in str(responses.get(timeout=60))
        results = [responses.get(timeout=60)]
        while not results[-1].as_numpy("finish_reason")[0]:
            results.append(responses.get(timeout=60))
    assert b"".join(result.as_numpy("text_output")[0] for result in results).decode() == ANSWER


def test_a_unary_call_does_not_wait_for_another(server):
    slow = ENDLESS | {"max_tokens": 150, "strategy": "autoregressive"}
    with ThreadPoolExecutor(3) as pool:
        long = [pool.submit(post, server, "generator_unary/generate", slow) for _ in range(3)]
        wait_until(lambda: server.in_flight() == 3)
        short = post(server, "generator_unary/generate", {"text_input": QUESTION})
        assert short.json()["text_output"] == ANSWER
        assert not any(call.done() for call in long)
    assert {call.result().json()["completion_tokens"] for call in long} == {150}


def test_an_abandoned_unary_call_cancels_its_work(server):
    api, client = connect(server, "grpc")
    tensors = inputs(api, text_input=text(ENDLESS["text_input"]))
    options = {"raw": True, "max_tokens": 2000, "strategy": "autoregressive"}
    with client:
        call = client.async_infer(
            wire.UNARY_MODEL, tensors, lambda result, error: None, parameters=options
        )
        wait_until(server.in_flight)
        call.cancel()
        wait_until(lambda: not server.in_flight(), 10)


def test_a_crowd_of_unary_calls_each_gets_its_own_answer(server):
    def ask(count):
        body = {"input_ids": [198] * count, "max_tokens": 1}
        return post(server, "generator_unary/generate", body).json()["prompt_tokens"]

    counts = [1 + index % 20 for index in range(200)]
    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(ask, counts)) == counts


@pytest.mark.parametrize("model", [wire.STREAMING_MODEL, wire.UNARY_MODEL])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"max_tokens": 5}, "invalid_request: give exactly one of text_input"),
        ({"text_input": ""}, "invalid_request: the prompt is empty"),
        ({"text_input": "word " * 9000}, "context_length_exceeded: the prompt has 9"),
        ({"text_input": "a", "max_tokens": -1}, "invalid_request: max_tokens"),
        ({"text_input": "a", "max_token": 1}, "did you mean max_tokens"),
        ({"text_input": "a", "max_tokens": "many"}, "integer"),
        ({"messages": "[{"}, "invalid_request: messages is not valid JSON"),
        ({"messages": "[" * 100_000}, "invalid_request: messages is not valid JSON"),
        ({"input_ids": [5, 10**6]}, "outside the vocabulary"),
        ({**ENDLESS, "timeout": 0.05}, "deadline_exceeded"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_is_named_and_the_loop_goes_on(server, model, body, message):
    response = post(server, f"{model}/generate", body)
    assert response.status != 200
    assert message in response.json()["error"]
    assert ".py" not in response.json()["error"]
    assert post(server, f"{model}/generate", {"text_input": "a", "max_tokens": 1}).status == 200
