"""Shows a model its tools, and the calls and results in a chat's history."""

import copy
import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from remask.text.template import Escaper
from remask.text.tokenizer import Tokenizer
from remask.text.tools.formats import HARMONY, HERMES, ID_LENGTH, ID_PATTERN, CallForm, with_thought
from remask_client.chat import Message, Tool
from remask_client.values import is_too_deep

_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write:
{example}
Its result comes back inside <tool_response>. If you need none, answer in plain text."""


class Presentation(NamedTuple):
    messages: list[Message]
    tools: Sequence[Tool]  # for the template to show
    form: CallForm


def presentations(
    tokenizer: Tokenizer, messages: list[Message], tools: list[Tool], escaper: Escaper
) -> Iterator[Presentation]:
    """Yield ways to show tools and calls: the template's own, and then plain-text fallbacks.

    The messages and tools have been through `escaper`.
    """
    if not (tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)):
        yield Presentation(messages, (), tokenizer.usual_form)
        return
    if is_harmony := tokenizer.usual_form.is_harmony:
        tools = list(map(_with_strings, tools))
    support = tokenizer.tool_support if tools else tokenizer.history_support
    if support.shows_tools or not tools:
        form = support.form or tokenizer.usual_form
        parsed = [_with_objects(message, escaper) for message in messages]
        if support.form:
            chat = [_with_short_ids(m, escaper) if support.needs_short_ids else m for m in parsed]
            chat = [each for m in chat for each in _text_first(m, support.text_beside_calls)]
            chat = chat if form.between else _one_call_a_turn(chat)
            chat = chat if support.shows_results else _results_as_text(chat)
            yield Presentation(chat, tools, form)
        is_own = support.form or tokenizer.usual_form != HERMES
        # A call in Harmony is a message, and can't be written inside another.
        written = _calls_as_text(parsed if is_own else messages, HERMES if is_harmony else form)
        if (tools or is_own) and support.shows_results and not support.form:
            yield Presentation(written, tools, form)
        yield Presentation(_results_as_text(written), tools, form)
    if tools:
        chat = _results_as_text(_calls_as_text(messages, HERMES))
        form = HARMONY if is_harmony else HERMES
        yield Presentation(_with_instructions(chat, tools, form), (), form)


def _with_strings(tool: Tool) -> Tool:
    """gpt-oss's template joins a description, and the default of a choice, to other strings."""
    function = copy.deepcopy(tool["function"])
    properties = function["parameters"].get("properties")
    for schema in properties.values() if isinstance(properties, dict) else ():
        is_choice = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
        if is_choice and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return tool | {"function": {"description": ""} | function}


def _with_objects(message: Message, escaper: Escaper) -> Message:
    """Templates take a call's arguments as an object, where OpenAI has a string."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = call["function"]
        arguments = escaper.hide(_as_object(escaper.restore(function["arguments"])))
        calls.append(call | {"function": function | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _as_object(text: str) -> dict[str, Any]:
    """Parse a call's arguments. Anything but an object, as from a cut call, is kept as text."""
    with suppress(ValueError, RecursionError):
        arguments = json.loads(text)
        json.dumps(arguments, ensure_ascii=False).encode()  # an escape can spell half a character
        if isinstance(arguments, dict) and not is_too_deep(arguments):
            return arguments
    return {"arguments": text}


def _with_short_ids(message: Message, escaper: Escaper) -> Message:
    """Shorten call ids by hashing, so that every turn gives the same ids and stays cached."""

    def short(id_: str) -> str:
        digest = hashlib.sha256(escaper.restore(id_).encode()).hexdigest()
        return id_ if re.fullmatch(ID_PATTERN, id_) else digest[:ID_LENGTH]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _text_first(message: Message, place: str) -> list[Message]:
    """Keep a turn's text before its calls, where the model wrote it.

    Gemma 4's template writes it after their results, and then ends the turn without opening one.
    """
    if place == "in place" or not (message["content"] and "tool_calls" in message):
        return [message]
    if place == "apart":
        calls = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        return [{key: value for key, value in message.items() if key != "tool_calls"}, calls]
    thought = f"{message.get('reasoning_content', '')}\n\n{message['content']}".lstrip()
    return [with_thought(message | {"content": ""}, thought)]


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Parallel calls become turns of their own, each followed by its result."""
    chat, rest = [], deque(messages)
    while rest:
        message = rest.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            chat.append(message)
            continue
        results: dict[str, list[Message]] = defaultdict(list)
        while rest and rest[0]["role"] == "tool":
            result = rest.popleft()
            results[result.get("tool_call_id", "")].append(result)
        for call in calls:
            chat.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            if results[call["id"]]:
                chat.append(results[call["id"]].pop(0))
        chat += [result for unmatched in results.values() for result in unmatched]
    return chat


def _calls_as_text(messages: Sequence[Message], form: CallForm) -> list[Message]:
    chat = [dict(message) for message in messages]
    for message in chat:
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            calls = form.write([(each["name"], each["arguments"]) for each in functions])
            message["content"] = f"{message['content']}\n{calls}".lstrip()
    return chat


def _results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Turn tool results into user turns, merged because some templates need roles to alternate."""
    turns: list[list[Message]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            content = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": content}
        if message["role"] == "user" and before.get("role") == "tool":
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[-1] | {"content": "\n".join(each["content"] for each in turn)} for turn in turns]


def _with_instructions(chat: list[Message], tools: Sequence[Tool], form: CallForm) -> list[Message]:
    instructions = _INSTRUCTIONS.format(
        functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=form.write([("NAME", "{ARGUMENTS}")]),
    )
    has_system = chat[0]["role"] == "system"
    content = f"{chat[0]['content'] if has_system else ''}\n\n{instructions}".lstrip()
    return [{"role": "system", "content": content}, *chat[has_system:]]
