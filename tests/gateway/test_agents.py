"""The stock SDKs, each through a streamed tool loop on real Triton."""

import asyncio
import json

import agents
import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.gateway.calls import FRANCE, user

QUESTION = "What is the weather in Paris?"
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city."}
RESULT = "Sunny, and 21 degrees."


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.gateway, api_key="none", max_retries=0) as client:
        yield client


def test_openais_chat(client):
    tools = [{"type": "function", "function": WEATHER | {"parameters": SCHEMA, "strict": True}}]

    def turn(messages, **more):
        options = {"model": "remask", "tools": tools, "parallel_tool_calls": False, "seed": 1}
        with client.chat.completions.stream(messages=messages, **options, **more) as stream:
            return stream.get_final_completion().choices[0]

    first = turn(user(QUESTION), tool_choice="required")
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.parsed_arguments) == (
        "tool_calls",
        {"city": "Paris"},
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    history = [*user(QUESTION), first.message.model_dump(), result]
    assert turn(history, tool_choice="none", extra_body={"regex": "[A-Z][a-z]{2}"}).message.content


def test_openais_responses(client):
    tools = [{"type": "function", **WEATHER, "parameters": SCHEMA}]
    options = {"model": "remask", "tools": tools, "temperature": 0, "parallel_tool_calls": False}
    with client.responses.stream(input=QUESTION, tool_choice="required", **options) as stream:
        pieces = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    (call,) = first.output
    assert json.loads("".join(pieces)) == json.loads(call.arguments) == {"city": "Paris"}

    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    options |= {"max_output_tokens": 4, "extra_body": {"tool_choice": "none"}}
    stored = client.responses.create(input=[result], previous_response_id=first.id, **options)
    history = [*user(QUESTION), call, result]
    *_, last = client.responses.create(input=history, stream=True, store=False, **options)
    assert last.response.output_text == stored.output_text != ""
    assert last.response.usage.input_tokens == stored.usage.input_tokens
    assert client.responses.retrieve(stored.id).output_text == stored.output_text
    client.responses.delete(stored.id)
    for gone in (stored.id, last.response.id):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone)


def test_responses_parses_structured_text(client):
    class Answer(BaseModel):
        is_city: bool

    reply = client.responses.parse(
        model="remask", input="Paris?", text_format=Answer, temperature=0
    )
    assert isinstance(reply.output_parsed, Answer)


def test_openais_agents(server):
    asked = []

    @agents.function_tool
    def weather(in_celsius: bool) -> str:
        """The weather in Paris."""
        asked.append(in_celsius)
        return RESULT

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.gateway}/v1", api_key="none") as client:
            settings = agents.ModelSettings(
                tool_choice="weather", parallel_tool_calls=False, temperature=0, max_tokens=60
            )
            agent = agents.Agent(
                name="Forecaster",
                instructions="Answer in one short sentence.",
                model=agents.OpenAIResponsesModel("remask", client),
                model_settings=settings,
                tools=[weather],
            )
            config = agents.RunConfig(tracing_disabled=True)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            return [getattr(e, "name", None) async for e in result.stream_events()], result

    agents.set_tracing_disabled(True)
    names, result = asyncio.run(run())
    assert list(filter(None, names)) == ["tool_called", "tool_output", "message_output_created"]
    assert len(asked) == 1
    assert result.final_output


def test_anthropics_messages(claude):
    options = {"model": "claude-sonnet-4-5", "tools": [WEATHER | {"input_schema": SCHEMA}]}
    options |= {"system": "Be brief.", "messages": user(QUESTION)}
    options["tool_choice"] = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    with claude.messages.stream(max_tokens=60, **options) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Paris"})
    counted = claude.messages.count_tokens(**options).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    options["messages"] += [{"role": "assistant", "content": first.content}, *user([result])]
    options |= {"tool_choice": {"type": "none"}, "extra_body": {"temperature": 0}}
    with claude.messages.stream(max_tokens=4, **options) as stream:
        assert "".join(stream.text_stream) == stream.get_final_message().content[0].text != ""


def test_messages_names_its_stop_sequence_and_its_errors(claude):
    options = {"model": "remask", "max_tokens": 16, "extra_body": {"temperature": 0}}
    reply = claude.messages.create(messages=FRANCE, stop_sequences=["Rome", "aris"], **options)
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "aris")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(messages=user("a b " * 9000), **options)
