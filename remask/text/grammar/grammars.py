"""Writes llguidance's grammars for structured output and tool calls."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from llguidance import LLMatcher

from remask.bundle.bundle import Vocabulary
from remask.text.cache import ResultCache
from remask.text.grammar.argument_grammars import argument_rules
from remask.text.grammar.compiler import GrammarCompiler, TooCostly
from remask.text.grammar.harmony_grammar import message_rules
from remask.text.grammar.lark import ANY, json_rule, pattern, quote, without
from remask.text.json_schema.schemas import (
    Schema,
    fit_schema,
    loosened,
    moved,
    wide_constants,
    without_spent_patterns,
    without_wide_constants,
)
from remask.text.template import any_of
from remask.text.tools.formats import CALL_ID, ID_PATTERN, CallForm
from remask_client import InvalidRequest, Request
from remask_client.chat import Tool
from remask_client.errors import blame

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call, though its template does not
_SHAPING = ("json_schema", "regex", "choices", "tools", "tool_choice", "parallel_tool_calls")


class Grammar(NamedTuple):
    matcher: LLMatcher
    warning: str | None = None  # what it doesn't enforce


class Grammars:
    def __init__(self, vocabulary: Vocabulary, size: int, added: Mapping[str, int]) -> None:
        self.compiler = GrammarCompiler(vocabulary, size, added)
        self._special, self._stop_ids = self.compiler.special, vocabulary.stop_ids
        self._spellings = any_of(self._special)
        self._cache = ResultCache[Grammar]()

    def without_calls(self, tools: Sequence[Tool], form: CallForm) -> LLMatcher:
        """A grammar that forbids tool calls, for a model that sees tools which it may not use."""
        if form.is_harmony:
            return self.compiler.compile_own("tools", self._messages([], form, ""))
        return self.compiler.compile_own("tools", f"start: TEXT?\n{_text_rule(tools, form)}")

    def starting_with(self, lead: str) -> LLMatcher:
        lark = f"start: TEXT\nTEXT: {quote(lead)} {ANY}"
        return self.compiler.compile_own("the prompt's end", lark)

    def matching(self, regex: str) -> LLMatcher:
        """Compile a trusted regex, without the sandbox."""
        return self.compiler.compile_own("regex", f"start: {pattern(regex)}")

    def for_request(self, request: Request, form: CallForm) -> Grammar:
        shape = json.dumps([getattr(request, name) for name in _SHAPING])
        key = request.cache_scope, hashlib.sha256(shape.encode()).digest(), form
        param = next(iter(request.structured_options), "tools")
        with self.compiler.for_one_request(), blame(param):
            matcher, warning = self._cache.get(
                key, lambda: self._compile_enforceable(request, form)
            )
        return Grammar(matcher.deep_copy(), warning)

    def _compile_enforceable(self, request: Request, form: CallForm) -> Grammar:
        if request.json_schema is not None:
            request = replace(request, json_schema=self._fitted(request.json_schema))
        with blame("tools"):
            tools = [_with(tool, self._fitted(_schema(tool))) for tool in request.callable_tools]
        try:
            return Grammar(self._compile(request, tools, form))
        except TooCostly:
            raise
        except InvalidRequest:
            found = [self._enforceable(tool, form) for tool in tools]
            if not any(dropped for _, dropped in found):
                raise
        notes = (f"{', '.join(sorted(keys))} in {_parameters_of(t)}" for t, keys in found if keys)
        matcher = self._compile(request, [tool for tool, _ in found], form)
        return Grammar(matcher, f"not enforced: {'; '.join(notes)}")

    def _fitted(self, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        return without_spent_patterns(schema, self.compiler.only_matches_among)

    def _compile(self, request: Request, tools: Sequence[Tool], form: CallForm) -> LLMatcher:
        name, answer = _answer_rule(request)
        has_choice = request.tool_choice == "auto" or not tools
        for tool in tools:
            if form.syntax != "json" or wide_constants(_schema(tool)):  # we write their rules
                self._check_schema(tool)
        if form.is_harmony:
            lark = self._messages(tools, form, answer if has_choice else None)
            return self.compiler.compile(name or "tools", lark)
        if not tools:
            return self.compiler.compile(name, f"start: answer\nanswer: {answer}")
        if has_choice and request.json_schema is not None and not form.tag:
            start = json_rule(_answer_or_call(request.json_schema, tools, form))
            return self.compiler.compile(name, f"start: {start}")
        start = self._start(tools, form, answer) if has_choice else self._only_calls(form)
        lark = f"{start}\n{self._calls(tools, form, request)}"
        return self.compiler.compile(name or "tools", lark)

    @blame("tools")
    def _enforceable(self, tool: Tool, form: CallForm) -> tuple[Tool, set[str]]:
        """Drop a tool's schema keywords that can't be enforced. Return the tool, and those."""
        name = _parameters_of(tool)

        def check(version: Tool) -> Tool:
            self._check_schema(version)
            self.compiler.compile(name, self._arguments("start", version, form))
            return version

        def can_match(regex: str) -> bool:
            schema = {"type": "string", "pattern": regex}
            return self.compiler.can_compile(name, f"start: {json_rule(schema)}")

        try:
            return check(tool), set()
        except InvalidRequest as error:
            if tool["function"].get("strict") or isinstance(error, TooCostly):
                raise
            for schema, dropped in loosened(_schema(tool), can_match):
                try:
                    return check(_with(tool, schema)), dropped
                except TooCostly:
                    raise
                except InvalidRequest:
                    continue
            raise

    @blame("tools")
    def _check_schema(self, tool: Tool) -> None:
        """Refuse a tool whose schema is invalid, or can't be enforced in any call format."""
        rule = json_rule(without_wide_constants(_schema(tool)))
        self.compiler.compile(_parameters_of(tool), f"start: {rule}")

    def _messages(self, tools: Sequence[Tool], form: CallForm, answer: str | None) -> str:
        names = [tool["function"]["name"] for tool in tools]
        rules = [self._arguments(f"arguments{n}", tool, form) for n, tool in enumerate(tools)]
        start = message_rules(names, answer, bool(form.lead), self._literal)
        return "\n".join([start, _text_rule(tools, form), *rules])

    def _only_calls(self, form: CallForm) -> str:
        lead = f"{quote(form.lead)}? " if form.lead and form.tag else ""
        return f"start: {lead}{self._tag(form)} calls"

    def _start(self, tools: Sequence[Tool], form: CallForm, answer: str) -> str:
        tag = self._tag(form)
        if answer:
            return f"start: answer | {tag} calls\nanswer: {answer}"
        if not form.tag:
            return f"start: TEXT? | {tag} calls\n{_text_rule(tools, form)}"
        if form.tag not in self._special:
            return f"start: TEXT | head calls\nTEXT: {ANY}\nhead[lazy]: TEXT {tag}"
        # Spelt out in other tokens, the tag would look like a call and not be held to the form.
        return f"start: TEXT? ({tag} calls)?\n{_text_rule(tools, form)}"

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


def _text_rule(tools: Sequence[Tool], form: CallForm) -> str:
    """The terminal TEXT, which matches any text that starts no tool call."""
    heads = (quote(form.opening + tool["function"]["name"] + form.middle) for tool in tools)
    no_call = without(form.tag) if form.tag else f"~(({' | '.join(heads)}) {ANY})"
    return f"TEXT: /(?s:.+)/ & {no_call}"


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


def _with(tool: Tool, parameters: Mapping[str, Any]) -> Tool:
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _parameters_of(tool: Tool) -> str:
    return f"parameters of {tool['function']['name']}"


def _answer_or_call(answer: Mapping[str, Any], tools: Sequence[Tool], form: CallForm) -> Schema:
    """One schema for an answer or a call: a lexer can't tell an untagged call from other JSON."""
    name_key, arguments_key = json.loads(form.write([("", {})]).strip("[]"))
    branches = [moved(fit_schema(answer), "/anyOf/0")]
    for n, tool in enumerate(tools, 1):
        arguments = moved(fit_schema(_schema(tool)), f"/anyOf/{n}/properties/{arguments_key}")
        keys = {name_key: {"const": tool["function"]["name"]}, arguments_key: arguments}
        closed = {"required": list(keys), "additionalProperties": False}
        branches.append({"type": "object", "properties": keys, **closed})
    return {"anyOf": branches}
