"""OpenAI's Responses API, translated to and from the one request type."""

import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import count
from typing import ClassVar

from pydantic import Field
from starlette.responses import Response

from remask.gateway.blocks import Block, Blocks, Change
from remask.gateway.bodies import Body, ChatBody, Object
from remask.gateway.calls import Call, EventStream, json_response
from remask.gateway.errors import ApiError
from remask.gateway.history import History
from remask.gateway.reading import member, objects, text_of, wrong_type
from remask.gateway.refusals import Harmless, refuse_fields, unsupported
from remask_client import Update

# Codex CLI sends these beside its functions, whatever the provider.
_SKIPPED_TOOLS = ("web_search", "image_generation", "tool_search")
_TEXT_PARTS = ("input_text", "output_text", "text")
_THOUGHT_PARTS = ("reasoning_text", "summary_text", "text")


class ResponsesBody(Body):
    refused: ClassVar[Harmless] = {
        **dict.fromkeys(["conversation", "prompt", "context_management", "image"], ()),
        **dict.fromkeys(["background", "diffusing", "top_logprobs"], (False,)),
        "truncation": ("disabled",),
        "n": (1,),
    }

    input: str | list[Object] | None = Field(None, examples=["Hello!"])
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Object] | None = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None
    text: Object | None = None
    reasoning: Object | None = None
    include: list[str] | None = None
    store: bool | None = None
    metadata: dict[str, str] | None = None


async def respond(call: Call) -> Response:
    answer = _Answer(call)
    if answer.body.stream:
        return EventStream(answer.events(), answer.failure, is_named=True)
    batches = [events async for events in answer.events()]
    return json_response(batches[-1][-1]["response"])


def _add_items(history: History, items: str | list[Object] | None) -> None:
    if isinstance(items, str):
        return history.say("user", items)
    for at, item in objects("input", items or []):
        match item.get("type") or "message":
            case "message":
                role = member(item, f"{at}.role", str)
                text = text_of(f"{at}.content", item.get("content"), _TEXT_PARTS)
                history.say("system" if role == "developer" else role, text)
            case "reasoning":
                key = "content" if item.get("content") else "summary"
                history.think(text_of(f"{at}.{key}", item.get(key), _THOUGHT_PARTS))
            case "function_call":
                id_ = member(item, f"{at}.call_id", str)
                history.call(id_, _full_name(at, item), member(item, f"{at}.arguments", str))
            case "function_call_output":
                text = text_of(f"{at}.output", item.get("output"), _TEXT_PARTS, "\n")
                history.result(member(item, f"{at}.call_id", str), text)
            case _:
                raise wrong_type(at, item, "send messages, reasoning and function calls in full")


def _full_name(at: str, given: Object) -> str:
    space, name = member(given, f"{at}.namespace", str, ""), member(given, f"{at}.name", str)
    return f"{space}.{name}" if space else name


def _functions(tools: list[Object]) -> dict[str, Object]:
    """By the name that the model sees, which starts with the function's namespace."""
    functions: dict[str, Object] = {}
    has_own = any(tool.get("type") in ("function", "namespace") for tool in tools)
    for place, tool in objects("tools", tools):
        kind, members = member(tool, f"{place}.type", str), [(place, tool)]
        if has_own and kind.startswith(_SKIPPED_TOOLS):
            continue
        if kind == "namespace":
            space = {"namespace": member(tool, f"{place}.name", str)}
            members = [(at, f | space) for at, f in objects(f"{place}.tools", tool.get("tools"))]
        for at, function in members:
            if function.get("type") != "function":
                raise wrong_type(at, function, "Remask hosts no tools, and calls only functions")
            if (name := _full_name(at, function)) in functions:
                raise ApiError(400, "two tools have the same name", None, "tools")
            functions[name] = function
    return functions


def _tool_fields(functions: dict[str, Object], choice: str | Object | None) -> Object:
    names = list(functions)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = {_full_name(*each) for each in objects("tool_choice.tools", choice.get("tools"))}
        names = [name for name in names if name in allowed]
        choice = member(choice, "tool_choice.mode", str, "auto")
    elif isinstance(choice, dict):
        if choice.get("type") != "function":
            raise wrong_type("tool_choice", choice, "name a function")
        choice = {"type": "function", "function": {"name": _full_name("tool_choice", choice)}}
    tools = [{"type": "function", "function": functions[name] | {"name": name}} for name in names]
    return {"tools": tools, "tool_choice": choice}


def _response_format(text: Object) -> Object | None:
    refuse_fields(text, {"verbosity": ("medium",)})
    form = member(text, "text.format", dict, None)
    if form and form.get("type") not in ("text", "json_object", "json_schema"):
        raise wrong_type("text.format", form, "use text, json_object or json_schema")
    return form and {"type": form["type"], "json_schema": form}


class _Answer:
    def __init__(self, call: Call) -> None:
        self._call = call
        self.body = body = ResponsesBody.model_validate(call.given)
        model, self._backend = call.catalogue.find(body.model)
        if "message.output_text.logprobs" in (body.include or ()):
            raise unsupported("include", "logprobs are served by /v1/chat/completions only")
        self._history = History()
        if previous := body.previous_response_id:
            _, earlier = call.store.get(call.api_key, previous, "previous_response_id")
            self._history = History(*earlier)
        _add_items(self._history, body.input)
        if not self._history.messages:
            raise ApiError(400, "input is empty", None, "input")
        self._functions = _functions(body.tools or [])
        (self._request,) = self._as_chat().requests(None, call.id, call.api_key)
        self._blocks, self._numbers = Blocks(), count()
        self._response: Object = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "max_output_tokens": body.max_output_tokens,
            "temperature": self._request.temperature,
            "top_p": self._request.top_p,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": self._request.parallel_tool_calls,
            "text": {"format": {"type": "text"}} | (body.text or {}),
            "reasoning": body.reasoning,
            "truncation": "disabled",
            "store": body.store is not False,
            "metadata": body.metadata or {},
        }

    async def events(self) -> AsyncGenerator[list[Object], None]:
        """Those that are ready together, as a list. The very last has the whole response."""
        has_begun = False
        async with aclosing(self._backend.call(self._request, bool(self.body.stream))) as updates:
            async for update in updates:
                opening = () if has_begun else ("created", "in_progress")
                events = [self._event(name, response=self._response) for name in opening]
                has_begun = True
                for change in self._blocks.add(update):
                    events += self._changed(change)
                if update.finish_reason:
                    response = self._finish(update)
                    events.append(self._event(response["status"], response=response))
                if events:
                    yield events

    def failure(self, error: ApiError) -> Object:
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": error.message}}
        return self._event("failed", response=self._response | failed)

    def _as_chat(self) -> ChatBody:
        """The instructions are not part of the history, so a later response has only its own."""
        body, chat = self.body, History()
        first, *rest = self._history.messages
        if body.instructions:
            chat.say("system", body.instructions)
        if first["role"] == "system":
            chat.say("system", first["content"])
        else:
            chat.messages.append(first)
        return body.as_chat(
            messages=chat.messages + rest,
            max_tokens=body.max_output_tokens,
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=_response_format(body.text or {}),
            reasoning_effort=(body.reasoning or {}).get("effort"),
            **_tool_fields(self._functions, body.tool_choice),
        )

    def _finish(self, last: Update) -> Object:
        is_cut = last.finish_reason == "length"
        response: Object = self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "completed_at": None if is_cut else int(time.time()),
            "output": [self._item(block, is_done=True) for block in self._blocks.all],
            "usage": {
                "input_tokens": last.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": last.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": last.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": last.reasoning_tokens},
                "total_tokens": last.prompt_tokens + last.completion_tokens,
            },
        }
        if response["store"]:
            _add_items(self._history, response["output"])
            self._call.store.put(self._call.api_key, response, self._history.messages)
        return response

    def _changed(self, change: Change) -> Iterator[Object]:
        block, is_call = change.block, change.block.kind == "call"
        place: Object = {"output_index": block.index, "item_id": _id(block)}
        place |= {} if is_call else {"content_index": 0}
        stem = "function_call_arguments" if is_call else _part(block)["type"]
        more: Object = {"logprobs": []} if block.kind == "text" else {}
        if change.what == "delta":
            yield self._event(f"{stem}.delta", **place, delta=change.text, **more)
        elif change.what == "start":
            item = self._item(block, is_done=False)
            yield self._event("output_item.added", output_index=block.index, item=item)
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block))
        else:
            item = self._item(block, is_done=True)
            if is_call:
                yield self._event(f"{stem}.done", **place, name=item["name"], arguments=block.text)
            else:
                yield self._event(f"{stem}.done", **place, text=block.text, **more)
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block, is_done: bool) -> Object:
        status = ("incomplete" if block.is_cut else "completed") if is_done else "in_progress"
        item: Object = {"id": _id(block), "status": status}
        if block.kind == "call":
            function = self._functions.get(block.name, {"name": block.name})
            item |= {key: function[key] for key in ("name", "namespace") if key in function}
            call = {"call_id": f"call_{block.id}", "arguments": block.text}
            return item | {"type": "function_call"} | call
        item["content"] = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _event(self, event: str, /, **fields: object) -> Object:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}


def _id(block: Block) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _part(block: Block) -> Object:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
