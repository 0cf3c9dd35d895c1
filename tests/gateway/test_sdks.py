"""The stock SDKs, against real Triton and the default model."""

import json
from typing import Literal

import inceptionai
import openai
import pydantic
import pytest

from remask.loading.models import DEFAULT_MODEL
from remask_client import Client
from tests.gateway.calls import EDIT, FRANCE, REGION, user

SHORT = {"model": "mercury-2", "max_tokens": 12, "temperature": 0}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"properties": {"city": {"enum": ["Paris", "北京"]}}, "required": ["city"]},
    },
}


@pytest.fixture
def oai(server):
    with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="any", max_retries=0) as client:
        yield client


@pytest.fixture
def mercury(server):
    with inceptionai.Inception(base_url=server.gateway, api_key="any", max_retries=0) as client:
        yield client


@pytest.fixture(params=["oai", "mercury"])
def sdk(request):
    return request.getfixturevalue(request.param)


def test_chat_streamed_and_not(sdk):
    reply = sdk.chat.completions.create(messages=FRANCE, **SHORT)
    assert "Paris" in reply.choices[0].message.content
    assert (reply.model, reply.object) == ("mercury-2", "chat.completion")
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, closing, last = sdk.chat.completions.create(messages=FRANCE, **streamed, **SHORT)
    assert "".join(c.choices[0].delta.content for c in chunks) == reply.choices[0].message.content
    assert closing.choices[0].finish_reason == reply.choices[0].finish_reason
    usage = last.to_dict()["usage"]
    assert (last.choices, usage["total_tokens"]) == ([], reply.usage.total_tokens)
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


def test_tool_calls_streamed_and_not_and_their_results(sdk):
    ask = SHORT | {"tools": [WEATHER], "max_tokens": 60}
    named = {
        "messages": FRANCE,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    }
    choice = sdk.chat.completions.create(**named, **ask).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments)["city"] in ("Paris", "北京")
    chunks = sdk.chat.completions.create(stream=True, **named, **ask)
    pieces = [each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert (pieces[0].index, pieces[0].function.name, pieces[0].id[:5]) == (0, "weather", "call_")
    assert "".join(each.function.arguments for each in pieces) == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 degrees"}
    history = [*FRANCE, choice.message.model_dump(), result]
    after = sdk.chat.completions.create(messages=history, tool_choice="none", **SHORT)
    assert after.choices[0].message.content


def test_json_object(sdk):
    form = {"response_format": {"type": "json_object"}, "max_tokens": 200}
    choice = sdk.chat.completions.create(messages=FRANCE, **SHORT | form).choices[0]
    assert choice.finish_reason == "stop"
    assert isinstance(json.loads(choice.message.content), dict)


def test_openai_parses_into_a_model_and_its_stream_helper_agrees(oai):
    class Answer(pydantic.BaseModel):
        capital: str = pydantic.Field(max_length=20)
        mood: Literal["好🙂", "坏🙁"]

    ask = SHORT | {"messages": FRANCE, "response_format": Answer, "max_tokens": 80}
    parsed = oai.chat.completions.parse(**ask).choices[0].message.parsed
    assert parsed.capital == "Paris"
    with oai.chat.completions.stream(**ask) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed


def test_seeds_choices_and_logprobs(oai):
    ask = SHORT | {"messages": user("Tell a story."), "temperature": 1.2, "seed": 5}
    reply = oai.chat.completions.create(n=3, logprobs=True, top_logprobs=2, **ask)
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 3
    assert oai.chat.completions.create(**ask).choices[0].message.content == texts[0]
    assert reply.usage.completion_tokens == 36
    for choice in reply.choices:
        tokens = choice.logprobs.content
        assert b"".join(bytes(t.bytes) for t in tokens).decode() == choice.message.content
        assert all(t.logprob <= t.top_logprobs[0].logprob + 1e-4 < 1e-3 for t in tokens)
    streamed = ["", "", ""]
    for chunk in oai.chat.completions.create(n=3, stream=True, **ask):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_completions_streamed_and_not(oai):
    ask = SHORT | {"prompt": ["1, 2, 3,", "a, b, c,"], "max_tokens": 4}
    reply = oai.completions.create(logprobs=1, **ask)
    assert reply.choices[0].text.startswith(" 4,")
    assert reply.choices[1].text.startswith(" d,")
    assert "".join(reply.choices[0].logprobs.tokens) == reply.choices[0].text
    chunks = oai.completions.create(stream=True, echo=True, **ask | {"prompt": "1, 2, 3,"})
    assert "".join(c.choices[0].text for c in chunks) == "1, 2, 3," + reply.choices[0].text


def test_openai_lists_models_and_raises_its_own_errors(oai):
    assert [model.id for model in oai.models.list()] == [DEFAULT_MODEL]
    assert oai.models.retrieve(DEFAULT_MODEL).owned_by == "remask"
    with pytest.raises(openai.NotFoundError) as missing:
        oai.chat.completions.create(model="nothing", messages=FRANCE)
    assert missing.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as long:
        oai.chat.completions.create(messages=user("word " * 9000), stream=True, **SHORT)
    assert long.value.code == "context_length_exceeded"
    assert long.value.request_id


def test_mercury_lists_models(mercury):
    models = mercury.models
    for listing in (models.list, models.list_chat, models.list_fim, models.list_edit):
        assert [(m.id, m.context_length) for m in listing().data] == [(DEFAULT_MODEL, 8192)]


def test_mercury_diffuses(mercury):
    ask = SHORT | {"messages": FRANCE}
    *frames, closing = mercury.chat.completions.create(stream=True, diffusing=True, **ask)
    canvases = [frame.choices[0].delta.content for frame in frames]
    progress = [frame.diffusion_meta["diffusion_progress"] for frame in frames]
    assert canvases[-1] == mercury.chat.completions.create(**ask).choices[0].message.content
    assert "░" in canvases[0]
    assert progress == sorted(progress)
    assert 0 < progress[0] <= progress[-2] < progress[-1] == 1
    assert closing.choices[0].delta.content is None


def test_mercury_fills_in_streamed_and_not(mercury):
    ask = {"model": "mercury-edit-2", "max_tokens": 24}
    ask |= {"prompt": "def add(a, b):\n    result = ", "suffix": "\n    return result\n"}
    assert mercury.fim.completions.create(**ask).choices[0].text == "a + b"
    chunks = mercury.fim.completions.create(stream=True, **ask)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "a + b"


def test_mercury_edits_and_grpc_gives_the_same(mercury, server):
    reply = mercury.edit.completions.create(model="mercury-edit-2", messages=user(EDIT))
    text = reply.choices[0].message.content
    assert reply.object == "edit.completion"
    assert text.startswith(f"```\n{REGION}")
    assert text.endswith("\n```")
    with Client(server.url("grpc")) as client:
        assert client.generate(messages=user(EDIT), task="edit").text == text


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_triton_has_the_same_features(server, protocol):
    with Client(server.url(protocol)) as client:
        ask = {"messages": FRANCE, "max_tokens": 60}
        called = client.generate(
            tools=[WEATHER], tool_choice="required", parallel_tool_calls=False, **ask
        )
        assert [call.name for call in called.tool_calls] == ["weather"]
        assert client.generate(choices=["Paris", "Zzz"], **ask).text == "Paris"
        assert client.generate(json_schema={"const": {"好": "🙂"}}, **ask).text == '{"好": "🙂"}'
        assert client.generate(regex=r"\d\d", reasoning_effort="instant", **ask).text.isdigit()
        filled = client.generate("def add(a, b):\n    result = ", suffix="\n    return result\n")
        assert filled.text == "a + b"
        known = client.generate(**ask).text
        assert client.generate(prediction=known, width=32, **ask).tokens_per_pass > 3
