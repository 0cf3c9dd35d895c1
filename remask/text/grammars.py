"""Writes llguidance's grammars for structured output and tool calls, and compiles them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from remask.text.schemas import fit_schema
from remask.text.tool_calls import CallForm
from remask_client import InvalidRequest, Request
from remask_client.chat import Tool

_LIMITS = LLParserLimits(verbose_errors=False)
_ANY = "/(?s:.*)/"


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
        self._spellings = re.compile(f"({'|'.join(map(re.escape, self._special)) or '(?!)'})")

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token]).removeprefix(b"\xff")  # marks special tokens

    def starting_with(self, lead: str) -> LLMatcher:
        return self._compile("the prompt's end", f"start: TEXT\nTEXT: {_quote(lead)} {_ANY}")

    def matching(self, regex: str) -> LLMatcher:
        return self._compile("regex", f"start: {_regex(regex)}")

    def for_request(self, request: Request, form: CallForm) -> LLMatcher:
        name, answer = _answer_rule(request)
        if not (tools := request.callable_tools):
            return self._compile(name, f"start: answer\nanswer: {answer}")
        rules = self._call_rules(tools, form, request)
        if request.tool_choice != "auto":
            rules = f"start: {self._literal(form.tag)} calls\n{rules}"
        elif answer:
            rules = f"start: answer | {self._literal(form.tag)} calls\nanswer: {answer}\n{rules}"
        else:
            rules = f"{self._text_or_calls(form.tag)}\n{rules}"
        try:
            return self._compile(name or "tools", rules)
        except InvalidRequest:
            for tool in tools:  # to name the one at fault
                name = f"parameters of {tool['function']['name']}"
                self._compile(name, f"start: {_arguments(tool)}")
            raise

    def _text_or_calls(self, tag: str) -> str:
        if tag not in self._special:
            return f"start: TEXT | head calls\nTEXT: {_ANY}\nhead[lazy]: TEXT {_quote(tag)}"
        # Spelt out in other tokens, the tag would look like a call and not be held to the form.
        text = f"TEXT: /(?s:.+)/ & ~({_ANY} {_quote(tag)} {_ANY})"
        return f"start: TEXT? ({self._literal(tag)} calls)?\n{text}"

    def _call_rules(self, tools: Sequence[Tool], form: CallForm, request: Request) -> str:
        may_repeat = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        more = f"({self._literal(form.between)} call)*" if may_repeat else ""
        heads = [self._literal(tool["function"]["name"] + form.middle) for tool in tools]
        return "\n".join(
            [
                f"calls: {self._literal(form.opening)} call {more} {self._literal(form.closing)}",
                "call: " + " | ".join(f"{head} arguments{n}" for n, head in enumerate(heads)),
                *(f"arguments{n}: {_arguments(tool)}" for n, tool in enumerate(tools)),
            ]
        )

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._spellings.split(text))
        return " ".join(
            f"<[{self._special[p]}]>" if p in self._special else _quote(p) for p in pieces
        )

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
        return "json_schema", _json(request.json_schema)
    if request.regex is not None:
        return "regex", _regex(request.regex)
    if request.choices:
        return "choices", "CHOICE\nCHOICE: " + " | ".join(map(_quote, request.choices))
    return "", ""


def _arguments(tool: Tool) -> str:
    function = tool["function"]
    parameters = function["parameters"]
    if parameters.get("type", "object") != "object":
        raise InvalidRequest(f"the parameters of {function['name']} must be of type object")
    takes_none = parameters.get("properties") == {} and not parameters.get("required")
    closed = {"additionalProperties": False} if takes_none else {}
    return _json({"type": "object", **closed, **parameters})


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps(fit_schema(schema))}"


def _regex(regex: str) -> str:
    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
