"""Renders chat templates in a sandbox, and keeps a request's text from becoming control tokens."""

import json
import re
import secrets
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from remask.errors import ModelError
from remask_client.errors import InvalidRequest

# These mark the assistant's text for training, and write nothing.
_TRAINING_TAGS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# Filters and slices whose result can change when a character is replaced by an escape.
_BY_CHARACTER = re.compile(
    r"\|\s*(e|\w*escape|safe|striptags|truncate|urlencode|wordwrap)\b|:\d+\]"
)


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            variables, raise_exception=_refuse, strftime_now=lambda f: datetime.now().strftime(f)
        )
        try:
            tree = environment.parse(_TRAINING_TAGS.sub(_as_if, source))
            self._constants = {str(node.value) for node in tree.find_all(jinja2.nodes.Const)}
            self._template = environment.from_string(tree)
        except jinja2.TemplateError as error:
            raise ModelError(f"the checkpoint's chat template is invalid: {error}") from None
        self._works_by_character = bool(_BY_CHARACTER.search(source))

    def may_see_escapes(self, escaped: re.Pattern[str], dumped: str) -> bool:
        """Whether escaping could change more than the escaped text, for this input in JSON.

        It can if the template looks for a string, such as "<b>", that the escapes would hide.
        """
        sought = filter(escaped.search, self._constants)
        return self._works_by_character or any(occurs_in(each, dumped) for each in sought)

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        return self._render(
            list(map(_in_parts, messages)) if self._needs_parts else messages, variables
        )

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of vision models silently drop content that is a plain string."""
        message = {"role": "user", "content": "\ue000"}
        with suppress(InvalidRequest):
            is_dropped = "\ue000" not in self._render([message], {})
            return is_dropped and "\ue000" in self._render([_in_parts(message)], {})
        return False

    def _render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**defaults, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and a request's values are its input
            raise InvalidRequest(f"the chat template refused these messages: {error}") from None


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(content := message["content"], str):
        return {**message, "content": [{"type": "text", "text": content}]}
    return message


def _as_if(tag: re.Match[str]) -> str:
    return tag[1] + ("endif" if tag[2] else "if true") + tag[3]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def occurs_in(text: str, dumped: str) -> bool:
    """Whether `text` is part of any string in `dumped`, which `json.dumps` wrote."""
    return json.dumps(text)[1:-1] in dumped


class Escaper:
    """Hides control tokens in one request's text behind random digits, which `upper` keeps."""

    def __init__(self, control: re.Pattern[str]) -> None:
        self._control, self._secret = control, str(10**30 + secrets.randbelow(10**30))
        self._numbers: dict[str, int] = {}

    def hide(self, value: Any) -> Any:
        """A copy of any JSON value, with an escape for each control token's spelling."""
        if isinstance(value, str):
            return self._control.sub(self._escape, value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(each) for key, each in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list | tuple) else value

    def is_in(self, text: str) -> bool:
        return self._secret in text

    @property
    def is_used(self) -> bool:
        return bool(self._numbers)

    def restore(self, text: str, keep: Container[str] = ()) -> str:
        """Undo the escapes, except for those of the spellings in `keep`."""
        originals = {str(n): each for each, n in self._numbers.items() if each not in keep}
        return re.sub(rf"{self._secret}(\d+)\.", lambda m: originals.get(m[1], m[0]), text)

    def _escape(self, match: re.Match[str]) -> str:
        return f"{self._secret}{self._numbers.setdefault(match[0], len(self._numbers))}."
