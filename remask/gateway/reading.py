"""Reads the nested objects of a body. An error names the place, as in `input[2].call_id`."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from remask.gateway.errors import ApiError
from remask.gateway.refusals import unsupported
from remask_client.values import brief

_NOUNS = {str: "a string", dict: "an object", list: "a list", int: "an integer", bool: "a boolean"}
_REQUIRED: Any = object()


def member(given: Mapping[str, Any], place: str, kind: type, default: Any = _REQUIRED) -> Any:
    """The member that the last part of `place` names. Null means the default."""
    value = given.get(place.rpartition(".")[2])
    if value is None and default is not _REQUIRED:
        return default
    if type(value) is not kind:
        raise ApiError(400, f"{place} must be {_NOUNS[kind]}, not {brief(value)}", None, _of(place))
    return value


def objects(place: str, given: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """A list's items, each with its place."""
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise ApiError(400, f"{place} must be a list of objects", None, _of(place))
    return ((f"{place}[{index}]", item) for index, item in enumerate(given))


def text_of(place: str, content: Any, kinds: Collection[str], between: str = "") -> str:
    """A string, or the text of parts whose types are among `kinds`."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for at, part in objects(place, content):
        if member(part, f"{at}.type", str) not in kinds:
            raise wrong_type(at, part, "Remask serves text only")
        texts.append(member(part, f"{at}.text", str))
    return between.join(texts)


def wrong_type(place: str, given: Mapping[str, Any], advice: str) -> ApiError:
    message = f"{place} has the type {brief(given.get('type'))}, which is not supported: {advice}"
    return unsupported(_of(place), message)


def _of(place: str) -> str:
    return re.split(r"[.\[]", place)[0]
