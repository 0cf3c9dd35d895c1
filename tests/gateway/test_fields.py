"""Fields as other servers' clients spell them, and replies in OpenAI's exact shape."""

import asyncio

import pytest
from pydantic import ValidationError

from remask.gateway import middleware
from remask.gateway.endpoints import ENDPOINTS
from remask.serving.access import Sites
from remask.text import encoder
from remask_client import InvalidRequest, Unavailable, Update, wire
from tests.gateway.calls import CHAT, FRANCE, events
from tests.gateway.scripted import Scripted, in_process

TEXT = "/v1/completions"
DONE = Update(text="Hi", finish_reason="stop")
SCHEMA = {"type": "object", "properties": {"n": {"const": 7}}}


def request_for(path=CHAT, **body):
    gateway = Scripted(DONE)
    response = gateway.post(path, json=({"messages": FRANCE} if path == CHAT else {}) | body)
    assert response.status_code == 200, response.text
    return gateway.requests[0]


def function(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("form", "schema"),
    [
        ({"type": "json_object", "schema": SCHEMA}, SCHEMA),
        ({"type": "json_schema", "json_schema": SCHEMA}, SCHEMA),
        ({"type": "json_schema", "json_schema": {"type": "integer"}}, {"type": "integer"}),
        ({"type": "json_schema", "json_schema": {"name": "a"}}, {"type": "object"}),
        (
            {"type": "json_schema", "json_schema": {"schema": SCHEMA, "description": "A count."}},
            SCHEMA | {"description": "A count."},
        ),
    ],
)
def test_no_schema_is_dropped(form, schema):
    assert request_for(response_format=form).json_schema == schema


def test_whole_floats_are_integers_and_minus_one_is_no_seed():
    request = request_for(max_tokens=3.0, top_k=5.0, seed=-1)
    assert (request.max_tokens, request.top_k, request.seed) == (3, 5, None)


def test_llama_servers_limits_on_the_answer():
    for path, body in [(CHAT, {}), (TEXT, {"prompt": "a"})]:
        assert request_for(path, n_predict=2, **body).max_tokens == 2
        assert request_for(path, max_tokens=-1, **body).open_ended
        assert request_for(path, n_predict=-1, **body).open_ended


def test_no_field_is_dropped_in_silence():
    def reply(**fields):
        return Scripted(DONE).post(CHAT, json={"messages": FRANCE} | fields).json()

    assert reply(prompt_logprobs=0)["error"]["param"] == "prompt_logprobs"
    assert reply(max_output_tokens=2, top_a=1)["warning"].endswith("max_output_tokens, top_a")
    neutral = {"store": True, "mirostat": 0, "top_a": None, "repeat_penalty": 1.1}
    assert reply(prompt_logprobs=False, **neutral)["warning"] is None


def test_allowed_tools_narrow_the_choice():
    choice = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "required", "tools": [function("b")]},
    }
    request = request_for(tools=[function("a"), function("b")], tool_choice=choice)
    assert [tool["function"]["name"] for tool in request.callable_tools] == ["b"]
    assert len(request.tools) == 2
    assert request.tool_choice == "required"
    body = {"messages": FRANCE, "tools": [function("a")], "tool_choice": choice}
    assert Scripted(DONE).post(CHAT, json=body).json()["error"]["param"] == "tool_choice"


def test_everything_in_the_history_reaches_the_model():
    messages = [
        {"role": "user", "content": [{"type": "text", "text": text} for text in ("12", "34")]},
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never."}]},
        {"role": "assistant", "function_call": {"name": "tide", "arguments": "{}"}},
    ]
    read = request_for(messages=messages).messages
    assert [message["content"] for message in read] == ["12\n34", "No.", "Never.", ""]
    assert read[3]["tool_calls"][0]["function"] == {"name": "tide", "arguments": "{}"}


@pytest.mark.parametrize("path", ENDPOINTS)
def test_a_long_list_is_refused_at_its_first_wrong_item(path):
    body = ENDPOINTS[path].body
    names = body.model_fields.keys() - getattr(body, "refused", {}).keys()
    for wrong in ([1.5] * 1000, dict.fromkeys(map(str, range(1000)), 1.5)):
        with pytest.raises(ValidationError) as refusal:
            body.model_validate(dict.fromkeys(names, wrong))
        assert refusal.value.error_count() < 200


def test_a_body_of_countless_objects_is_refused_unread():
    assert Scripted().post(CHAT, json={"messages": [{}] * 2**18}).status_code == 413


def test_a_body_that_stops_arriving_is_dropped(monkeypatch):
    monkeypatch.setattr(middleware, "_SILENCE_SECONDS", 0.01)
    sent = asyncio.Queue()
    scope = {"type": "http", "path": CHAT, "headers": [], "server": ("127.0.0.1", 80)}
    guard = middleware.Guard(None, [], lambda _: asyncio.sleep(0, 100), Sites(), "")
    asyncio.run(guard(scope, asyncio.Event().wait, sent.put))
    assert sent.get_nowait()["status"] == 408


def test_an_empty_suffix_is_an_infill():
    assert request_for(TEXT, prompt="a", suffix="").task == "fim"
    assert request_for(TEXT, prompt="a").task is None


def test_replies_have_openais_null_keys():
    gateway, body = Scripted(DONE), {"messages": FRANCE}
    assert gateway.post(CHAT, json=body).json()["choices"][0]["message"]["refusal"] is None
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    assert [each["usage"] is None for each in events(gateway.post(CHAT, json=body))] == [1, 1, 0]
    body["stream_options"]["continuous_usage_stats"] = True
    assert all(each["usage"] for each in events(gateway.post(CHAT, json=body)))


def test_logprobs_follow_a_character_of_several_tokens():
    update = Update(
        text="é!",
        token_ids=[1, 2, 3],
        logprobs=[-1.0, -2.0, -3.0],
        top_logprobs=[[(3, -0.5)]] * 2 + [[(3, -3.0)]],
        token_bytes={1: b"\xc3", 2: b"\xa9", 3: b"!"},
        finish_reason="stop",
    )
    reply = Scripted(update).post(TEXT, json={"prompt": "caf", "logprobs": 1}).json()
    found = reply["choices"][0]["logprobs"]
    assert found["tokens"] == ["bytes:\\xc3", "bytes:\\xa9", "!"]
    assert found["text_offset"] == [3, 3, 4]
    assert found["top_logprobs"][0] == {"!": -0.5, "bytes:\\xc3": -1.0}


def test_the_fields_of_tritons_other_backends():
    values = {"text_input": "Hi", "id": "trip-7", "bad_words": "", "stop_words": "."}
    values |= {"sampling_parameters": '{"max_tokens": 2}', "exclude_input_in_output": True}
    request, _ = wire.decode_request(values, can_chat=True)
    assert (request.request_id, request.stop, request.max_tokens) == ("trip-7", (".",), 2)
    with pytest.raises(InvalidRequest, match="bad_words"):
        wire.decode_request(values | {"bad_words": "darn"}, can_chat=True)


def test_another_models_response_is_named():
    with pytest.raises(Unavailable, match="not Remask's"):
        wire.decode_update({"text_output": "Hi"})


def test_an_infills_tokens_stand_at_their_offsets(api):
    prompt = "def add(a, b):\n    ret"
    body = {"prompt": prompt, "logprobs": 0, "max_tokens": 4}
    (choice,) = api.post("/v1/fim/completions", json=body).json()["choices"]
    found, whole = choice["logprobs"], prompt + choice["text"]
    assert found["text_offset"][0] < len(prompt)
    assert all(map(whole.startswith, found["tokens"], found["text_offset"]))


def test_a_large_request_that_is_refused_is_sent_once_whatever_n():
    refusing = Scripted(InvalidRequest("too long"))
    assert refusing.post(TEXT, json={"prompt": [1] * 50_000, "n": 32}).status_code == 400
    assert len(refusing.requests) == 1

    gateway, prediction = Scripted(DONE), {"content": "x" * 2**21}
    body = {"prompt": ["a", "b"], "n": 4, "seed": 5, "prediction": prediction}
    assert len(gateway.post(TEXT, json=body).json()["choices"]) == 8
    sent = sorted((each.prompt, each.seed, len(each.prediction)) for each in gateway.requests)
    assert sent == [(prompt, seed, 2**18) for prompt in "ab" for seed in range(5, 9)]


@pytest.mark.parametrize(
    "fields",
    [{"guided_regex": "ye[s]"}, {"guided_choice": ["yes"]}, {"extra_body": {"choices": ["yes"]}}],
)
def test_the_other_names_of_a_constraint_are_taken(engine, fields):
    body = {"messages": [{"role": "user", "content": "Hi!"}], "max_tokens": 8, **fields}
    reply = in_process(engine).post(CHAT, json=body).json()
    assert reply["choices"][0]["message"]["content"] == "yes"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"regex": "a?" * 5000}, "regex"),
        ({"strategy": "fastest"}, "strategy"),
        ({"prediction": {"content": 7}}, "prediction"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs"),
        (
            {"regex": "a", "tools": [{"function": {"name": "f", "parameters": {"type": 1}}}]},
            "tools",
        ),
    ],
)
def test_an_error_names_its_field_again_when_it_is_cached(engine, fields, param):
    http, body = in_process(engine), {"messages": [{"role": "user", "content": "Hi!"}], **fields}
    assert [http.post(CHAT, json=body).json()["error"]["param"] for _ in "12"] == [param] * 2


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "Hi!"}], "regex": "[a-z]{6}"}),
        (TEXT, {"prompt": "Hi!", "stop": "zz"}),
        (TEXT, {"prompt": "Hi!", "suffix": "Bye"}),
    ],
)
def test_all_choices_share_one_tokenization_and_nothing_else(engine, monkeypatch, path, body):
    http, encoded, encode = in_process(engine), [], encoder._encode
    monkeypatch.setattr(encoder, "_encode", lambda *a, **k: encoded.append(a[1]) or encode(*a, **k))

    def answers(**more):
        encoded.clear()
        reply = http.post(path, json=body | {"max_tokens": 8, "temperature": 2} | more).json()
        texts = [each.get("message") or each["text"] for each in reply["choices"]]
        return texts, sum("Hi!" in text for text in encoded)

    alone = [answers(seed=seed) for seed in range(4)]
    together, count = answers(seed=0, n=4)
    assert together == [texts[0] for texts, _ in alone]
    assert count == alone[0][1] > 0


def test_an_infill_says_whether_its_input_was_cut(probed):
    http = in_process(probed(max_context=256)[0])
    for prefix, is_cut in (("a\n", False), ("a\n" * 400, True)):
        body = {"input_prefix": prefix, "n_predict": 1}
        assert http.post("/infill", json=body).json()["truncated"] is is_cut
