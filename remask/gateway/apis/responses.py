"""OpenAI's Responses API, translated to and from the one request type."""

import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import count
from typing import Annotated, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from remask.gateway.apis.content import Block, Blocks, Change, History
from remask.gateway.apis.fields import ListOf, Object, member, wrong_type
from remask.gateway.apis.handler import Call, EventStream, json_response
from remask.gateway.apis.openai_requests import Body
from remask.gateway.apis.refusals import Harmless, unsupported
from remask.gateway.apis.response_input import SEARCH, InputReader, Toolbox, custom_input, item_id
from remask.gateway.errors import ApiError
from remask_client import ContextLengthExceeded, Request, Update, wire

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", SEARCH: "tsc"}
_ANSWER_SHARE = 0.25  # the most of the context that truncation frees for the answer


class ResponsesBody(Body):
    refused: ClassVar[Harmless] = {
        **dict.fromkeys(["conversation", "prompt", "context_management", "image"], ()),
        **dict.fromkeys(["background", "diffusing", "top_logprobs"], (False,)),
        "n": (1,),
    }

    input: str | ListOf[Object] | None = Field(None, examples=["Hello!"])
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    truncation: Literal["auto", "disabled"] | None = None
    tools: ListOf[Object] | None = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None
    text: Object | None = None
    reasoning: Object | None = None
    include: ListOf[str] | None = None
    store: bool | None = None
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] | None = None


async def respond(call: Call) -> Response:
    answer = _Answer(call)
    if answer.body.stream:
        return EventStream(answer.stream(), answer.failure, True, answer.progress)
    batches = [events async for events in answer.events()]
    return json_response(batches[-1][-1]["response"])


async def count_input_tokens(call: Call) -> Response:
    prompt = _Prompt(call)
    tokens = await prompt.count(await prompt.request())
    return json_response({"object": "response.input_tokens", "input_tokens": tokens})


async def compact(call: Call) -> Response:
    advice = 'ask the model for a summary, or send truncation: "auto"'
    raise ApiError(400, f"Remask can't compact a conversation: {advice}", "unsupported_route")


class _Prompt:
    """The request that a body stands for."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.body = body = ResponsesBody.model_validate(call.given)
        self.model, self.backend = call.catalogue.find(body.model)
        body.parts.reads_images = call.reads_images
        if "message.output_text.logprobs" in (body.include or ()):
            raise unsupported("include", "logprobs are served by /v1/chat/completions only")
        if (body.text or {}).get("verbosity") not in (None, "medium"):
            body.warnings.append("ignored fields: text.verbosity")
        self.history = History()
        if previous := body.previous_response_id:
            _, earlier = call.store.get(call.api_key, previous, "previous_response_id")
            self.history = History(*earlier)
        self.tools = Toolbox(body.warnings)
        self.tools.add("tools", body.tools or [])
        self.reader = InputReader(call, self.history, body.parts, self.tools)
        self.reader.add(body.input)

    async def request(self) -> Request:
        """Build the request. `instructions` stay out of the history, so they aren't inherited."""
        if not (messages := self.history.messages()):
            raise ApiError(400, "input is empty", None, "input")
        texts = [self.body.instructions]
        if messages[0]["role"] == "system":
            texts.append(messages.pop(0)["content"])
        content = "\n\n".join(filter(None, texts))
        system = [{"role": "system", "content": content}] if content else []
        if self.body.truncation == "auto":
            messages = await self._newest_that_fit(system, messages)
        return self._request_for(system + messages)

    async def count(self, request: Request) -> int:
        return len((await self.backend.query(wire.tokenize_query(request))).token_ids)

    async def _newest_that_fit(self, system: list[Object], messages: list[Object]) -> list[Object]:
        """Drop the oldest turns until the chat fits. A tool call is dropped with its results."""
        context = (await self.backend.describe())["max_context"]
        room = context - min(self.body.max_output_tokens or context, _ANSWER_SHARE * context)
        starts = [n for n, message in enumerate(messages) if n == 0 or message["role"] != "tool"]

        async def fits(start: int) -> bool:
            try:
                return await self.count(self._request_for(system + messages[start:])) <= room
            except ContextLengthExceeded:
                return False

        if len(starts) < 2 or await fits(0):
            return messages
        too_early, late_enough = 0, len(starts) - 1
        while late_enough - too_early > 1:
            middle = (too_early + late_enough) // 2
            if await fits(starts[middle]):
                late_enough = middle
            else:
                too_early = middle
        return messages[starts[late_enough] :]

    def _request_for(self, messages: list[Object]) -> Request:
        body = self.body
        continues = None if self.reader.is_open else bool(body.continue_final_message)
        chat = body.as_chat(
            messages=messages,
            max_tokens=body.max_output_tokens,
            continue_final_message=continues,
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=_response_format(body.text or {}),
            reasoning_effort=(body.reasoning or {}).get("effort"),
            **self.tools.fields(body.tool_choice),
        )
        (request,) = chat.requests(None, self._call.id, self._call.api_key)
        return request


def _response_format(text: Object) -> Object | None:
    form = member(text, "text.format", dict, None)
    if form and form.get("type") not in ("text", "json_object", "json_schema"):
        raise wrong_type("text.format", form, "use text, json_object or json_schema")
    return form and {"type": form["type"], "json_schema": form}


class _Answer:
    def __init__(self, call: Call) -> None:
        self._call, self._prompt = call, _Prompt(call)
        self.body = body = self._prompt.body
        self._tools, self._blocks, self._numbers = self._prompt.tools, Blocks(), count()
        self._has_begun = False
        self._sent_input = 0  # characters, of the open call of a custom tool
        self._response: Object = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._prompt.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "max_output_tokens": body.max_output_tokens,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": {"format": {"type": "text"}} | (body.text or {}),
            "reasoning": body.reasoning,
            "truncation": body.truncation or "disabled",
            "store": body.store is not False,
            "metadata": body.metadata or {},
        }

    async def stream(self) -> AsyncGenerator[list[Object], None]:
        """Stream the events. A full context is an event too, since Codex ignores status 400."""
        try:
            async with aclosing(self.events()) as batches:
                async for events in batches:
                    yield events
        except ContextLengthExceeded as error:
            yield [*self.progress(), self.failure(ApiError.of(error))]

    async def events(self) -> AsyncGenerator[list[Object], None]:
        """Yield the events in lists, one for each update. The last has the whole response."""
        request = await self._prompt.request()
        self._response |= {"temperature": request.temperature, "top_p": request.top_p}
        async with aclosing(self._prompt.backend.call(request, bool(self.body.stream))) as updates:
            async for update in updates:
                events = [] if self._has_begun else self.progress()
                for change in self._blocks.add(update):
                    events += self._changed(change)
                if update.finish_reason:
                    response = self._finish(self.body.with_warnings(update))
                    events.append(self._event(response["status"], response=response))
                if events:
                    yield events

    def progress(self) -> list[Object]:
        """The stream's opening events, and on later calls its heartbeat."""
        names = ["in_progress"] if self._has_begun else ["created", "in_progress"]
        self._has_begun = True
        return [self._event(name, response=self._response) for name in names]

    def failure(self, error: ApiError) -> Object:
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        if error.code == ContextLengthExceeded.code:
            code = ContextLengthExceeded.code
        cause = {"code": code, "message": error.body()["error"]["message"]}
        return self._event("failed", response=self._response | {"status": "failed", "error": cause})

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
        if last.warning:
            response["warning"] = last.warning
        if response["store"]:
            self._prompt.reader.add(response["output"])
            self._call.store.put(self._call.api_key, response, self._prompt.history.messages())
        return response

    def _changed(self, change: Change) -> Iterator[Object]:
        block = change.block
        if change.what == "start":
            item = self._item(block, is_done=False)
            yield self._event("output_item.added", output_index=block.index, item=item)
        place: Object = {"output_index": block.index, "item_id": self._id(block)}
        if block.kind == "call":
            yield from self._call_events(change, place)
        else:
            yield from self._text_events(change, place | {"content_index": 0})
        if change.what == "stop":
            item = self._item(block, is_done=True)
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _text_events(self, change: Change, place: Object) -> Iterator[Object]:
        block, part = change.block, _part(change.block)
        more: Object = {"logprobs": []} if block.kind == "text" else {}
        if change.what == "start":
            yield self._event("content_part.added", **place, part=part)
        elif change.what == "delta":
            yield self._event(f"{part['type']}.delta", **place, delta=change.text, **more)
        else:
            yield self._event(f"{part['type']}.done", **place, text=block.text, **more)
            yield self._event("content_part.done", **place, part=part)

    def _call_events(self, change: Change, place: Object) -> Iterator[Object]:
        block = change.block
        match self._tools.kind_of(block.name), change.what:
            case "function", "delta":
                yield self._event("function_call_arguments.delta", **place, delta=change.text)
            case "function", "stop":
                done = {"name": self._item(block, is_done=True)["name"], "arguments": block.text}
                yield self._event("function_call_arguments.done", **place, **done)
            case "custom", "delta":
                if new := custom_input(block.text)[self._sent_input :]:
                    self._sent_input += len(new)
                    yield self._event("custom_tool_call_input.delta", **place, delta=new)
            case "custom", "stop":
                self._sent_input, whole = 0, custom_input(block.text)
                yield self._event("custom_tool_call_input.done", **place, input=whole)

    def _item(self, block: Block, is_done: bool) -> Object:
        status = ("incomplete" if block.is_cut else "completed") if is_done else "in_progress"
        item: Object = {"id": self._id(block), "status": status}
        if block.kind == "call":
            item["call_id"] = f"call_{block.id}"
            return item | self._tools.call_item(block.name, block.text)
        item["content"] = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _id(self, block: Block) -> str:
        kind = self._tools.kind_of(block.name) if block.kind == "call" else block.kind
        return item_id(_ID_PREFIXES[kind], self._response["id"], block.index)

    def _event(self, event: str, /, **fields: object) -> Object:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}


def _part(block: Block) -> Object:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
