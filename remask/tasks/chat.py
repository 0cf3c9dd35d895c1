"""Chats and plain prompts, with their schemas, tools and thinking."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from remask.tasks.conversation import Ending, encode_conversation
from remask.tasks.model import CHARACTERS_A_TOKEN, Model, PreparedPrompt, stops_of
from remask.tasks.prefill import past_prefill
from remask.text.grammar.constraint import Constraint, Thinking
from remask.text.grammar.repetition import RepetitionGuard
from remask.text.output_parser import OutputParser
from remask.text.tools.formats import HERMES, CallForm
from remask.text.tools.parser import CallReader, RequiredCallReader
from remask_client import InvalidRequest, Request
from remask_client.chat import Message

# By `reasoning_effort`: the most tokens of thinking, and their greatest share of the answer.
_BUDGETS = {"instant": (0, 0), "low": (512, 0.25), "medium": (2048, 0.5), "high": (math.inf, 0.75)}
# The template gets these from the request's fields of the same names.
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


def prepare_prompt(request: Request, model: Model) -> PreparedPrompt:
    tokenizer = model.tokenizer
    model.refuse_far_too_long(len(request.prompt or ()) + len(request.suffix or ()))
    prompt = _ids(request.prompt, tokenizer.encode) or tokenizer.start_of_text()
    decode = tokenizer.decoder_for_stops(request.stop)
    parser = OutputParser(decode, stops_of(request), before=prompt)
    prepared = model.fit(request, prompt, parser, _ids(request.suffix, tokenizer.encode_suffix))
    return _constrained(prepared, request, model, HERMES, None)


def prepare_chat(request: Request, model: Model) -> PreparedPrompt:
    tokenizer, tools = model.tokenizer, request.callable_tools
    prompt, form, ending = encode_chat_request(request, model)
    shown = "\0".join([form.literals if tools else "", *request.stop])
    decode = tokenizer.decoder(shown, tokenizer.thought_ids or ())
    prepared = model.fit(request, prompt, OutputParser(decode))
    thinking = None if ending == "continued" else _thinking(request, model, prepared)
    stages = stops_of(request)
    if tools and request.tool_choice == "required" and request.parallel_tool_calls:
        stages.insert(0, RequiredCallReader(form, tools, prepared.max_tokens))
    elif tools:
        may_answer = request.is_structured and request.tool_choice == "auto"
        must_call = request.tool_choice != "auto"
        stages.insert(0, CallReader(form, tools, only_at_start=may_answer, must_call=must_call))
    marks = tokenizer.thought_marks
    label = marks.label if marks and thinking and not thinking.is_open else ""
    prepared.parser = OutputParser(decode, stages, prompt if ending == "continued" else (), label)
    last = (request.messages or ())[-1]
    prefill = last["content"] if ending == "continued" and last["role"] == "assistant" else ""
    return _constrained(prepared, request, model, form, thinking, prefill)


def encode_chat_request(request: Request, model: Model) -> tuple[list[int], CallForm, Ending]:
    # All tools are shown whatever `tool_choice` allows, so that the prefix stays cached.
    messages, tools = list(request.messages or ()), request.tools
    variables = _variables(request, model)
    model.refuse_far_too_long(sum(map(_size, messages)))
    model.refuse_far_too_long(len(json.dumps(tools, ensure_ascii=False)))
    ending = _ending(request, messages)
    is_blank = not (messages[-1]["content"] or messages[-1].get("reasoning_content"))
    if ending == "continued" and is_blank and not request.continue_final_message:
        messages, ending = messages[:-1], "new turn"
    if ending != "continued" or messages[-1]["role"] != "user":
        messages = _with_schema(messages, request, model)
    return *encode_conversation(model.tokenizer, messages, tools, variables, ending), ending


def _ending(request: Request, messages: list[Message]) -> Ending:
    last, continues = messages[-1], request.continue_final_message
    if continues and request.add_generation_prompt:
        raise InvalidRequest("continue_final_message and add_generation_prompt can't both be true")
    if continues and "tool_calls" in last:
        raise InvalidRequest("continue_final_message can't continue a message with tool_calls")
    if continues is None and not request.add_generation_prompt:
        continues = len(messages) > 1 and last["role"] == "assistant" and "tool_calls" not in last
    if continues:
        return "continued"
    return "closed" if request.add_generation_prompt is False else "new turn"


def _variables(request: Request, model: Model) -> dict[str, Any]:
    variables = dict(request.chat_template_kwargs or {})
    for name in variables.keys() & _OWN_VARIABLES:
        raise InvalidRequest(f"chat_template_kwargs can't set {name}: it is a field of the request")
    if effort := request.reasoning_effort:
        thinks = effort != "instant"
        if bool(variables.get("enable_thinking", thinks)) != thinks:
            raise InvalidRequest(
                f"reasoning_effort {effort} contradicts enable_thinking in chat_template_kwargs"
            )
        if model.tokenizer.think_ids:
            variables["enable_thinking"] = thinks
    return variables


def _constrained(
    prepared: PreparedPrompt,
    request: Request,
    model: Model,
    form: CallForm,
    thinking: Thinking | None,
    prefill: str = "",
) -> PreparedPrompt:
    tokenizer, matcher, as_text = model.tokenizer, None, None
    if request.is_structured or request.callable_tools:
        matcher, warning = tokenizer.grammars.for_request(request, form)
        as_text = tokenizer.grammars.compiler.as_text
        if prefill and request.is_structured and request.tool_choice in ("auto", "none"):
            matcher = past_prefill(matcher, prefill, request, tokenizer)
        prepared.warning = "; ".join(filter(None, (prepared.warning, warning))) or None
        prepared.stop_ids = model.bundle.stop_ids  # the grammar allows these only at its end
    elif request.tools and tokenizer.follows_grammars:
        matcher = tokenizer.grammars.without_calls(request.tools, form)
        prepared.stop_ids = model.bundle.stop_ids
    if matcher or thinking:
        prepared.constraint = Constraint(
            tokenizer.size, prepared.stop_ids, matcher, thinking, as_text=as_text
        )
        must_call = request.tool_choice not in ("auto", "none")
        is_json = request.json_schema is not None or must_call
        if matcher and is_json and request.regex is None:
            prompt = "".join(map(chr, prepared.prompt))
            prepared.constraint.repetition = RepetitionGuard(
                model.exits, tokenizer.bytes_of, prompt
            )
    return prepared


def _with_schema(messages: list[Message], request: Request, model: Model) -> list[Message]:
    """A model that has read the schema fills it in better. One that crowds the chat is left out."""
    last = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=None)
    if request.json_schema is None or last is None:
        return messages
    schema = json.dumps(request.json_schema, ensure_ascii=False)
    texts = [schema, *(message["content"] for message in messages)]
    room = model.context * 0.6
    is_shown = (
        request.json_schema.keys() - {"type"}
        and len(schema) < room * CHARACTERS_A_TOKEN
        and sum(len(model.tokenizer.encode_suffix(text)) for text in texts) < room
    )
    ask = f"Answer in JSON that fits this schema: {schema}" if is_shown else "Answer in JSON."
    asked = messages[last] | {"content": f"{messages[last]['content']}\n\n{ask}"}
    return [*messages[:last], asked, *messages[last + 1 :]]


def _thinking(request: Request, model: Model, prepared: PreparedPrompt) -> Thinking | None:
    tokenizer = model.tokenizer
    is_open = tokenizer.thinking_state(prepared.prompt)
    is_on = is_open or (request.chat_template_kwargs or {}).get("enable_thinking")
    if not (ids := tokenizer.thought_ids if is_on else tokenizer.think_ids):
        return None
    is_held = request.is_structured or request.callable_tools  # so it must get to its answer
    effort = request.reasoning_effort or ("medium" if is_held else None)
    if is_open is False or (is_held and effort == "instant" and not is_open):
        return None
    most, share = _BUDGETS[effort] if effort else (math.inf, 1)
    newlines = map(tokenizer.encode_suffix, ("\n", "\n\n"))
    blanks = {each[-1] for each in newlines if each and not tokenizer.decode(each[-1:]).strip("\n")}
    return Thinking(*ids, bool(is_open), min(most, share * prepared.max_tokens), blanks)


def _size(message: Message) -> int:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    texts = [message.get(key, "") for key in ("content", "reasoning_content", "name")]
    return 1 + sum(map(len, texts)) + sum(len(f["name"]) + len(f["arguments"]) for f in functions)


def _ids(given: str | Sequence[int] | None, encode: Callable[[str], list[int]]) -> list[int]:
    return encode(given) if isinstance(given, str) else list(given or ())
