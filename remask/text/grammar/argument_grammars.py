"""Writes grammars that hold a call's arguments to their schema, where llguidance can't.

It knows only JSON, and there it rounds a fixed integer beyond 2^53.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable

from remask.text.grammar.lark import ANY, json_rule, pattern, quote, search, without
from remask.text.json_schema.cases import cases_of
from remask.text.json_schema.schemas import Schema, fit_schema, moved, wide_constants
from remask.text.tools.formats import (
    XML_END,
    XML_KEY,
    XML_SHORT_END,
    XML_VALUE,
    CallForm,
    in_python,
)
from remask_client import InvalidRequest

_MOST_RULES = 20_000
_FREE_KEY = "/[a-zA-Z0-9_.$-]+/"
_HEX = "[0-9a-fA-F]"
# A backslash and what may follow it in Python. A surrogate comes only in a pair.
_ESCAPE = (
    rf"\\([^ux]|x{_HEX}{{2}}|u([0-9a-ceA-CEfF]{_HEX}|[dD][0-7]){_HEX}{{2}}"
    rf"|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|\d\d(0[48]|[2468][048]|[13579][26])-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_BYTE, _GROUP = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", r"[\da-fA-F]{1,4}"
_SHORT_IPV6 = [
    (f"({_GROUP}:){{{n}}}" if n else ":") + f":({_GROUP}(:{_GROUP}){{0,{6 - n}}})?"
    for n in range(7)
]
# llguidance knows these only inside JSON's quotes.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK})",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
    "ipv6": "|".join([f"({_GROUP}:){{7}}{_GROUP}", *_SHORT_IPV6]),
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
    "uri": r"[a-zA-Z][a-zA-Z\d+.-]*:([\w.~:/?@!$&'()*+,;=#-]|%[\da-fA-F]{2})*",
}


def argument_rules(name: str, schema: Schema, form: CallForm, literal: Callable[[str], str]) -> str:
    """The rule `name` and those that it needs. `literal` spells text with special tokens."""
    if form.syntax == "json" and not wide_constants(schema):
        return f"{name}: {json_rule(schema)}"
    return _WRITERS[form.syntax](name, fit_schema(schema), form, literal).write()


class _Writer(ABC):
    def __init__(
        self, name: str, root: Schema, form: CallForm, literal: Callable[[str], str]
    ) -> None:
        self._name, self._root, self._form, self._literal = name, root, form, literal
        self._rules: list[str] = []
        self._values: dict[str, str] = {}  # rules by their schema, so that one can recurse
        self._pending: list[tuple[str, Schema | bool]] = []

    def write(self) -> str:
        return self._with_rules(" | ".join(map(self._object, cases_of(self._root, self._root))))

    def write_value(self, case: Schema) -> str:
        return self._with_rules(self._case(case))

    def _with_rules(self, start: str) -> str:
        while self._pending:
            name, schema = self._pending.pop()
            if not (cases := cases_of(schema, self._root)):
                raise InvalidRequest("it has a value that nothing can match")
            self._rules.append(f"{name}: {' | '.join(map(self._case, cases))}")
        return "\n".join([f"{self._name}: {start}", *self._rules])

    @abstractmethod
    def _object(self, case: Schema) -> str: ...

    @abstractmethod
    def _case(self, case: Schema) -> str: ...

    def _nested(self, kind: type["_Writer"], case: Schema) -> str:
        """The rule for a value in another syntax than that of the arguments around it."""
        name = f"{self._name}_nested{len(self._rules)}"
        self._rules.append(kind(name, self._root, self._form, self._literal).write_value(case))
        return name

    def _spell_key(self, key: str) -> str:
        return key

    def _value(self, schema: Schema | bool) -> str:
        if (key := json.dumps(schema)) not in self._values:
            self._values[key] = f"{self._name}_value{len(self._values)}"
            self._pending.append((self._values[key], schema))
        return self._values[key]

    def _rule(self, body: str, is_terminal: bool = False) -> str:
        if len(self._rules) > _MOST_RULES:
            raise InvalidRequest("it is too large")
        name = f"{self._name}_{len(self._rules)}"
        name = name.upper() if is_terminal else name
        self._rules.append(f"{name}: {body}")
        return name

    def _members(
        self, case: Schema, before: str, after: str
    ) -> tuple[dict[str, tuple[str, bool]], str]:
        """By key, a member's rule and whether it is required. Then the rule for unlisted keys."""
        for keyword in case.keys() & {"patternProperties", "minProperties", "maxProperties"}:
            raise InvalidRequest(f"{keyword} can't be enforced in this model's tool calls")
        required, other = case.get("required", []), case.get("additionalProperties", True)
        listed = case.get("properties", {})
        listed = listed | {key: other for key in required if key not in listed}
        members = {}
        for key, schema in listed.items():
            if after in key or key.startswith(("}", ")")):
                raise InvalidRequest(f"the key {key!r:.80} can't be written in this model's calls")
            if cases_of(schema, self._root):
                rule = f"{quote(before + self._spell_key(key) + after)} {self._value(schema)}"
                members[key] = rule, key in required
        if other is False:
            return members, ""
        unlisted = f" & ~({' | '.join(map(quote, listed))})" if listed else ""
        free = self._rule(f"{quote(before)} ({_FREE_KEY}{unlisted}) {quote(after)}", True)
        return members, f"{free} {self._value(other)}"


class _XmlWriter(_Writer):
    def _object(self, case: Schema) -> str:
        members, free = self._members(case, XML_KEY, XML_VALUE)
        parts = [rule if is_required else f"({rule})?" for rule, is_required in members.values()]
        return " ".join(parts + [f"({free})*"] * bool(free)) or '""'

    def _case(self, case: Schema) -> str:
        kind = case["type"]
        if kind in ("boolean", "null"):  # templates write these as Python does
            values = [None] if kind == "null" else [True, False]
            values = [case["const"]] if "const" in case else values
            words = [spell(value) for value in values for spell in (str, json.dumps)]
            return " | ".join(map(_closed, words))
        if "const" in case:
            value = case["const"]
            return _closed(value if kind == "string" else json.dumps(value, ensure_ascii=False))
        if kind == "string":
            # The newline before the tag is no part of the value, so one that ends it needs another.
            body = _string(case, XML_SHORT_END.rstrip())
            lines = f'({body}) "\\n" | ({body} & ~({ANY} "\\n"))'
            return self._rule(f"({lines}) {quote(XML_SHORT_END)}", True)
        return f"{self._json(case)} ({_closed('')})"

    def _json(self, case: Schema) -> str:
        if wide_constants(self._root):
            return self._nested(_JsonWriter, case)
        schema = moved(case, "/$defs/root")
        if "$ref" in json.dumps(case):
            schema["$defs"] = {"root": moved(self._root, "/$defs/root")}
        return self._rule(json_rule(schema))


class _BracketWriter(_Writer):
    """For the syntaxes that have objects in braces and arrays in brackets."""

    _comma: str

    def _braces(self, members: list[tuple[str, bool]], free: str, around: str = "{}") -> str:
        # `first` starts at a key with no comma before it, and `later` with one.
        later = self._rule(f"({self._comma} {free})*" if free else '""')
        first = self._rule(f"({free} {later})?" if free else '""')
        for rule, is_required in reversed(members):
            first = self._rule(f"{rule} {later}" + ("" if is_required else f" | {first}"))
            later = self._rule(f"({self._comma} {rule}){'' if is_required else '?'} {later}")
        return f"{quote(around[0])} {first} {quote(around[1])}"

    def _array(self, case: Schema) -> str:
        fixed, other = case.get("prefixItems", []), case.get("items", True)
        if isinstance(other, list):
            fixed, other = other, case.get("additionalItems", True)
        least, most = int(case.get("minItems", 0)), case.get("maxItems")
        if other is False:
            most = len(fixed) if most is None else min(most, len(fixed))
        if most == 0:
            return '"[" "]"'
        fixed = (fixed or [other])[: most and int(most)]
        items = ""
        if most is None or most > len(fixed):
            times = f"{max(least - len(fixed), 0)},{'' if most is None else int(most) - len(fixed)}"
            items = f"({self._comma} {self._value(other)}){{{times}}}"
        for n, schema in reversed(list(enumerate(fixed))):
            comma = f"{self._comma} " if n else ""
            items = self._rule(f"({comma}{self._value(schema)} {items}){'?' * (n >= least)}")
        return f'"[" {items} "]"'


class _JsonWriter(_BracketWriter):
    _comma = '", "'

    def _spell_key(self, key: str) -> str:
        return json.dumps(key, ensure_ascii=False)[1:-1]

    def _object(self, case: Schema) -> str:
        members, free = self._members(case, '"', '": ')
        return self._braces(list(members.values()), free)

    def _case(self, case: Schema) -> str:
        if "const" in case:
            return quote(json.dumps(case["const"], ensure_ascii=False))
        if not (wide_constants(case) or "$ref" in json.dumps(case)):
            return self._rule(json_rule(case))
        if case["type"] in ("object", "array"):
            return self._object(case) if case["type"] == "object" else self._array(case)
        return self._rule(json_rule(_scalar(case)))


class _GemmaWriter(_BracketWriter):
    _comma = '","'

    def _object(self, case: Schema) -> str:
        members, free = self._members(case, "", ":")
        return self._braces([members[key] for key in sorted(members, key=str.lower)], free)

    def _case(self, case: Schema) -> str:
        kind, mark = case["type"], self._literal(self._form.quote)
        if "const" in case:
            spelt = self._form.spell({"": case["const"]})
            return self._literal(spelt.removeprefix("{:").removesuffix("}"))
        if kind == "string":
            body = _string(case, self._form.quote)
            if mark == quote(self._form.quote):  # no token, so the lexer must find the end
                return self._rule(f"{mark} ({body}) {mark}", True)
            return f"{mark} {self._rule(body, True)} {mark}"
        if kind == "object":
            return self._object(case)
        if kind == "array":
            return self._array(case)
        words = {"boolean": '"true" | "false"', "null": '"null"'}
        return words.get(kind) or self._rule(json_rule(case))


class _LiteralWriter(_BracketWriter):
    """Python's literals. Templates write a nested value as Python or as JSON, so both pass."""

    _comma = '", "'
    _has_bare_quotes = False  # 'it's' is a string: only a quote before `,` or `)` ends one

    def _spell_key(self, key: str) -> str:
        return json.dumps(key, ensure_ascii=False)[1:-1].replace("'", "\\u0027")

    def _object(self, case: Schema) -> str:
        (one, free), (two, other) = (self._members(case, mark, f"{mark}: ") for mark in "'\"")
        members = [(f"({rule} | {two[key][0]})", needed) for key, (rule, needed) in one.items()]
        return self._braces(members, free and f"({free} | {other})")

    def _case(self, case: Schema) -> str:
        kind = case["type"]
        if "const" in case or kind in ("boolean", "null"):
            values = [None] if kind == "null" else [True, False]
            values = [case["const"]] if "const" in case else values
            spelt = [in_python(value, mark) for value in values for mark in "'\""]
            spelt += [json.dumps(value, ensure_ascii=False) for value in values]
            return " | ".join(map(quote, dict.fromkeys(spelt)))
        if kind == "string":
            spans_lines = re.search(r"\n|\\n", case.get("pattern", ""))  # so it needs escapes
            marks = '"' if spans_lines else "'\""
            return " | ".join(self._quoted(case, mark) for mark in marks)
        if kind in ("object", "array"):
            return self._object(case) if kind == "object" else self._array(case)
        return self._rule(json_rule(_scalar(case)))

    def _quoted(self, case: Schema, mark: str) -> str:
        """A pattern would see an escape's spelling. So with one, only JSON's string has escapes."""
        has_pattern = case.keys() & {"pattern", "format"}
        if has_pattern and mark == '"':
            return self._rule(json_rule(_scalar(case)))
        bare = "'*" if self._has_bare_quotes and mark == "'" else ""
        escape = "" if has_pattern else f"|{_ESCAPE}"
        least = int(case.get("minLength", 0))
        shape = rf"([,)]|{bare}([^\\{mark},)]{escape})){{{least},}}{bare}"
        return self._rule(f"{quote(mark)} (/{shape}/ & {_string(case)}) {quote(mark)}", True)


class _KeywordWriter(_LiteralWriter):
    """The keyword arguments of a call in Python."""

    _has_bare_quotes = True

    def _object(self, case: Schema) -> str:
        members, free = self._members(case, "", "=")
        return self._braces(list(members.values()), free, "()")

    def _case(self, case: Schema) -> str:
        if case["type"] in ("object", "array"):
            return self._nested(_LiteralWriter, case)
        return super()._case(case)


_WRITERS: dict[str, type[_Writer]] = {
    "json": _JsonWriter,
    "xml": _XmlWriter,
    "gemma": _GemmaWriter,
    "python": _KeywordWriter,
}


def _scalar(case: Schema) -> Schema:
    """The other types of a schema such as ["array", "null"] have no use for these keywords."""
    nesting = ("properties", "additionalProperties", "items", "prefixItems")
    return {key: value for key, value in case.items() if key not in nesting}


def _closed(text: str) -> str:
    """A fixed value in XML, with its closing tag."""
    ends = [XML_END] if text.endswith("\n") else [XML_END, XML_SHORT_END]
    return " | ".join(quote(text + end) for end in ends)


def _string(case: Schema, end: str = "") -> str:
    """A terminal's body, for a bare string. It doesn't contain `end`, which closes it."""
    least, most = int(case.get("minLength", 0)), case.get("maxLength")
    is_bounded = least or most is not None
    parts = [f"/(?s:.{{{least},{'' if most is None else int(most)}}})/" if is_bounded else ANY]
    if case.get("format") in _FORMATS:
        parts.append(pattern(_FORMATS[case["format"]]))
    if regex := case.get("pattern"):
        parts.append(search(regex))
    return " & ".join([*parts, without(end)] if end else parts)
