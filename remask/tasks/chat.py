"""Prepares chats and plain prompts, with their schemas, tools and thinking."""

import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from remask.images.pictures import Picture
from remask.tasks.conversation import Ending, encode_conversation
from remask.tasks.prompt_builder import (
    CHARACTERS_A_TOKEN,
    PreparedPrompt,
    PromptBuilder,
    stop_stages,
)
from remask.text import harmony
from remask.text.grammar.constraint import Constraint, RepetitionGuard, Thinking
from remask.text.output_parser import OutputParser
from remask.text.tokenizer import Tokenizer
from remask.text.tools.formats import HERMES, CallForm
from remask.text.tools.parser import CallReader, RequiredCallReader
from remask_client import InvalidRequest, Request
from remask_client.chat import Message
from remask_client.errors import blame

if TYPE_CHECKING:
    from llguidance import LLMatcher

# By `reasoning_effort`: the most tokens of thinking, and their greatest share of the answer.
_BUDGETS = {"instant": (0, 0), "low": (512, 0.25), "medium": (2048, 0.5), "high": (math.inf, 0.75)}
# The template gets these from the request's fields of the same names.
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")

# A string, perhaps unfinished; a separator that something follows; or other whitespace.
_JSON_PARTS = re.compile(r'("(?:[^"\\]|\\.)*"?)|([,:])(?:\s+|(?=.))|\s+', re.DOTALL)
_JSON_START = re.compile(r'[\s\[]*(\{\s*("|$)|["\d-]|true|false|null)')


def prepare_prompt(request: Request, builder: PromptBuilder) -> PreparedPrompt:
    tokenizer = builder.tokenizer
    builder.refuse_far_too_long(len(request.prompt or ()) + len(request.suffix or ()))
    prompt = _ids(request.prompt, tokenizer.encode) or tokenizer.start_of_text()
    decode = tokenizer.decoder(request.stop)
    suffix = _ids(request.suffix, tokenizer.encode_suffix)
    prepared = builder.fit(
        request, prompt, lambda: OutputParser(decode, stop_stages(request), prompt), suffix
    )
    return _constrained(prepared, request, builder, HERMES, None)


def prepare_chat(
    request: Request, builder: PromptBuilder, pictures: Sequence[Picture] = ()
) -> PreparedPrompt:
    tokenizer, tools = builder.tokenizer, request.callable_tools
    prompt, form, ending = encode_chat_request(request, builder, pictures)
    shown = [form.literals if tools else "", *request.stop]
    hidden: Sequence[int] = tokenizer.thought_ids or ()
    if form.is_harmony:
        hidden = [tokenizer.added_ids[each] for each in harmony.TOKENS]
        form = form._replace(lead=harmony.END + harmony.ASSISTANT if ending == "continued" else "")
    decode = tokenizer.decoder(shown, hidden)

    def make_parser() -> OutputParser:
        readers = [_call_reader(request, form, max_tokens)] if tools else []
        before = prompt if ending == "continued" else ()
        stages = [*readers, *stop_stages(request)]
        if form.is_harmony:
            return harmony.HarmonyParser(
                decode, stages, before, tokenizer.spell, tokenizer.added_ids
            )
        return OutputParser(decode, stages, before, label)

    prepared = builder.fit(request, prompt, make_parser)
    prepared.pictures = pictures
    thinking = None if ending == "continued" else _thinking(request, builder, prepared)
    max_tokens, marks = prepared.max_tokens, tokenizer.thought_marks
    label = marks.label if marks and thinking and not thinking.is_open else ""
    last = (request.messages or ())[-1]
    prefill = last["content"] if ending == "continued" and last["role"] == "assistant" else ""
    return _constrained(prepared, request, builder, form, thinking, prefill)


def answer_as_chat(request: Request, builder: PromptBuilder, missing: str) -> PreparedPrompt:
    """The fallback for a code task whose message lacks the markup that the task reads."""
    prepared = prepare_chat(request, builder)
    prepared.warning = f"the message has no {missing}, and was answered as a chat"
    return prepared


def last_user_text(request: Request) -> str:
    return next((m["content"] for m in reversed(request.messages or ()) if m["role"] == "user"), "")


def _call_reader(request: Request, form: CallForm, max_tokens: int) -> CallReader:
    tools, must_call = request.callable_tools, request.tool_choice != "auto"
    if request.tool_choice == "required" and request.parallel_tool_calls:
        return RequiredCallReader(form, tools, max_tokens)
    may_answer = request.is_structured and not must_call
    return CallReader(form, tools, only_at_start=may_answer, must_call=must_call)


def encode_chat_request(
    request: Request, builder: PromptBuilder, pictures: Sequence[Picture] = ()
) -> tuple[list[int], CallForm, Ending]:
    # All tools are shown whatever `tool_choice` allows, so that the prefix stays cached.
    messages, tools = list(request.messages or ()), request.tools
    variables = _variables(request, builder)
    builder.refuse_far_too_long(sum(map(_size, messages)))
    builder.refuse_far_too_long(len(json.dumps(tools, ensure_ascii=False)))
    ending = _ending(request, messages)
    is_blank = not (messages[-1]["content"] or messages[-1].get("reasoning_content"))
    if ending == "continued" and is_blank and not request.continue_final_message:
        messages, ending = messages[:-1], "new turn"
    if ending != "continued" or messages[-1]["role"] != "user":
        messages = _with_schema(messages, request, builder)
    encode = partial(encode_conversation, builder.tokenizer, messages, tools, variables, ending)
    if not (pictures and builder.images):
        return *encode(), ending
    prompt, form = encode(builder.images.for_template)
    return builder.images.expand(prompt, pictures), form, ending


@blame("continue_final_message")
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


@blame("chat_template_kwargs")
def _variables(request: Request, builder: PromptBuilder) -> dict[str, Any]:
    variables = dict(request.chat_template_kwargs or {})
    for name in variables.keys() & _OWN_VARIABLES:
        raise InvalidRequest(f"chat_template_kwargs can't set {name}: it is a field of the request")
    if effort := request.reasoning_effort:
        thinks = effort != "instant"
        if bool(variables.get("enable_thinking", thinks)) != thinks:
            problem = f"{effort} contradicts enable_thinking in chat_template_kwargs"
            raise InvalidRequest(f"reasoning_effort {problem}", "reasoning_effort")
        if builder.tokenizer.think_ids:
            variables["enable_thinking"] = thinks
        if known := builder.tokenizer.effort_names.get(effort):
            variables.setdefault("reasoning_effort", known)
    return variables


def _constrained(
    prepared: PreparedPrompt,
    request: Request,
    builder: PromptBuilder,
    form: CallForm,
    thinking: Thinking | None,
    prefill: str = "",
) -> PreparedPrompt:
    tokenizer, matcher, as_text = builder.tokenizer, None, None
    if request.is_structured or request.callable_tools:
        matcher, warning = tokenizer.grammars.for_request(request, form)
        as_text = tokenizer.grammars.compiler.as_text
        if prefill and request.is_structured and request.tool_choice in ("auto", "none"):
            matcher = past_prefill(matcher, prefill, request, tokenizer)
        prepared.warn(warning)
        prepared.stop_ids = tokenizer.stop_ids  # the grammar allows these only at its end
    elif request.tools and tokenizer.follows_grammars:
        matcher = tokenizer.grammars.without_calls(request.tools, form)
        prepared.stop_ids = tokenizer.stop_ids
    if matcher or thinking:
        prepared.constraint = Constraint(
            tokenizer.size, prepared.stop_ids, matcher, thinking, as_text=as_text
        )
        must_call = request.tool_choice not in ("auto", "none")
        is_json = request.json_schema is not None or must_call
        if matcher and is_json and request.regex is None:
            prompt = "".join(map(chr, prepared.prompt))
            prepared.constraint.repetition = RepetitionGuard(
                builder.exits, tokenizer.bytes_of, prompt
            )
    return prepared


def _with_schema(
    messages: list[Message], request: Request, builder: PromptBuilder
) -> list[Message]:
    """Append the schema to the last user message, if it fits: that improves the answers."""
    last = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=None)
    if request.json_schema is None or last is None:
        return messages
    schema = json.dumps(request.json_schema, ensure_ascii=False)
    texts = [schema, *(message["content"] for message in messages)]
    room = builder.context * 0.6
    is_shown = (
        request.json_schema.keys() - {"type"}
        and len(schema) < room * CHARACTERS_A_TOKEN
        and sum(len(builder.tokenizer.encode_suffix(text)) for text in texts) < room
    )
    ask = f"Answer in JSON that fits this schema: {schema}" if is_shown else "Answer in JSON."
    asked = messages[last] | {"content": f"{messages[last]['content']}\n\n{ask}"}
    return [*messages[:last], asked, *messages[last + 1 :]]


def _thinking(
    request: Request, builder: PromptBuilder, prepared: PreparedPrompt
) -> Thinking | None:
    tokenizer = builder.tokenizer
    is_open = tokenizer.thinking_state(prepared.prompt)
    is_on = is_open or (request.chat_template_kwargs or {}).get("enable_thinking")
    if not (ids := tokenizer.thought_ids if is_on else tokenizer.think_ids):
        return None
    is_held = request.is_structured or request.callable_tools  # thinking must leave room
    effort = request.reasoning_effort or ("medium" if is_held else None)
    if is_open is False or (is_held and effort == "instant" and not is_open):
        return None
    most, share = _BUDGETS[effort] if effort else (math.inf, 1)
    budget = min(most, share * prepared.max_tokens)
    if tokenizer.usual_form.is_harmony:
        around = map(tokenizer.encode_suffix, (harmony.ANALYSIS, harmony.ASSISTANT + harmony.FINAL))
        return Thinking(*ids, False, budget, (), *around)
    newlines = map(tokenizer.encode_suffix, ("\n", "\n\n"))
    blanks = {each[-1] for each in newlines if each and not tokenizer.decode(each[-1:]).strip("\n")}
    return Thinking(*ids, bool(is_open), budget, blanks)


def _size(message: Message) -> int:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    texts = [message.get(key, "") for key in ("content", "reasoning_content", "name")]
    return 1 + sum(map(len, texts)) + sum(len(f["name"]) + len(f["arguments"]) for f in functions)


def _ids(given: str | Sequence[int] | None, encode: Callable[[str], list[int]]) -> list[int]:
    return encode(given) if isinstance(given, str) else list(given or ())


def past_prefill(
    matcher: "LLMatcher", prefill: str, request: Request, tokenizer: Tokenizer
) -> "LLMatcher":
    """Advance a grammar past a prefilled answer, unless that is a lead-in like "Here it is: "."""
    after = tokenizer.grammars.compiler.after
    if request.json_schema is None:
        ahead = after(matcher, prefill)
        return ahead if ahead and not ahead.is_accepting() else matcher
    if ahead := after(matcher, _respaced(prefill.lstrip())):
        return ahead
    if not (begun := _unclosed(prefill)):
        return matcher
    if ahead := after(matcher, _respaced(begun)):
        return ahead
    if not _JSON_START.match(begun):
        return matcher
    raise InvalidRequest(
        "messages: the last one starts JSON that json_schema can't continue. "
        "Its values must fit, and its keys must come in the schema's order",
        "messages",
    )


def _respaced(text: str) -> str:
    """Rewrite JSON with the only whitespace and string escapes that our grammars allow."""

    def spell(match: re.Match[str]) -> str:
        if not match[1]:
            return f"{match[2]} " if match[2] else ""
        with suppress(ValueError):  # an unfinished string, or half of a surrogate pair
            return json.dumps(json.loads(match[1]), ensure_ascii=False).encode().decode()
        return match[1]

    return _JSON_PARTS.sub(spell, text)


def _unclosed(text: str) -> str:
    """The text from its first bracket that is never closed."""
    opened = []
    for match in re.finditer(r'"(?:[^"\\\n]|\\.){0,4096}"|[][{}]', text):
        if match[0] in "[{":
            opened.append(match.start())
        elif match[0] in "]}":
            del opened[-1:]
    return text[opened[0] :] if opened else ""
