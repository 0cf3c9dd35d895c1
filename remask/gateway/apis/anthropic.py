"""Anthropic's Messages API, translated to and from the one request type."""

import json
import re
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, suppress
from typing import ClassVar

from pydantic import Field
from starlette.responses import Response

from remask.gateway.apis.content import Block, Blocks, Change, History, PartReader, join
from remask.gateway.apis.fields import ListOf, Object, member, objects, wrong_type
from remask.gateway.apis.handler import Call, EventStream, json_response, without_answer
from remask.gateway.apis.openai_requests import Body
from remask.gateway.apis.refusals import Harmless, unsupported
from remask_client import Request, Update, wire

# Agents send these beside their own tools, whatever the provider.
_SKIPPED_TOOLS = ("web_search", "tool_search")
# Claude Code's system prompt starts with a line that differs between requests. It would defeat the
# prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;?)*\s*", re.MULTILINE)
# Whether each type of `thinking` has the model think before it answers.
_THINKS = {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_MEDIUM_BUDGET, _HIGH_SHARE = 2048, 0.75  # the thinking limits of two efforts
_STOP_TOKENS = 1024  # enough to hold the longest stop string
_SIGNATURE = "unsigned"  # clients drop a thinking block that has none


class MessagesBody(Body):
    refused: ClassVar[Harmless] = {
        **dict.fromkeys(["container", "mcp_servers"], ()),
        "diffusing": (False,),
        "n": (1,),
    }

    messages: ListOf[Object] = Field(examples=[[{"role": "user", "content": "Hello!"}]])
    system: str | ListOf[Object] | None = None
    stop_sequences: ListOf[str] | None = None
    tools: ListOf[Object] | None = None
    tool_choice: Object | None = None
    thinking: Object | None = None
    output_config: Object | None = None
    output_format: Object | None = None
    context_management: Object | None = None
    metadata: Object | None = None


async def create_message(call: Call) -> Response:
    answer = _Answer(call)
    if answer.body.stream:
        return EventStream(
            answer.events(),
            failure=lambda error: error.anthropic_body(call.id),
            is_named=True,
            heartbeat=lambda: [{"type": "ping"}],
        )
    return json_response(await answer.whole())


async def count_tokens(call: Call) -> Response:
    body = MessagesBody.model_validate(call.given)
    _, backend = call.catalogue.find(body.model)
    counted = await backend.query(wire.tokenize_query(_request(body, call)))
    return json_response({"input_tokens": len(counted.token_ids)})


def _request(body: MessagesBody, call: Call) -> Request:
    body.parts.reads_images = call.reads_images
    for at, edit in objects("context_management", (body.context_management or {}).get("edits", [])):
        # Claude Code always sends this one. The chat template decides which thinking is kept.
        if not member(edit, f"{at}.type", str).startswith("clear_thinking"):
            raise wrong_type(at, edit, "shorten the conversation in the client")
    config = body.output_config or {}
    form = member(config, "output_config.format", dict, body.output_format)
    if form and form.get("type") != "json_schema":
        raise wrong_type("output_config.format", form, "use json_schema")
    chat = body.as_chat(
        messages=_messages(body),
        max_tokens=1 if body.max_tokens == 0 else None,  # 0 only fills the prefix cache
        stop=body.stop_sequences,
        user=(body.metadata or {}).get("user_id"),
        response_format=form and {"type": "json_schema", "json_schema": form},
        **_tool_fields(body),
        **_thinking_fields(body, member(config, "output_config.effort", str, None)),
    )
    (request,) = chat.requests(None, call.id, call.api_key)
    return request


def _messages(body: MessagesBody) -> list[Object]:
    history = History()
    blocks = [{"text": body.system}] if isinstance(body.system, str) else body.system or []
    for at, block in objects("system", blocks):
        if text := _BILLING_LINE.sub("", body.parts.part(at, block)):
            history.say("system", text)
    for at, message in objects("messages", body.messages):
        role, content = member(message, f"{at}.role", str), message.get("content")
        if isinstance(content, str):
            history.say(role, content)
        else:
            _add_blocks(history, body.parts, role, objects(f"{at}.content", content))
    return history.messages()


def _add_blocks(
    history: History, parts: PartReader, role: str, blocks: Iterator[tuple[str, Object]]
) -> None:
    """A turn's text goes after its tool results, which templates want right after the calls."""
    texts = []
    for at, block in blocks:
        match block.get("type"), role:
            case "thinking", "assistant":
                history.think(member(block, f"{at}.thinking", str))
            case "redacted_thinking", "assistant":
                pass  # only the model that wrote it can read it
            case "tool_use", "assistant":
                id_, name = member(block, f"{at}.id", str), member(block, f"{at}.name", str)
                history.call(id_, name, json.dumps(block.get("input") or {}, ensure_ascii=False))
            case "tool_result", "user":
                text = parts.text(f"{at}.content", block.get("content"))
                has_failed = block.get("is_error") or block.get("status") == "failed"
                id_ = member(block, f"{at}.tool_use_id", str)
                history.result(id_, f"Error: {text}" if has_failed else text)
            case _:
                texts.append(parts.part(at, block))
    if texts:
        history.say(role, join("\n\n", texts))


def _tool_fields(body: MessagesBody) -> Object:
    tools, given = [], body.tools or []
    has_own = any(tool.get("type") in (None, "custom") for tool in given)
    for at, tool in objects("tools", given):
        kind = member(tool, f"{at}.type", str, "custom")
        if kind == "custom":
            function = tool | {"parameters": member(tool, f"{at}.input_schema", dict)}
            if examples := member(tool, f"{at}.input_examples", list, None):
                about = member(tool, f"{at}.description", str, "")
                shown = json.dumps(examples, ensure_ascii=False)
                function["description"] = f"{about}\nExamples of its input: {shown}".lstrip()
            tools.append({"type": "function", "function": function})
        elif not (has_own and kind.startswith(_SKIPPED_TOOLS)):
            raise wrong_type(at, tool, "Remask hosts no tools, so give each an input_schema")
    choice = body.tool_choice or {"type": "auto"}
    chosen: str | Object | None = _CHOICES.get(member(choice, "tool_choice.type", str))
    if choice["type"] == "tool":
        chosen = {"type": "function", "function": {"name": member(choice, "tool_choice.name", str)}}
    if not chosen:
        raise wrong_type("tool_choice", choice, "use auto, any, tool or none")
    is_single = member(choice, "tool_choice.disable_parallel_tool_use", bool, False)
    return {"tools": tools, "tool_choice": chosen, "parallel_tool_calls": not is_single}


def _thinking_fields(body: MessagesBody, effort: str | None) -> Object:
    """As at Anthropic, a model thinks only if it is asked to."""
    thinking = body.thinking or {"type": "adaptive" if body.reasoning_effort else "disabled"}
    kind = member(thinking, "thinking.type", str)
    if kind not in _THINKS:
        raise wrong_type("thinking", thinking, f"use one of {', '.join(_THINKS)}")
    if kind == "enabled":  # the greatest effort that stays within the budget
        if (budget := member(thinking, "thinking.budget_tokens", int)) < 1024:
            raise unsupported("thinking", "thinking.budget_tokens must be at least 1024")
        effort = "medium" if budget >= _MEDIUM_BUDGET else "low"
        if 0 < (body.max_tokens or 0) * _HIGH_SHARE <= budget:
            effort = "high"
    variables = body.chat_template_kwargs or {}
    if isinstance(variables, dict):
        variables = {"enable_thinking": _THINKS[kind]} | variables
    effort = effort if _THINKS[kind] else None  # any effort would turn thinking on
    return {"reasoning_effort": effort, "chat_template_kwargs": variables}


class _Answer:
    def __init__(self, call: Call) -> None:
        self.body = MessagesBody.model_validate(call.given)
        model, self._backend = call.catalogue.find(self.body.model)
        self._call, self._request, self._blocks = call, _request(self.body, call), Blocks()
        id_ = f"msg_{uuid.uuid4().hex}"
        self._head = {"id": id_, "type": "message", "role": "assistant", "model": model}

    async def whole(self) -> Object:
        reply = Update.join([each async for each in self._backend.call(self._request, False)])
        reply, changes = self._read(reply)
        content = [_content(change.block) for change in changes if change.what == "stop"]
        ending = await self._ending(reply, reply.token_ids)
        return {**self._head, "content": content, **ending, **_totals(reply)}

    async def events(self) -> AsyncGenerator[list[Object], None]:
        ids: list[int] = []
        has_begun = False
        async with aclosing(self._backend.call(self._request, True)) as updates:
            async for update in updates:
                update, changes = self._read(update)
                events = [] if has_begun else [self._opening(update)]
                has_begun = True
                ids += update.token_ids
                for change in changes:
                    events += _changed(change)
                if update.finish_reason:
                    delta = await self._ending(update, ids)
                    events.append({"type": "message_delta", "delta": delta, **_totals(update)})
                    events.append({"type": "message_stop"})
                if events:
                    yield events

    def _opening(self, first: Update) -> Object:
        empty: Object = {"content": [], "stop_reason": None, "stop_sequence": None}
        return {"type": "message_start", "message": self._head | empty | {"usage": _usage(first)}}

    def _read(self, update: Update) -> tuple[Update, Iterable[Change]]:
        """The update, and its block changes. Those are lazy: a block must be empty at its start."""
        if self.body.max_tokens == 0:
            return without_answer(update), []
        return self.body.with_warnings(update), self._blocks.add(update)

    async def _ending(self, last: Update, ids: list[int]) -> Object:
        """The stop reason. A stop string is found in the token ids, since the text omits it."""
        request, reason = self._request, _STOP_REASONS[last.finish_reason or "stop"]
        if last.finish_reason == "stop" and request.stop and not request.is_structured:
            tail = ids[last.reasoning_tokens :][-_STOP_TOKENS:]
            text = (await self._call.query(self._backend, wire.detokenize_query(tail))).text
            if found := [stop for stop in request.stop if stop in text]:
                return {"stop_reason": "stop_sequence", "stop_sequence": min(found, key=text.find)}
        if last.finish_reason == "length" and last.completion_tokens != self.body.max_tokens:
            context = (await self._backend.describe())["max_context"]
            if last.prompt_tokens + last.completion_tokens >= context:
                reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}


def _changed(change: Change) -> Iterator[Object]:
    block = change.block

    def event(what: str, **fields: object) -> Object:
        return {"type": f"content_block_{what}", "index": block.index, **fields}

    if change.what == "start":
        yield event("start", content_block=_content(block))
    elif change.what == "delta":
        kind, key = _DELTAS[block.kind]
        yield event("delta", delta={"type": kind, key: change.text})
    else:
        if block.kind == "reasoning":
            yield event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield event("stop")


def _content(block: Block) -> Object:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        signature = _SIGNATURE if block.text else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    arguments = {}
    with suppress(ValueError):  # the call has only begun, or `max_tokens` has cut it
        arguments = json.loads(block.text)
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _totals(last: Update) -> Object:
    return {"usage": _usage(last)} | ({"warning": last.warning} if last.warning else {})


def _usage(update: Update) -> Object:
    """Anthropic's `input_tokens` leaves out those that were cached."""
    return {
        "input_tokens": update.prompt_tokens - update.cached_tokens,
        "cache_read_input_tokens": update.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": update.completion_tokens,
    }
