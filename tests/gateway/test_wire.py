"""The requests that editors and other clients really send, and the ones that must be refused."""

import json
import socket

import pytest

from tests.gateway.calls import CHAT, EDIT, ENDLESS, FRANCE, REGION, events, joined, user
from tests.servers import wait_until

ORIGINAL = "def f():\n    a = 1\n    return a\n\n\ndef g():\n    pass"
UPDATE = "def f():\n    a = 1\n    a += 1\n    return a\n\n// ... existing code ..."
MERGED = ORIGINAL.replace("    return", "    a += 1\n    return")


@pytest.mark.parametrize(
    "prompt", ["import os\n\nprint(os.", "<|file_sep|>empty.py\n<|fim_prefix|>"]
)
def test_continues_autocomplete(api, prompt):
    body = {"model": "mercury-coder", "prompt": prompt, "suffix": "<|endoftext|>", "stream": True}
    body |= {"max_tokens": 16, "stop": ["\n\n", "\n \n", "```", "/src/", "#- coding", "<|x|>"]}
    chunks = events(api.post("/v1/completions", json=body, headers={"Accept": "application/json"}))
    assert all("text" in chunk["choices"][0] for chunk in chunks)
    assert chunks[-1]["choices"][0]["finish_reason"]
    assert not any(mark in joined(chunks) for mark in ("<|", "```", "\n\n"))


def test_zeds_and_continues_next_edit(api):
    zed = {"model": "mercury-coder", "messages": user(EDIT), "stream": False, "stop": []}
    zed |= {"tools": [], "tool_choice": None, "max_completion_tokens": None, "temperature": None}
    reply = api.post("/v1/edit/completions", json=zed).json()
    assert reply.keys() >= {"id", "object", "created", "model", "usage"}
    text = reply["choices"][0]["message"]["content"]
    assert text.startswith(f"```\n{REGION}")
    messages = [{"role": "system", "content": "Predict."}, *user(EDIT + "<|!@#IS_NEXT_EDIT!@#|>")]
    body = {"model": "mercury-coder", "messages": messages, "stream": True, "nextEdit": True}
    assert joined(events(api.post("/v1/edit/completions", json=body))) == text


def test_apply_in_mercurys_form_and_continues(api):
    tagged = (
        f"<|original_code|>\n{ORIGINAL}\n<|/original_code|>\n\n"
        f"<|update_snippet|>\n{UPDATE}\n<|/update_snippet|><|!@#IS_APPLY!@#|>"
    )
    reply = api.post("/v1/apply/completions", json={"messages": user(tagged)}).json()
    assert reply["choices"][0]["message"]["content"] == MERGED
    labelled = f"ORIGINAL CODE:\n```\n{ORIGINAL}\n```\n\nSUGGESTED EDIT:\n```\n{UPDATE}\n```\n\nGo."
    body = {"messages": [*user(labelled), {"role": "assistant", "content": "Sure!\n```\n"}]}
    assert joined(events(api.post("/v1/apply/completions", json=body | {"stream": True}))) == MERGED


def test_the_liberties_that_clients_take(api):
    parts = [{"type": "text", "text": FRANCE[0]["content"]}]
    body = {
        "messages": [
            {"role": "developer", "content": []},
            {"role": "user", "content": parts, "name": "me"},
            {"role": "assistant", "content": "The capital of France is"},
        ],
        **dict.fromkeys(["tools", "n", "top_p", "response_format", "logit_bias", "user"]),
        **{"stop": ".", "seed": -1, "max_tokens": 1, "max_completion_tokens": 9, "store": False},
        **{"tool_choice": "auto", "stream_options": {}, "reasoning_effort": "minimal"},
        "extra_body": {"strategy": "autoregressive"},
        "temperature": 0,
    }
    reply = api.post(CHAT, content=json.dumps(body)).json()
    assert reply["choices"][0]["message"]["content"] == " Paris"
    assert reply["usage"]["passes"] == 2


def test_max_tokens_beyond_the_context_is_lowered_with_a_warning(api):
    reply = api.post(CHAT, json={"messages": FRANCE, "max_tokens": 50000, "stop": " "}).json()
    assert "lowered from 50000" in reply["warning"]


def test_chinese_and_emoji_are_never_split(api):
    body = {
        "messages": FRANCE,
        "regex": "(你好|您好)(🙂|😀)(世界|地球)[。!]",
        "stream": True,
        "seed": 1,
    }
    text = joined(events(api.post(CHAT, json=body)))
    assert len(text) == 6
    *frames, _ = events(api.post(CHAT, json=body | {"diffusing": True}))
    assert "\ufffd" not in joined(frames)
    assert joined(frames[-1:]) == text
    echo = {"prompt": "你好🙂世界 " * 6 + "你好", "temperature": 0, "stop": "世界", "stream": True}
    assert joined(events(api.post("/v1/completions", json=echo))) == "🙂"


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_ends_the_work(server, stream):
    body = json.dumps(ENDLESS | {"stream": stream, "n": 2})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.addresses.gateway)) as connection:
        connection.sendall((head + body).encode())
        wait_until(lambda: server.in_flight() == 2)
    wait_until(lambda: server.in_flight() == 0, 10)


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": user([{"type": "image_url"}])}, "messages"),
        ({"temperature": 3}, "temperature"),
        ({"top_p": float("nan")}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 33}, "n"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"diffusing": True}, "diffusing"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort"),
        ({"logit_bias": {"one": 1}}, "logit_bias"),
        ({"bad_words": ["Paris"]}, "bad_words"),
        ({"best_of": 3}, "best_of"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"structured_outputs": {"grammar": "root ::= x"}}, "structured_outputs"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"regex": "(", "stream": True}, "regex"),
        ({"tools": [{"type": "web"}]}, "tools"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_field_is_a_400_that_names_it(api, change, param):
    response = api.post(CHAT, content=json.dumps({"messages": FRANCE} | change))
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 10**5], ids=lambda b: b[:3])
def test_a_body_that_is_no_object_is_a_400(api, body):
    assert api.post(CHAT, content=body).json()["error"]["type"] == "invalid_request_error"
