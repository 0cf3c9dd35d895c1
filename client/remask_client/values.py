"""Validators for a request's values. Each returns a clean value, or raises `InvalidRequest`."""

import json
import math
import re
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from remask_client.errors import InvalidRequest

INT32 = 2**31 - 1
LARGEST_SCHEMA = 256 * 1024  # characters of JSON
DEEPEST_JSON = 64
REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)  # safe in a log and in a header


def read_number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    fits = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not fits or not least <= value <= most or not math.isfinite(value):
        noun = "an integer" if kind is int else "a number"
        raise InvalidRequest(f"{name} must be {noun} from {least} to {most}, not {brief(value)}")
    return kind(value)


def read_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidRequest(f"{name} must be true or false, not {brief(value)}")
    return bool(value)


def read_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{name} must be a string, not {brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{name} is not valid UTF-8 at character {error.start}") from None
    return value


def read_short_text(name: str, value: Any, longest: int) -> str:
    if len(read_text(name, value)) > longest:
        raise InvalidRequest(f"{name} must have at most {longest} characters, not {len(value)}")
    return value


def read_id(name: str, value: Any) -> str:
    if not REQUEST_ID.fullmatch(read_text(name, value)):
        raise InvalidRequest(f"{name} must be 1 to 64 letters, digits or any of _-.:")
    return value


def read_word(name: str, value: Any, words: Collection[str]) -> str:
    if not isinstance(value, str) or value not in words:
        raise InvalidRequest(f"{name} must be one of {', '.join(words)}, not {brief(value)}")
    return value


def read_ids(name: str, value: Any) -> tuple[int, ...]:
    ids = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(ids, list | tuple):
        wanted = "a list" if name == "stop_ids" else "a string or a list"
        raise InvalidRequest(f"{name} must be {wanted} of token ids, not {brief(value)}")
    if all(type(id_) is int and 0 <= id_ <= INT32 for id_ in ids):  # the fast path
        return tuple(ids)
    return tuple(read_number(f"a token id in {name}", id_, int, 0, INT32) for id_ in ids)


def read_schema(name: str, value: Any) -> dict[str, Any]:
    """Copy a schema as plain JSON. A Pydantic class is replaced by its schema."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if not isinstance(value, Mapping):
        raise InvalidRequest(f"{name} must be a JSON Schema object, not {brief(value)}")
    if is_too_deep(value):
        raise InvalidRequest(f"{name} is nested more than {DEEPEST_JSON} deep")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{name} is not JSON: {error}") from None
    if len(text) > LARGEST_SCHEMA:
        raise InvalidRequest(f"{name} has more than {LARGEST_SCHEMA} characters")
    return json.loads(read_text(name, text))


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_JSON):
        nests = [each for each in level if isinstance(each, Mapping | list | tuple)]
        level = [
            x for each in nests for x in (each.values() if isinstance(each, Mapping) else each)
        ]
        if not level:
            return False
    return True


def brief(value: Any) -> str:
    is_nest = isinstance(value, Mapping | list | tuple)
    return f"a {type(value).__name__}" if is_nest else ascii(value)[:40]
