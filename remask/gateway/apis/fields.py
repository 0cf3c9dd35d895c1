"""Reads the nested objects of a body. An error names the place, as in `input[2].call_id`."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import Field

from remask.gateway.apis.refusals import unsupported
from remask.gateway.errors import ApiError
from remask_client.values import brief

Object = dict[str, Any]
_Item = TypeVar("_Item")
FAIL_FAST = Field(fail_fast=True)  # an error for each item of a long list takes seconds
ListOf = Annotated[list[_Item], FAIL_FAST]

_NOUNS = {str: "a string", dict: "an object", list: "a list", int: "an integer", bool: "a boolean"}
_REQUIRED: Any = object()
_MOST_BRACKETS = 2**18  # an empty object takes 3 bytes in a body, and over 70 in memory
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]")


def read_json(body: bytes) -> Any:
    """Parse a body. A lone surrogate, which JavaScript leaves in a cut emoji, becomes U+FFFD."""
    if body.count(b"{") + body.count(b"[") > _MOST_BRACKETS:
        message = f"the body has more than {_MOST_BRACKETS} of the characters {{ and ["
        raise ApiError(413, message, "request_too_large")
    try:
        if not _SURROGATE.search(body):
            return json.loads(body)
        paired = json.dumps(json.loads(body), ensure_ascii=False)
        return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", paired))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


def member(given: Mapping[str, Any], place: str, kind: type, default: Any = _REQUIRED) -> Any:
    """Read and type-check the field that ends the path `place`. Null means the default."""
    value = given.get(place.rpartition(".")[2])
    if value is None and default is not _REQUIRED:
        return default
    if type(value) is not kind:
        raise ApiError(
            400, f"{place} must be {_NOUNS[kind]}, not {brief(value)}", None, _top_field(place)
        )
    return value


def objects(place: str, given: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """A list's objects, each with its path for error messages."""
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise ApiError(400, f"{place} must be a list of objects", None, _top_field(place))
    return ((f"{place}[{index}]", item) for index, item in enumerate(given))


def wrong_type(place: str, given: Mapping[str, Any], advice: str) -> ApiError:
    message = f"{place} has the type {brief(given.get('type'))}, which is not supported: {advice}"
    return unsupported(_top_field(place), message)


def _top_field(place: str) -> str:
    return re.split(r"[.\[]", place)[0]
