"""Chats and plain prompts, with their schemas, tools and thinking."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from remask.tasks.model import Model, PreparedPrompt, stops_of
from remask.tasks.tools import present
from remask.text.constraint import Constraint, Thinking
from remask.text.output_parser import OutputParser
from remask.text.repetition import RepetitionGuard
from remask.text.stream import Decode
from remask.text.tool_calls import OWN_FORM, CallForm, CallReader
from remask_client import Request
from remask_client.chat import Message

# By `reasoning_effort`: the most tokens of thinking, and their greatest share of the answer.
_BUDGETS = {"instant": (0, 0), "low": (512, 0.25), "medium": (2048, 0.5), "high": (math.inf, 0.75)}


def prepare_prompt(request: Request, model: Model) -> PreparedPrompt:
    tokenizer = model.tokenizer
    model.refuse_far_too_long(len(request.prompt or ()) + len(request.suffix or ()))
    prompt = _ids(request.prompt, tokenizer.encode) or tokenizer.start_of_text()
    parser = OutputParser(tokenizer.decode, stops_of(request), before=prompt)
    prepared = model.fit(request, prompt, parser, _ids(request.suffix, tokenizer.encode_suffix))
    return _constrained(prepared, request, model, OWN_FORM, None)


def prepare_chat(request: Request, model: Model) -> PreparedPrompt:
    tokenizer, messages = model.tokenizer, list(request.messages or ())
    model.refuse_far_too_long(sum(map(_size, messages)))
    prefill = ""
    if messages[1:] and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        prefill = messages.pop()["content"]
    offered = request.callable_tools
    model.refuse_far_too_long(len(json.dumps(offered, ensure_ascii=False)))
    messages, form, variables = present(tokenizer, messages, offered)
    variables |= _thinking_switch(request, model, prefill)
    prompt = tokenizer.encode_chat(_with_schema(messages, request, model), prefill, **variables)
    stages = stops_of(request)
    decode: Decode = tokenizer.decode
    if offered:
        stages.insert(0, CallReader(form, only_at_start=request.is_structured))
    if offered or tokenizer.think_ids:
        decode = tokenizer.decoder(
            "".join(form) if offered else "", hidden=tokenizer.think_ids or ()
        )
    prepared = model.fit(request, prompt, OutputParser(decode, stages, prompt if prefill else ()))
    thinking = None if prefill else _thinking(request, model, prepared)
    return _constrained(prepared, request, model, form, thinking)


def _constrained(
    prepared: PreparedPrompt,
    request: Request,
    model: Model,
    form: CallForm,
    thinking: Thinking | None,
) -> PreparedPrompt:
    matcher = None
    if request.is_structured or request.callable_tools:
        matcher = model.tokenizer.grammars.for_request(request, form)
        prepared.stop_ids = model.bundle.stop_ids  # the grammar allows these only at its end
    if matcher or thinking:
        prepared.constraint = Constraint(model.tokenizer.size, prepared.stop_ids, matcher, thinking)
        is_json = request.json_schema is not None or request.tool_choice != "auto"
        if matcher and is_json and request.regex is None:
            prompt = "".join(map(chr, prepared.prompt))
            prepared.constraint.repetition = RepetitionGuard(
                model.exits, model.tokenizer.bytes_of, prompt
            )
    return prepared


def _with_schema(messages: list[Message], request: Request, model: Model) -> list[Message]:
    """A model that has read the schema fills it in better. One that crowds the chat is left out."""
    last = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=None)
    if request.json_schema is None or last is None:
        return messages
    schema = json.dumps(request.json_schema, ensure_ascii=False)
    texts = [schema, *(message["content"] for message in messages)]
    is_shown = request.json_schema.keys() - {"type"} and (
        sum(len(model.tokenizer.encode_suffix(text)) for text in texts) < model.context * 0.6
    )
    ask = f"Answer in JSON that fits this schema: {schema}" if is_shown else "Answer in JSON."
    asked = messages[last] | {"content": f"{messages[last]['content']}\n\n{ask}"}
    return [*messages[:last], asked, *messages[last + 1 :]]


def _thinking_switch(request: Request, model: Model, prefill: str) -> dict[str, Any]:
    if not model.tokenizer.think_ids or not (prefill or request.reasoning_effort):
        return {}
    return {"enable_thinking": not prefill and request.reasoning_effort != "instant"}


def _thinking(request: Request, model: Model, prepared: PreparedPrompt) -> Thinking | None:
    if not (ids := model.tokenizer.think_ids):
        return None
    opening, closing = ids
    is_open = model.tokenizer.thinking_state(prepared.prompt)
    is_held = request.is_structured or request.callable_tools  # so it must get to its answer
    effort = request.reasoning_effort or ("medium" if is_held else None)
    if is_open is False or (is_held and effort == "instant" and not is_open):
        return None
    most, share = _BUDGETS[effort] if effort else (math.inf, 1)
    return Thinking(opening, closing, bool(is_open), min(most, share * prepared.max_tokens))


def _size(message: Message) -> int:
    calls = message.get("tool_calls", ())
    return 1 + len(message["content"]) + sum(len(call["function"]["arguments"]) for call in calls)


def _ids(given: str | Sequence[int] | None, encode: Callable[[str], list[int]]) -> list[int]:
    return encode(given) if isinstance(given, str) else list(given or ())
