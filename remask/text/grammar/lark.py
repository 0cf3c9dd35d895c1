"""Spells text, patterns and schemas in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from remask.text.json_schema.schemas import check_patterns, fit_schema, wide_constants
from remask_client import InvalidRequest

ANY = "/(?s:.*)/"
# An escape, a character class, or an operator that groups or branches.
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|[()|]", re.DOTALL)


def json_rule(schema: Mapping[str, Any]) -> str:
    for _, key in wide_constants(schema):
        raise InvalidRequest(f"a schema's {key} can't have an integer beyond 2^53: use a string")
    return f"%json {json.dumps(fit_schema(schema))}"


def pattern(regex: str) -> str:
    check_patterns([regex])
    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(text: str) -> str:
    return f"~({ANY} {quote(text)} {ANY})"


def search(regex: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored. A terminal matches whole."""
    branches, depth, start = [], 0, 0
    for token in _REGEX_TOKEN.finditer(regex):
        depth += (token[0] == "(") - (token[0] == ")")
        if token[0] == "|" and not depth:
            branches.append(regex[start : token.start()])
            start = token.end()
    whole = []
    for branch in [*branches, regex[start:]]:
        ends = branch.endswith("$") and not branch.endswith("\\$")
        head = branch[1:] if branch.startswith("^") else f"(?s:.*){branch}"
        whole.append(head[:-1] if ends else f"{head}(?s:.*)")
    return pattern("|".join(whole))
