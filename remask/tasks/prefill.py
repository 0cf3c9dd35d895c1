"""Moves a grammar past the start of the answer that a continued message already has."""

import json
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from remask.text.tokenizer import Tokenizer
from remask_client import InvalidRequest, Request

if TYPE_CHECKING:
    from llguidance import LLMatcher

# A string, perhaps unfinished; a separator that something follows; or other whitespace.
_JSON_PARTS = re.compile(r'("(?:[^"\\]|\\.)*"?)|([,:])(?:\s+|(?=.))|\s+', re.DOTALL)
_JSON_START = re.compile(r'[\s\[]*(\{\s*("|$)|["\d-]|true|false|null)')


def past_prefill(
    matcher: "LLMatcher", prefill: str, request: Request, tokenizer: Tokenizer
) -> "LLMatcher":
    """A prefill that is no start of the answer, such as "Here it is: ", only leads up to it."""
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
        "Its values must fit, and its keys must come in the schema's order"
    )


def _respaced(text: str) -> str:
    """With the one spelling of whitespace and of strings that our JSON grammars allow."""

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
