"""Turns a batch file's rows into requests, with or without a `--template`."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from remask.gateway.apis.fields import Object
from remask.gateway.endpoints import ENDPOINTS
from remask.text.input_files.prompt_file import as_messages
from remask.text.input_files.rows import Row, column_name
from remask_client import InvalidRequest

_CHAT, _RESPONSES = "/v1/chat/completions", "/v1/responses"
_URLS = [url for url in ENDPOINTS if url.endswith("/completions") or url == _RESPONSES]
# JSON that was converted from a table has these as strings.
_NUMBERS = ("max_tokens", "max_completion_tokens", "temperature", "top_p", "seed")
# A plain row's other keys are left alone: a data set's `steps` or `user` are no options.
_PLAIN_OPTIONS = [*_NUMBERS, "stop", "response_format", "json_schema", "choices"]
_PLAIN_OPTIONS += ["tools", "tool_choice"]
_SCHEDULING = ("user", "priority")  # they change no answer, so a run may resume with others
# Braces around anything with a double quote are text, so a template can show JSON as it is.
_FIELD = r'\{(?P<title>[^{}"\n]*\w[^{}"\n]*)\}'


class Item(NamedTuple):
    id: str  # a hash of the row, the model and the defaults, so a resume finds a row that moved
    custom_id: Any
    line: int
    url: str = _CHAT
    body: Object | None = None
    fault: str | None = None


class Template:
    """Fills `--template`, such as "Classify: {review}", from a row's columns."""

    def __init__(self, text: str) -> None:
        self.text = text
        escapes = r"\{\{|\}\}|" if "{{" in text else ""  # else `}}` closes nested JSON
        self._marks = re.compile(escapes + _FIELD)
        titles = (mark["title"] for mark in self._marks.finditer(text))
        self.columns = [column_name(title) for title in titles if title]
        if not self.columns:
            raise InvalidRequest('--template must name a column, as in "Classify: {review}"')

    def check(self, rows: Sequence[Row]) -> None:
        """Refuses a column that the file doesn't have."""
        if header := rows[0].header:
            known = [column_name(title) for title in header.titles if title]
        else:
            known = list({name: 0 for row in rows if not row.fault for name in _fields(row)})
        if unknown := [name for name in self.columns if name not in known]:
            raise InvalidRequest(
                f"--template names {{{unknown[0]}}}, but the file's columns are "
                f"{', '.join(known):.300}. For braces as text, write {{{{ and }}}}"
            )

    def fill(self, row: Row) -> str:
        if row.fault:
            raise InvalidRequest(row.fault)
        fields = _fields(row)
        texts = {name: as_text(fields.get(name)) for name in self.columns}
        if not "".join(texts.values()).strip():
            raise InvalidRequest(f"the row has nothing in a column named {' or '.join(texts)}")
        return self._marks.sub(
            lambda mark: texts[column_name(mark["title"])] if mark["title"] else mark[0][0],
            self.text,
        )


def read_items(
    rows: Sequence[Row],
    model: str,
    defaults: Object,
    template: Template | None = None,
    system: str | None = None,
) -> list[Item]:
    """With a `template`, a row's columns are only data: none of them is an option."""
    items, copies, first_lines = [], Counter[str](), dict[str, int]()
    settings = {name: value for name, value in defaults.items() if name not in _SCHEDULING}
    settings |= {"template": template.text} if template else {}
    settings |= {"system": system} if system else {}
    for row in rows:
        content = json.dumps([row.value, model, settings], sort_keys=True)
        copies[content] += 1
        digest = hashlib.sha256(f"{copies[content]} {content}".encode()).hexdigest()[:32]
        fields = row.value if isinstance(row.value, dict) else {}
        item = Item(f"batch_req_{digest}", fields.get("custom_id", fields.get("id")), row.line)
        try:
            url, body = _request(row, fields, template)
            quoted = [name for name in _NUMBERS if isinstance(body.get(name), str)]
            body |= {name: _from_text(name, body[name]) for name in quoted}
            if (name := fields.get("custom_id")) is not None:
                if first := first_lines.get(repr(name)):
                    raise InvalidRequest(f"line {first} has the same custom_id")
                first_lines[repr(name)] = row.line
            body = _with_defaults(url, body, defaults, system) | {"stream": False}
            items.append(item._replace(url=url, body=body))
        except InvalidRequest as error:
            items.append(item._replace(fault=str(error)))
    return items


def _with_defaults(url: str, body: Object, defaults: Object, system: str | None) -> Object:
    if url == _RESPONSES:
        own = {
            "store": False,
            "instructions": system,
            "max_output_tokens": defaults.get("max_tokens"),
        }
        return _without_nulls(defaults | own | {"max_tokens": None}) | body
    if system and url == _CHAT and isinstance(messages := body.get("messages"), list):
        roles = [each.get("role") for each in messages if isinstance(each, dict)]
        if "system" not in roles and "developer" not in roles:
            body = body | {"messages": [{"role": "system", "content": system}, *messages]}
    return defaults | body


def _request(row: Row, fields: Object, template: Template | None) -> tuple[str, Object]:
    if template:
        return _CHAT, {"messages": [{"role": "user", "content": template.fill(row)}]}
    fields = _without_nulls(fields)
    if "body" not in fields or fields.keys() & {"prompt", "messages"}:
        options = {name: fields[name] for name in _PLAIN_OPTIONS if name in fields}
        if row.is_from_table:
            options = {name: _from_text(name, text) for name, text in options.items()}
        if "suffix" in fields:
            return "/v1/fim/completions", options | {k: fields.get(k) for k in ("prompt", "suffix")}
        system = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
        return _CHAT, {"messages": [*system, *as_messages(row)], **options}
    url = "/v1/" + str(fields.get("url", _CHAT)).strip(" /").removeprefix("v1/")  # Azure has no v1
    if url not in _URLS or str(fields.get("method", "POST")).strip().upper() != "POST":
        raise InvalidRequest(f"the method must be POST, and the url one of {', '.join(_URLS)}")
    if not isinstance(fields["body"], dict):
        raise InvalidRequest("body must be an object")
    return url, _without_nulls(fields["body"])


def _from_text(name: str, text: str) -> Any:
    may_be_text = name in ("stop", "tool_choice")
    may_have_decimal_comma = name in ("temperature", "top_p")  # too small to have thousands
    try:
        value = json.loads(text.replace(",", ".") if may_have_decimal_comma else text)
        return text if may_be_text and not isinstance(value, list | dict) else value
    except (ValueError, RecursionError):
        if may_be_text:
            return text
        raise InvalidRequest(f"{name} must be written as in JSON, not as {text!r:.40}") from None


def _without_nulls(fields: Object) -> Object:
    """A table's export has null in each empty cell."""
    return {name: value for name, value in fields.items() if value is not None}


def as_text(value: Any) -> str:
    """A value from a JSON row, as a prompt or a cell shows it."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _fields(row: Row) -> dict[str, Any]:
    fields = row.value if isinstance(row.value, dict) else {"prompt": row.value}
    return {column_name(key): value for key, value in fields.items()}
