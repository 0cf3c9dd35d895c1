"""Validates and normalises messages and tools in OpenAI's format, and its common variants."""

import base64
import json
import re
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from remask_client.errors import ContextLengthExceeded, InvalidRequest
from remask_client.values import brief, read_schema, read_text, read_word

# `role` and `content`, and perhaps `reasoning_content`, `tool_calls`, `tool_call_id` and `name`.
# Once it has been read, `content` is a string, unless it has images. Then it is a list of parts.
Message = dict[str, Any]
Tool = dict[str, Any]

MOST_MESSAGES = 4096
MOST_CALLS = 8192  # in all of a chat's messages
MOST_TOOLS = 1024
MOST_IMAGES = 100
LONGEST_NAME = 256  # of a function
TOOL_MODES = ("auto", "required", "none")
IMAGE_TYPES = ("image_url", "input_image", "image")  # of parts, in each of the three chat APIs

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool"}


def image_part(image: bytes | str | Path, detail: str = "auto") -> dict[str, Any]:
    """A part of a message's content, from an image's file or its bytes."""
    data = image if isinstance(image, bytes) else Path(image).expanduser().read_bytes()
    url = f"data:;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def read_image(name: str, part: Mapping[str, Any]) -> dict[str, Any]:
    """An image part of any of the three chat APIs, as a chat completion has it."""
    given = part.get("image_url") or part.get("source")
    given = given if isinstance(given, Mapping) else {"url": given}
    url = given.get("url")
    if given.get("type") == "base64":
        url = f"data:;base64,{read_text(f'{name}.source.data', given.get('data'))}"
    if not isinstance(url, str):
        raise InvalidRequest(f"{name} must have an image's data or URL: files are not stored here")
    detail = "low" if (given.get("detail") or part.get("detail")) == "low" else "auto"
    return {
        "type": "image_url",
        "image_url": {"url": read_text(name, url).strip(), "detail": detail},
    }


def read_messages(messages: Any, with_images: bool = False) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequest("messages must be a list of at least one {role, content} object")
    if len(messages) > MOST_MESSAGES:  # an agent shortens its history only for this error
        raise ContextLengthExceeded(f"messages must be a list of at most {MOST_MESSAGES}")
    calls = (item.get("tool_calls") for item in messages if isinstance(item, Mapping))
    if sum(len(each) for each in calls if isinstance(each, list | tuple)) > MOST_CALLS:
        raise ContextLengthExceeded(f"messages can have at most {MOST_CALLS} tool calls together")
    chat = [_read_message(f"messages[{n}]", item, with_images) for n, item in enumerate(messages)]
    parts = (each["content"] for each in chat if isinstance(each["content"], list))
    if (images := sum("image_url" in part for own in parts for part in own)) > MOST_IMAGES:
        raise ContextLengthExceeded(f"messages has {images} images, and the limit is {MOST_IMAGES}")
    if not (images or any(message["content"].strip() for message in chat)):
        raise InvalidRequest("the prompt is empty")
    return chat


def read_content(name: str, content: Any, between: str = "") -> str:
    """Join a message's content, a string or a list of text and refusal parts, into one string."""
    if not isinstance(content, list | tuple):
        return read_text(name, content)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type", "text") not in ("text", "refusal"):
            kind = part.get("type") if isinstance(part, Mapping) else part
            raise InvalidRequest(
                f"{name} can have only parts of type text, not {brief(kind)}: "
                "send a description or a transcript"
            )
    return between.join(read_text(name, part.get(part.get("type", "text"))) for part in content)


def read_tools(tools: Any) -> tuple[Tool, ...]:
    if not isinstance(tools, list | tuple) or len(tools) > MOST_TOOLS:
        raise InvalidRequest(f"tools must be a list of at most {MOST_TOOLS}")
    read = tuple(_read_tool(f"tools[{index}]", tool) for index, tool in enumerate(tools))
    if len({tool["function"]["name"] for tool in read}) < len(read):
        raise InvalidRequest("two tools have the same name")
    return read


def read_tool_choice(choice: Any) -> str | Tool:
    if isinstance(choice, Mapping):
        name = _function_of("tool_choice", choice)["name"]
        return {"type": "function", "function": {"name": name}}
    return read_word("tool_choice", choice, TOOL_MODES)


def _read_parts(name: str, content: Any) -> str | list[dict[str, Any]]:
    """Content that may have images. Nothing is put between an image and the text beside it."""

    def is_image(part: Any) -> bool:
        return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES

    if not (isinstance(content, list | tuple) and any(map(is_image, content))):
        return read_content(name, content, "\n")
    parts: list[dict[str, Any]] = []
    for are_images, run in groupby(content, is_image):
        if are_images:
            parts += (read_image(name, each) for each in run)
        else:
            parts.append({"type": "text", "text": read_content(name, list(run), "\n")})
    return parts


def _read_message(name: str, given: Any, with_images: bool) -> Message:
    if not isinstance(given, Mapping):
        raise InvalidRequest(f"{name} must be a {{role, content}} object, not {brief(given)}")
    if isinstance(role := given.get("role"), str):
        role = role.strip().lower()
    role = _ROLES[read_word(f"{name}.role", role, _ROLES)]
    content = given.get("content")
    if content is None and role in ("assistant", "tool"):
        content = given.get("refusal") or ""
    message: Message = {"role": role}
    if with_images and role in ("user", "tool"):
        message["content"] = _read_parts(f"{name}.content", content)
    else:
        message["content"] = read_content(f"{name}.content", content, "\n")
    legacy = given.get("function_call") and [{"function": given["function_call"]}]
    if role == "assistant" and (calls := given.get("tool_calls") or legacy):
        if not isinstance(calls, list | tuple):
            raise InvalidRequest(f"{name}.tool_calls must be a list, not {brief(calls)}")
        message["tool_calls"] = [_read_call(f"{name}.tool_calls", call) for call in calls]
    for key in ("reasoning", "reasoning_content") if role == "assistant" else ():
        if given.get(key) is not None and not (given[key] == "" and "reasoning_content" in message):
            message["reasoning_content"] = read_text(f"{name}.{key}", given[key])
    for key in ("tool_call_id", "name") if role == "tool" else ():
        if given.get(key) is not None:
            message[key] = read_text(f"{name}.{key}", given[key])
    if role != "tool" and type(given.get("name")) in (str, int):
        message["name"] = read_text(f"{name}.name", str(given["name"]))
    return message


def _read_call(name: str, call: Any) -> dict[str, Any]:
    """Read a past tool call. Any name is accepted, since another model may have invented it."""
    if isinstance(call, Mapping) and isinstance(custom := call.get("custom"), Mapping):
        text = json.dumps({"input": read_text(name, custom.get("input"))}, ensure_ascii=False)
        call = {"id": call.get("id"), "function": {"name": custom.get("name"), "arguments": text}}
    function = _function_of(name, call)
    arguments = function.get("arguments") or "{}"
    if isinstance(arguments, Mapping):
        arguments = json.dumps(read_schema(f"{name}.arguments", arguments), ensure_ascii=False)
    return {
        "id": read_text(f"{name}.id", call.get("id") or ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": read_text(name, arguments)},
    }


def _read_tool(name: str, tool: Any) -> Tool:
    given = _function_of(name, tool)
    if not re.fullmatch(rf"[\w.:/-]{{1,{LONGEST_NAME}}}", given["name"]):
        raise InvalidRequest(
            f"{name}.name must be 1 to {LONGEST_NAME} letters, digits or any of _-.:/"
        )
    function: dict[str, Any] = {"name": given["name"]}
    if given.get("description") is not None:
        function["description"] = read_text(f"{name}.description", given["description"])
    parameters = given.get("parameters") or {"type": "object", "properties": {}}
    function["parameters"] = read_schema(f"{name}.parameters", parameters)
    if given.get("strict") is True:
        function["strict"] = True
    barred = {"allowed": False} if tool.get("allowed") is False else {}  # shown, never called
    return {"type": "function", "function": function, **barred}


def _function_of(name: str, given: Any) -> Mapping[str, Any]:
    function = given.get("function") if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or given.get("type") not in ("function", None):
        raise InvalidRequest(f'{name} must be like {{"type": "function", "function": {{...}}}}')
    read_text(f"{name}.name", function.get("name"))
    return function
