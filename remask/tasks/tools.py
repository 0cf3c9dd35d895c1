"""Shows a model its tools, and the calls and results in a chat's history."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from remask.text.tokenizer import Tokenizer
from remask.text.tool_calls import OWN_FORM, CallForm
from remask_client.chat import Message, Tool
from remask_client.values import is_too_deep

_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write:
{example}
Its result comes back inside <tool_response>. If you need none, answer in plain text."""


def present(
    tokenizer: Tokenizer, messages: list[Message], tools: list[Tool]
) -> tuple[list[Message], CallForm, dict[str, Any]]:
    """The chat for the template, how calls are written, and the template's variables."""
    if not (tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)):
        return messages, OWN_FORM, {}
    if tokenizer.call_form:
        return _for_template(messages), tokenizer.call_form, {"tools": tools or None}
    return _in_own_words(messages, tools), OWN_FORM, {}


def _for_template(messages: Sequence[Message]) -> list[Message]:
    """Templates take a call's arguments as an object, where OpenAI has a string."""
    return [
        message | {"tool_calls": list(map(_parsed, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def _in_own_words(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The same chat in system, user and assistant turns, for a template that has no tools."""
    chat: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        role, content = message["role"], message["content"]
        if functions := [call["function"] for call in message.get("tool_calls", ())]:
            calls = OWN_FORM.write([(each["name"], each["arguments"]) for each in functions])
            content = f"{content}\n{calls}".lstrip()
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
            if before.get("role") == "tool":
                content = f"{chat.pop()['content']}\n{content}"
        chat.append({"role": role, "content": content})
    if not tools:
        return chat
    instructions = _INSTRUCTIONS.format(
        functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=OWN_FORM.write([("NAME", "{ARGUMENTS}")]),
    )
    system = chat.pop(0)["content"] if chat[0]["role"] == "system" else ""
    return [{"role": "system", "content": f"{system}\n\n{instructions}".lstrip()}, *chat]


def _parsed(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    with suppress(ValueError, RecursionError):
        arguments = json.loads(function["arguments"])
        json.dumps(arguments, ensure_ascii=False).encode()  # an escape can spell half a character
        if not is_too_deep(arguments):
            return call | {"function": function | {"arguments": arguments}}
    return call
