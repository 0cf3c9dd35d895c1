"""Turns a call's arguments into JSON text as they stream, from each syntax that models write.

A grammar has held the text to its syntax, so nothing is checked here.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple, Protocol

from remask.text.json_schema.cases import cases_of, type_of
from remask.text.json_schema.schemas import Schema, without_dangling_references
from remask.text.stages import start_of_partial
from remask.text.tools.formats import XML_END, XML_KEY, XML_SHORT_END, XML_VALUE, CallForm

_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}
# How the text of a value of each type can start.
_STARTS = {
    "object": r"\{.*",
    "array": r"\[.*",
    "number": r"[-\d][-+.\deE]*",
    "boolean": r"[TtFf][a-z]{0,4}",
    "null": r"[Nn][a-z]{0,3}",
}
# A whole piece of a Python literal: outside a string, and inside one. A quote needs what follows.
_PYTHON_PIECE = re.compile(r", |[A-Za-z]+(?=[^A-Za-z])|[^A-Za-z,]")
_STRING_PIECE = re.compile(r"""[^\\'"]+|\\(u....|x..|[^ux])|['"](?=.)""", re.DOTALL)


class Progress(NamedTuple):
    json: str  # what is new of the arguments
    rest: str  # to be passed in again, with the text that follows
    is_done: bool


class _Reader(Protocol):
    def read(self, text: str) -> Progress: ...


class _JsonReader:
    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def read(self, text: str) -> Progress:
        length = next((n for n, char in enumerate(text, 1) if self._ends_at(char)), None)
        return Progress(text[:length], text[length:] if length else "", bool(length))

    def _ends_at(self, char: str) -> bool:
        if self._in_string:
            self._in_string = self._escaped or char != '"'
            self._escaped = char == "\\" and not self._escaped
        else:
            self._in_string = char == '"'
            self._depth += (char == "{") - (char == "}")
        return not self._depth


class _XmlReader:
    """Reads XML parameters. Strings have no quotes, so the schema says whether `2` is a number."""

    def __init__(self, parameters: Schema) -> None:
        self._parameters, self._has_keys = without_dangling_references(parameters), False
        self._cases: list[Schema] | None = None  # of the value that is open
        self._streams_as = ""  # "string" or "json", once the value's start has settled it

    def read(self, text: str) -> Progress:
        out = ""
        while True:
            if self._cases is None:
                if not XML_KEY.startswith(text[: len(XML_KEY)]):
                    return Progress(out + ("}" if self._has_keys else "{}"), text, True)
                key, found, rest = text[len(XML_KEY) :].partition(XML_VALUE)
                if not found:
                    return Progress(out, text, False)
                out += f'{", " if self._has_keys else "{"}"{_escaped(key)}": '
                text, self._cases, self._has_keys = rest, self._cases_for(key), True
            body, found, rest = text.partition(XML_SHORT_END)
            if found:
                body = body.removesuffix("\n")
            else:
                body = text[: start_of_partial(text, [XML_END, XML_SHORT_END])]
            if not self._streams_as:
                self._streams_as = _settle(body, self._cases, is_whole=bool(found))
                if not self._streams_as:
                    return Progress(out, text, False)
                out += '"' * (self._streams_as == "string")
                if self._streams_as == "json" and body in _FROM_PYTHON:
                    body = _FROM_PYTHON[body]
            is_string = self._streams_as == "string"
            out += _escaped(body) if is_string else body
            if not found:
                return Progress(out, text[len(body) :], False)
            out += '"' * is_string
            text, self._cases, self._streams_as = rest, None, ""

    def _cases_for(self, key: str) -> list[Schema]:
        root = self._parameters
        schemas = [
            case.get("properties", {}).get(key, case.get("additionalProperties", True))
            for case in cases_of(root, root)
        ]
        return [case for schema in schemas for case in cases_of(schema, root)]


def _settle(body: str, cases: list[Schema], is_whole: bool) -> str:
    """Whether a value that starts with `body` is a string or JSON. Empty if it could be either."""
    types = {case["type"].replace("integer", "number") for case in cases}
    if "string" not in types:
        return "json" if is_whole or body.startswith(("{", "[")) else ""
    others = [_STARTS[name] for name in types - {"string"}]
    if others and not (body or is_whole):
        return ""
    if not any(re.fullmatch(start, body, re.DOTALL) for start in others):
        return "string"
    if not is_whole:
        return ""
    try:
        value = json.loads(_FROM_PYTHON.get(body, body))
    except (ValueError, RecursionError):
        return "string"
    names = {type_of(value), type_of(value).replace("integer", "number")}
    fits = any(case["type"] in names and case.get("const", value) == value for case in cases)
    return "json" if fits else "string"


class _GemmaReader:
    """Reads Gemma's syntax: unquoted keys, and unescaped strings between two quote tokens."""

    def __init__(self, quote: str) -> None:
        self._quote, self._in_string, self._at_key = quote, False, False
        self._open: list[str] = []  # brackets

    def read(self, text: str) -> Progress:
        out, quote = "", self._quote
        while text:
            if self._in_string:
                body, found, rest = text.partition(quote)
                if not found:
                    safe = start_of_partial(text, [quote])
                    return Progress(out + _escaped(text[:safe]), text[safe:], False)
                out, text, self._in_string = f'{out}{_escaped(body)}"', rest, False
            elif self._at_key and text[0] != "}":
                key, found, rest = text.partition(":")
                if not found:
                    break
                out, text, self._at_key = f'{out}"{_escaped(key)}": ', rest, False
            elif text.startswith(quote):
                out, text, self._in_string = f'{out}"', text[len(quote) :], True
            elif quote.startswith(text):
                break
            else:
                char, text = text[0], text[1:]
                out += ", " if char == "," else char
                if char in "{[":
                    self._open.append(char)
                elif char in "}]":
                    self._open.pop()
                if not self._open:
                    return Progress(out, text, True)
                self._at_key = char in "{," and self._open[-1] == "{"
        return Progress(out, text, False)


class _PythonReader:
    """Reads keyword arguments whose values are Python's literals, or JSON's. Nothing is evaluated.

    LFM2.5's template escapes no quote, so only one before `,` or `)` ends an argument's string.
    """

    def __init__(self) -> None:
        self._depth, self._quote, self._at_key = 0, "", False

    def read(self, text: str) -> Progress:
        out, at = "", 0
        while at < len(text):
            if self._at_key and text[at] != ")":
                if (end := text.find("=", at)) < 0:
                    break
                out, at, self._at_key = f'{out}"{text[at:end]}": ', end + 1, False
            elif found := (_STRING_PIECE if self._quote else _PYTHON_PIECE).match(text, at):
                piece, at = found[0], found.end()
                out += self._inside(piece, text[at : at + 1]) if self._quote else self._other(piece)
                if not self._depth:
                    return Progress(out, text[at:], True)
            else:
                break
        return Progress(out, text[at:], False)

    def _inside(self, piece: str, following: str) -> str:
        if piece == self._quote and (self._depth > 1 or following in ",)"):
            self._quote = ""
            return '"'
        if re.match(r'\\[\\"bfnrtux]', piece):
            return piece.replace("\\x", "\\u00")
        return _escaped("'" if piece == "\\'" else piece)  # an unknown escape keeps its backslash

    def _other(self, piece: str) -> str:
        self._quote = piece if piece in ("'", '"') else ""
        self._depth += (piece in "([{") - (piece in ")]}")
        self._at_key = self._depth == 1 and piece in ("(", ", ")
        return (_FROM_PYTHON | {"(": "{", ")": "}", "'": '"'}).get(piece, piece)


def argument_reader(form: CallForm, parameters: Schema) -> _Reader:
    readers: dict[str, Callable[[], _Reader]] = {
        "json": _JsonReader,
        "xml": lambda: _XmlReader(parameters),
        "gemma": lambda: _GemmaReader(form.quote),
        "python": _PythonReader,
    }
    return readers[form.syntax]()


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
