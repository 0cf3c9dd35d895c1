"""Spells text, patterns and schemas in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from remask.text.schemas import fit_schema

ANY = "/(?s:.*)/"


def json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps(fit_schema(schema))}"


def pattern(regex: str) -> str:
    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(text: str) -> str:
    return f"~({ANY} {quote(text)} {ANY})"
