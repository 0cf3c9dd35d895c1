"""Long conversations of agents: what they replay, their tools, and how they learn of limits."""

import asyncio
import json
import re

import anthropic.types
import pytest

from remask.gateway.apis import handler
from remask.gateway.apis.lark_regex import lark_to_regex
from remask_client import ToolCall, Update
from tests.gateway.calls import CHAT, user
from tests.gateway.scripted import Scripted, in_process, named_events
from tests.gateway.test_dialects import HI, LS, MESSAGES, RESPONSES, read_event
from tests.tasks.templates import FORMATS, NotAllowedError, model_with, reply_to

PATCH = """start: "Begin" LF hunk+ "End" LF?  // a comment
hunk: "Add: " /(.+)/ LF line+ -> add
    | "Delete: " NAME [" now"i] LF
line: ("+" | "-") /(.*)/ LF
NAME: ("a".."z")~1..3
%import common.LF
"""
FORM = {"type": "grammar", "syntax": "lark", "definition": PATCH}
CUSTOM = {"type": "custom", "name": "patch", "format": FORM}
WRITTEN = 'Begin\nAdd: a.py\n+print("é\\n🙂")\nDelete: b NOW\nEnd'


def said(content):
    return [{"role": "assistant", "content": content}]


def sent(path, history, **more):
    """The request for this history and one more question, and the reply."""
    gateway, key = Scripted(HI), "input" if path == RESPONSES else "messages"
    response = gateway.post(path, content=json.dumps({key: [*history, *user("And?")], **more}))
    assert response.status_code == 200, response.text
    return gateway.requests[0], response.json()


@pytest.fixture
def small(probed):
    """A gateway on the tiny model, with a short context."""
    return in_process(probed(max_context=128)[0])


@pytest.mark.parametrize(
    ("path", "history", "kind"),
    [
        (CHAT, user([{"type": "image_url", "image_url": {"url": "DATA"}}]), "image_url"),
        (CHAT, [{"role": "tool", "content": [{"type": "file", "file": {"id": "DATA"}}]}], "file"),
        (MESSAGES, user([{"type": "document", "source": {"data": "DATA"}}]), "document"),
        (MESSAGES, said([{"type": "server_tool_use", "id": "DATA"}]), "server_tool_use"),
        (
            MESSAGES,
            user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}]),
            "image",
        ),
        (RESPONSES, [{"type": "compaction", "encrypted_content": "DATA"}], "compaction"),
        (RESPONSES, [{"type": "web_search_call", "id": "DATA"}], "web_search_call"),
        (RESPONSES, [{"id": f"msg_{'0' * 33}"}], "item_reference"),
    ],
)
def test_what_the_model_cant_read_becomes_a_note(path, history, kind):
    request, reply = sent(path, history)
    assert request.messages[0]["content"] == f"[Left out, because you can't read it: {kind}]"
    assert reply["warning"].endswith(kind)


@pytest.mark.parametrize(
    ("path", "part", "text"),
    [
        (CHAT, {"type": "text", "text": "Hi \ud83d 🙂"}, "Hi \ufffd 🙂"),
        (MESSAGES, {"type": "document", "source": {"type": "text", "data": "Hi"}}, "Hi"),
        (MESSAGES, {"type": "search_result", "source": "a", "content": [{"text": "b"}]}, "a\nb"),
        (RESPONSES, {"type": "input_file", "file_data": "data:text/plain;base64,SGk="}, "Hi"),
    ],
)
def test_text_is_read_in_any_wrapping(path, part, text):
    request, reply = sent(path, user([part]))
    assert (request.messages[0]["content"], reply.get("warning")) == (text, None)


def test_a_chats_thinking_parts_and_odd_calls_are_read():
    parts = [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"text": "Yes."}]
    made = [{"function": {"name": "no such tool"}}, {"custom": {"name": "sh", "input": "ls"}}]
    turn = sent(CHAT, [said(parts)[0] | {"tool_calls": made}])[0].messages[0]
    assert (turn["reasoning_content"], turn["content"]) == ("Hm.", "Yes.")
    assert turn["tool_calls"][1]["function"] == {"name": "sh", "arguments": '{"input": "ls"}'}


def test_a_reference_is_its_keys_own_and_counts_once():
    gateway = Scripted(HI)
    (item,) = gateway.post(RESPONSES, json={"input": "?"}).json()["output"]
    body = {"input": [{"type": "item_reference", "id": item["id"]}] * 2}
    for headers, count in [({}, 1), ({"x-api-key": "other"}, 0)]:
        gateway.post(RESPONSES, json=body, headers=headers)
        assert gateway.requests[-1].messages[0]["content"].count("Hi") == count


@pytest.mark.parametrize(("status", "continues"), [("completed", False), ("incomplete", None)])
def test_only_an_unfinished_answer_is_continued(status, continues):
    gateway = Scripted(HI)
    gateway.post(RESPONSES, json={"input": [*user("?"), said("Well")[0] | {"status": status}]})
    assert gateway.requests[0].continue_final_message is continues


@pytest.mark.parametrize("form", ["hermes", "xml", "gemma"])
def test_a_custom_tools_grammar_is_enforced(tiny_bundle, form):
    model = model_with(FORMATS[form], tiny_bundle)
    options = {"messages": user("?"), "tools": sent(RESPONSES, [], tools=[CUSTOM])[0].tools}
    write = model.tokenizer.tool_support.form.write
    (call,) = reply_to(model, write([("patch", {"input": WRITTEN})]), **options).tool_calls
    assert json.loads(call.arguments) == {"input": WRITTEN}
    with pytest.raises(NotAllowedError):
        reply_to(model, write([("patch", {"input": WRITTEN.replace("+", "")})]), **options)


def test_a_grammar_may_ignore_spaces_and_a_recursive_one_gets_a_warning():
    regex = lark_to_regex('start: INT ("+" INT)*\n%import common.INT\n%ignore " "')
    assert [bool(re.fullmatch(regex, text)) for text in ("1 + 23", "1+2", "1 2")] == [1, 1, 0]
    nested = CUSTOM | {"format": FORM | {"definition": 'start: "(" start? ")"'}}
    assert "start is recursive" in sent(RESPONSES, [], tools=[nested])[1]["warning"]


def test_a_custom_call_streams_its_raw_input_and_comes_back():
    pieces = [ToolCall(0, "", char) for char in json.dumps({"input": WRITTEN})]
    updates = [Update(tool_calls=[piece]) for piece in [ToolCall(0, "patch", ""), *pieces]]
    gateway = Scripted(*updates, Update(finish_reason="tool_calls"))
    found = named_events(
        gateway.post(RESPONSES, json={"input": "?", "tools": [CUSTOM], "stream": True})
    )
    events = list(map(read_event, found))
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    (item,) = found[-1]["response"]["output"]
    assert "".join(deltas) == item["input"] == WRITTEN
    output = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done."}
    turn, result, _ = sent(RESPONSES, [item, output])[0].messages
    assert json.loads(turn["tool_calls"][0]["function"]["arguments"]) == {"input": WRITTEN}
    assert (result["name"], result["content"]) == ("patch", "Done.")


def test_a_clients_tool_search_is_called_and_loads_tools():
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    call = ToolCall(0, "tool_search", '{"query": "files"}')
    gateway = Scripted(Update(tool_calls=[call], finish_reason="tool_calls"))
    (item,) = gateway.post(RESPONSES, json={"input": "?", "tools": [search]}).json()["output"]
    assert (item["type"], item["arguments"]) == ("tool_search_call", {"query": "files"})
    found = {"type": "tool_search_output", "call_id": item["call_id"], "tools": [LS]}
    request, _ = sent(RESPONSES, [item, found, item, found], tools=[search])
    assert [tool["function"]["name"] for tool in request.tools] == ["tool_search", "ls"]


def test_no_long_text_is_copied_for_each_function_or_result():
    tools = [LS | {"name": f"f{n}"} for n in range(200)]
    space = {"type": "namespace", "name": "fs", "description": "Files.", "tools": tools}
    assert str(sent(RESPONSES, [], tools=[space])[0].tools).count("Files.") == 1
    body = {"input": "?", "tools": [space | {"name": "n" * 9999}]}
    assert "namespace" in Scripted().post(RESPONSES, json=body).json()["error"]["message"]
    call = {"type": "function_call", "call_id": "1", "name": "n" * 9999, "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "x"}
    assert len(sent(RESPONSES, [call, result])[0].messages[1]["name"]) == 256


def test_the_settings_of_claude_codes_subagents():
    system = "x-anthropic-billing-header: cc_version=1.2; cch=0f;\nYou write code."
    for thinking in (None, {"type": "disabled"}, {"type": "between_tools"}):
        more = {"system": system, "thinking": thinking, "output_config": {"effort": "high"}}
        request, _ = sent(MESSAGES, [], **more)
        assert request.messages[0]["content"] == "You write code."
        assert not request.reasoning_effort
        assert request.chat_template_kwargs == {"enable_thinking": False}


def test_each_agent_can_read_that_the_context_is_full(small):
    body = {"messages": user("a" * 200)}
    size = small.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]
    message = small.post(MESSAGES, json=body).json()["error"]["message"]
    assert message.startswith(f"prompt is too long: {size} tokens > 127 maximum")
    for length in (10_000, 3_000_000):  # these are refused without an exact count
        error = small.post(MESSAGES, json={"messages": user("a" * length)}).json()["error"]
        assert re.match(r"prompt is too long: \d{4,} tokens > 127 maximum", error["message"])
    body = {"input": "a" * 200}
    assert small.post(f"{RESPONSES}/input_tokens", json=body).json()["input_tokens"] == size
    first, *_, last = named_events(small.post(RESPONSES, json=body | {"stream": True}))
    assert first["type"] == "response.created"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("limit", "reason"),
    [(0, "max_tokens"), (2, "max_tokens"), (999, "model_context_window_exceeded")],
)
def test_a_message_says_which_limit_ended_it(small, limit, reason):
    body = {"messages": user("Hi"), "max_tokens": limit, "ignore_eos": True, "seed": 0}
    reply = small.post(MESSAGES, json=body).json()
    assert (reply["stop_reason"], bool(reply["content"])) == (reason, bool(limit))


def test_truncation_keeps_the_instructions_and_the_newest_turns(small):
    def size(items, **more):
        body = {"input": items, "instructions": "Be brief.", "max_output_tokens": 1, **more}
        return small.post(RESPONSES, json=body).json()["usage"]["input_tokens"]

    newest = [*said("Yes."), *user("So?")]
    assert size([*user("a") * 5000, *user("b" * 200), *newest], truncation="auto") == size(newest)


def test_anthropics_sdk_reads_the_list_of_models(small):
    page = small.get("/v1/models").json()
    assert anthropic.types.ModelInfo(**page["data"][0]).max_input_tokens == 128
    assert page["has_more"] is False


@pytest.mark.parametrize(
    ("path", "opening"),
    [(CHAT, ": keep-alive"), (MESSAGES, "event: ping"), (RESPONSES, "event: response.created")],
)
def test_a_long_prefill_is_not_silent(monkeypatch, path, opening):
    class Slow(Scripted):
        async def call(self, request, stream):
            await asyncio.sleep(0.05)
            yield HI

    monkeypatch.setattr(handler, "_SILENCE_SECONDS", 0.001)
    body = {"input" if path == RESPONSES else "messages": user("?"), "stream": True}
    text = Slow().post(path, json=body).text
    assert text.startswith(opening)
    assert '"Hi"' in text
    assert text.count("event: response.created") == (path == RESPONSES)
