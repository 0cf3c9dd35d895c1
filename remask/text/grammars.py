"""Writes llguidance's grammars for structured output and tool calls, and compiles them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from remask.text.argument_grammars import argument_rules
from remask.text.call_forms import CALL_ID, ID_PATTERN, CallForm
from remask.text.escaping import any_of
from remask.text.lark import ANY, json_rule, pattern, quote, without
from remask.text.schemas import Schema, fit_schema, moved
from remask_client import InvalidRequest, Request
from remask_client.chat import Tool

_LIMITS = LLParserLimits(verbose_errors=False)
_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call, though its template does not


class Grammars:
    def __init__(
        self, tokenizer_json: str, vocab: int, stop_ids: Sequence[int], added: Mapping[str, int]
    ) -> None:
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, vocab, list(stop_ids) or None)
        except ValueError as error:
            raise InvalidRequest(
                f"this model's tokenizer can't follow a grammar: {error}"
            ) from None
        self._special = {
            s: id_ for s, id_ in added.items() if self._tokenizer.is_special_token(id_)
        }
        self._spellings, self._stop_ids = any_of(self._special), stop_ids

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token]).removeprefix(b"\xff")  # marks special tokens

    def starting_with(self, lead: str) -> LLMatcher:
        return self._compile("the prompt's end", f"start: TEXT\nTEXT: {quote(lead)} {ANY}")

    def matching(self, regex: str) -> LLMatcher:
        return self._compile("regex", f"start: {pattern(regex)}")

    def for_request(self, request: Request, form: CallForm) -> LLMatcher:
        name, answer = _answer_rule(request)
        if not (tools := request.callable_tools):
            return self._compile(name, f"start: answer\nanswer: {answer}")
        has_choice = request.tool_choice == "auto"
        if form.syntax != "json":
            self._check_schemas(tools)
        try:
            if has_choice and request.json_schema is not None and not form.tag:
                start = json_rule(_answer_or_call(request.json_schema, tools, form))
                return self._compile(name, f"start: {start}")
            start = self._start(tools, form, answer) if has_choice else self._only_calls(form)
            return self._compile(name or "tools", f"{start}\n{self._calls(tools, form, request)}")
        except InvalidRequest:
            self._check_schemas(tools)
            for tool in tools:
                self._compile(_parameters_of(tool), self._arguments("start", tool, form))
            raise

    def _check_schemas(self, tools: Sequence[Tool]) -> None:
        """Names the tool whose schema is invalid, or can't be enforced in any syntax."""
        for tool in tools:
            self._compile(_parameters_of(tool), f"start: {json_rule(_schema(tool))}")

    def _only_calls(self, form: CallForm) -> str:
        lead = f"{quote(form.lead)}? " if form.lead and form.tag else ""
        return f"start: {lead}{self._tag(form)} calls"

    def _start(self, tools: Sequence[Tool], form: CallForm, answer: str) -> str:
        tag = self._tag(form)
        if answer:
            return f"start: answer | {tag} calls\nanswer: {answer}"
        if not form.tag:
            heads = (quote(form.opening + tool["function"]["name"] + form.middle) for tool in tools)
            text = f"TEXT: /(?s:.+)/ & ~(({' | '.join(heads)}) {ANY})"
            return f"start: TEXT? | {tag} calls\n{text}"
        if form.tag not in self._special:
            return f"start: TEXT | head calls\nTEXT: {ANY}\nhead[lazy]: TEXT {tag}"
        # Spelt out in other tokens, the tag would look like a call and not be held to the form.
        return f"start: TEXT? ({tag} calls)?\nTEXT: /(?s:.+)/ & {without(form.tag)}"

    def _tag(self, form: CallForm) -> str:
        if not form.tag and _PYTHON_TAG in self._special:
            return f"{self._literal(_PYTHON_TAG)}?"
        return self._literal(form.tag)

    def _calls(self, tools: Sequence[Tool], form: CallForm, request: Request) -> str:
        def call(before: str) -> str:
            heads = (self._literal(before + t["function"]["name"] + form.middle) for t in tools)
            return " | ".join(f"{head} arguments{n}" for n, head in enumerate(heads))

        may_repeat = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        more = (
            f"({self._literal(form.between)} ({call('')}))*" if may_repeat and form.between else ""
        )
        ends_otherwise = form.end in self._special and self._special[form.end] not in self._stop_ids
        end = f"{self._literal(form.end)}?" if ends_otherwise else ""
        rules = [self._arguments(f"arguments{n}", tool, form) for n, tool in enumerate(tools)]
        calls = f"calls: ({call(form.opening)}) {more} {self._literal(form.closing)} {end}"
        return "\n".join([calls, *rules])

    def _arguments(self, name: str, tool: Tool, form: CallForm) -> str:
        schema = _schema(tool)
        try:
            return argument_rules(name, schema, form, self._literal)
        except InvalidRequest as error:
            raise InvalidRequest(f"unsupported {_parameters_of(tool)}: {error}") from None

    def _literal(self, text: str) -> str:
        def spell(part: str) -> str:
            pieces = filter(None, self._spellings.split(part))
            return " ".join(
                f"<[{self._special[p]}]>" if p in self._special else quote(p) for p in pieces
            )

        return f" /{ID_PATTERN}/ ".join(map(spell, text.split(CALL_ID)))

    def _compile(self, name: str, lark: str) -> LLMatcher:
        """llguidance lets go of the GIL meanwhile. Some faults show only in the first mask."""
        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error())
            cause = " ".join(re.split(r"\n *\d+ \|", cause)[0].split())[:300]
            raise InvalidRequest(f"unsupported {name}: {cause}")
        return matcher


def _answer_rule(request: Request) -> tuple[str, str]:
    if request.json_schema is not None:
        return "json_schema", json_rule(request.json_schema)
    if request.regex is not None:
        return "regex", pattern(request.regex)
    if request.choices:
        return "choices", "CHOICE\nCHOICE: " + " | ".join(map(quote, request.choices))
    return "", ""


def _schema(tool: Tool) -> Schema:
    function = tool["function"]
    parameters = function["parameters"]
    if parameters.get("type", "object") != "object":
        raise InvalidRequest(f"the parameters of {function['name']} must be of type object")
    takes_none = parameters.get("properties") == {} and not parameters.get("required")
    closed = {"additionalProperties": False} if takes_none else {}
    return {"type": "object", **closed, **parameters}


def _parameters_of(tool: Tool) -> str:
    return f"parameters of {tool['function']['name']}"


def _answer_or_call(answer: Mapping[str, Any], tools: Sequence[Tool], form: CallForm) -> Schema:
    """One schema for both, since a lexer can't tell a bare call from other JSON at its start."""
    name_key, arguments_key = json.loads(form.write([("", {})]).strip("[]"))
    branches = [moved(fit_schema(answer), "/anyOf/0")]
    for n, tool in enumerate(tools, 1):
        arguments = moved(fit_schema(_schema(tool)), f"/anyOf/{n}/properties/{arguments_key}")
        keys = {name_key: {"const": tool["function"]["name"]}, arguments_key: arguments}
        closed = {"required": list(keys), "additionalProperties": False}
        branches.append({"type": "object", "properties": keys, **closed})
    return {"anyOf": branches}
