"""Renders a checkpoint's chat template in a sandbox, in the dialect that checkpoints use."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from remask.errors import ModelError
from remask_client.errors import InvalidRequest

# These mark the assistant's text for training, and write nothing.
_TRAINING_TAGS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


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
            self._template = environment.from_string(_TRAINING_TAGS.sub(_as_if, source))
        except jinja2.TemplateError as error:
            raise ModelError(f"the checkpoint's chat template is invalid: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**defaults, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and a request's values are its input
            raise InvalidRequest(f"the chat template refused these messages: {error}") from None


def _as_if(tag: re.Match[str]) -> str:
    return tag[1] + ("endif" if tag[2] else "if true") + tag[3]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
