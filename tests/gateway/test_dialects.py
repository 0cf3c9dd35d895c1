"""The Responses and Messages APIs, checked against their SDKs' own types."""

from typing import Annotated

import anthropic.types
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import Field, TypeAdapter

from remask_client import ToolCall, Unavailable, Update
from tests.gateway.calls import FRANCE, user
from tests.gateway.scripted import Scripted, named_events

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": FRANCE, "max_tokens": 9}}
COUNTS = {"prompt_tokens": 40, "cached_tokens": 32, "completion_tokens": 9}
ANSWER = (
    Update(reasoning="Let me ", **COUNTS),
    Update(reasoning="see.", text="Looking."),
    Update(tool_calls=[ToolCall(0, "ls", '{"path"')]),
    Update(text="\n", tool_calls=[ToolCall(0, "", ': "."}'), ToolCall(1, "fs.cat", "{}")]),
    Update(finish_reason="tool_calls", **COUNTS),
)
HI = Update(text="Hi", finish_reason="stop")
LS = {"type": "function", "name": "ls", "parameters": {"type": "object"}}
FS = {"type": "namespace", "name": "fs", "description": "Files.", "tools": [LS | {"name": "cat"}]}

read_event = TypeAdapter(
    Annotated[ResponseStreamEvent, Field(discriminator="type")]
).validate_python


def test_every_event_of_a_response_is_the_sdks():
    gateway, body = Scripted(*ANSWER), {"input": "Hi", "tools": [LS, FS, {"type": "web_search"}]}
    found = named_events(gateway.post(RESPONSES, json=body | {"stream": True}))
    events = [read_event(each) for each in found]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    streamed = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == streamed.output
    for response in (streamed, Response.model_validate(gateway.post(RESPONSES, json=body).json())):
        thought, _, ls, cat = response.output
        assert (thought.content[0].text, response.output_text.strip()) == (
            "Let me see.",
            "Looking.",
        )
        assert (ls.arguments, cat.namespace, cat.name) == ('{"path": "."}', "fs", "cat")
        assert response.usage.input_tokens_details.cached_tokens == 32
    assert [tool["function"]["name"] for tool in gateway.requests[0].tools] == ["ls", "fs.cat"]


def test_every_event_of_a_message_is_the_sdks():
    gateway = Scripted(*ANSWER)
    found = named_events(gateway.post(MESSAGES, json=BODIES[MESSAGES] | {"stream": True}))
    events = list(map(TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python, found))
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")
    edges = [event.index for event in events[1:-2] if event.type != "content_block_delta"]
    assert edges == [0, 0, 1, 1, 2, 2, 3, 3]
    starts = [each["content_block"] for each in found if each["type"] == "content_block_start"]
    assert not any(block.get(key) for block in starts for key in ("thinking", "text", "input"))
    whole = anthropic.types.Message(**gateway.post(MESSAGES, json=BODIES[MESSAGES]).json())
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (whole.content[2].input, whole.stop_reason) == ({"path": "."}, "tool_use")
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (8, 32)


def test_an_answer_sent_back_is_one_assistants_turn_with_its_reasoning():
    gateway = Scripted(*ANSWER)
    output = gateway.post(RESPONSES, json=BODIES[RESPONSES]).json()["output"]
    message = gateway.post(MESSAGES, json=BODIES[MESSAGES]).json()
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    for items in (output, references):
        gateway.post(RESPONSES, json={"input": items})
    gateway.post(MESSAGES, json={"messages": [message]})
    assert len(gateway.requests) == 5
    for (turn,) in (request.messages for request in gateway.requests[2:]):
        assert (turn["reasoning_content"], turn["content"].strip()) == ("Let me see.", "Looking.")
        assert [call["function"]["name"] for call in turn["tool_calls"]] == ["ls", "fs.cat"]


def test_a_failure_in_a_stream_is_the_dialects_own():
    gateway = Scripted(Update(text="Hi"), Unavailable("gone"))
    failed, error = (
        named_events(gateway.post(path, json=body | {"stream": True}))[-1]
        for path, body in BODIES.items()
    )
    assert read_event(failed).response.error.message == "gone"
    assert anthropic.types.ErrorResponse(**error).error.type == "api_error"


def test_the_store_is_bounded_and_keeps_keys_and_instructions_apart():
    gateway = Scripted(HI, response_store_mb=0.005)

    def ask(key="a", **more):
        return gateway.post(RESPONSES, json={"input": "Hi", **more}, headers={"x-api-key": key})

    follow = {"previous_response_id": ask(instructions="Old.").json()["id"]}
    assert ask(instructions="New.", **follow).status_code == 200
    assert [m["content"] for m in gateway.requests[-1].messages] == ["New.", "Hi", "Hi", "Hi"]
    assert ask("b", **follow).json()["error"]["code"] == "previous_response_not_found"
    newest = [ask().json()["id"] for _ in range(8)][-1]
    assert (ask(**follow).status_code, ask(previous_response_id=newest).status_code) == (400, 200)


def test_what_claude_code_adds_to_a_request():
    gateway = Scripted(HI)
    system = ["x-anthropic-billing-header: cch=1", "You write code."]
    body = {
        "model": "claude-sonnet-4-5",
        "messages": FRANCE,
        "max_tokens": 32000,
        "system": [{"type": "text", "text": text, "cache_control": {}} for text in system],
        "tools": [{"name": "ls", "input_schema": {}}, {"type": "web_search_20250305"}],
        "thinking": {"type": "enabled", "budget_tokens": 4000},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert gateway.post(f"{MESSAGES}?beta=true", json=body).status_code == 200
    (request,) = gateway.requests
    assert (request.messages[0]["content"], len(request.tools)) == ("You write code.", 1)
    assert request.reasoning_effort == "medium"


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        (RESPONSES, {"tools": [LS, {"type": "file_search"}]}, "file_search"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"tools": [LS], "tool_choice": {"type": "web_search"}}, "web_search"),
        (RESPONSES, {"input": user([{"type": "input_image"}])}, "input_image"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].id"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "input[0].call_id"),
        (RESPONSES, {"background": True}, "background"),
        (MESSAGES, {"tools": [{"type": "bash_20250124"}]}, "bash_20250124"),
        (MESSAGES, {"messages": user([{"type": "image"}])}, "image"),
        (MESSAGES, {"messages": user(7)}, "messages[0].content"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice"),
    ],
)
def test_what_is_not_served_is_refused_by_name(path, change, named):
    response = Scripted().post(path, json=BODIES[path] | change)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_every_route_with_a_body_asks_for_the_key():
    gateway = Scripted(HI, api_keys=["right"])
    for path in (RESPONSES, "/tokenize", "/detokenize", "/infill"):
        assert gateway.post(path, json={}).status_code == 401
    refusal = gateway.post(MESSAGES, json={}, headers={"x-api-key": "wrong"})
    assert anthropic.types.ErrorResponse(**refusal.json()).error.type == "authentication_error"
    both = {"x-api-key": "right", "Authorization": "Bearer other"}
    assert gateway.post(MESSAGES, json=BODIES[MESSAGES], headers=both).status_code == 200
