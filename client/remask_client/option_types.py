"""How `Request` declares an option, and how each type of value is validated and sent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from remask_client import chat, values
from remask_client.errors import InvalidRequest
from remask_client.values import INT32

MOST_BIASES = 1024


@dataclass(frozen=True)
class Kind:
    read: Callable[[str, Any], Any]  # validates the named option's value, and returns a clean one
    accepts: str  # the valid values, in words
    type: Any = str  # in a JSON body; for a scalar, also on the command line
    datatype: str = "BYTES"  # of the Triton tensor
    is_list: bool = False
    is_json: bool = False  # the tensor holds the value as JSON
    choices: tuple[str, ...] | None = None


def integer(least: int, most: int = INT32) -> Kind:
    read = partial(values.read_number, kind=int, least=least, most=most)
    if most > INT32:
        return Kind(read, f"{least} to {most}", int, "UINT64")
    bounds = f"{least} or more" if most == INT32 else f"{least} to {most}"
    return Kind(read, "any integer" if least < -INT32 else bounds, int, "INT32")


def number(least: float, most: float) -> Kind:
    read = partial(values.read_number, kind=float, least=least, most=most)
    return Kind(read, f"{least} to {most}", float, "FP32")


def one_of(*words: str) -> Kind:
    accepts = ", ".join(f"`{word}`" for word in words)
    return Kind(partial(values.read_word, words=words), accepts, choices=words)


def short_text(longest: int) -> Kind:
    return Kind(partial(values.read_short_text, longest=longest), f"up to {longest} characters")


def texts(most: int, longest: int, *, or_one: bool = False) -> Kind:
    """With `or_one`, a bare string stands for a list of one."""

    def read(name: str, value: Any) -> tuple[str, ...]:
        listed = [value] if or_one and isinstance(value, str) else value
        if not isinstance(listed, list | tuple) or len(listed) > most:
            raise InvalidRequest(f"{name} must be a list of at most {most} strings")
        if not all(0 < len(values.read_text(name, text)) <= longest for text in listed):
            raise InvalidRequest(f"each string in {name} must have 1 to {longest} characters")
        return tuple(listed)

    return Kind(read, f"up to {most} strings of 1 to {longest} characters", list[str], is_list=True)


def _read_text_or_ids(name: str, value: Any) -> str | tuple[int, ...]:
    return values.read_text(name, value) if isinstance(value, str) else values.read_ids(name, value)


def _read_logit_bias(given: Any) -> dict[int, float]:
    """Token ids may be given as strings, since JSON has no other keys."""
    if not isinstance(given, Mapping) or len(given) > MOST_BIASES:
        raise InvalidRequest(f"logit_bias must map up to {MOST_BIASES} token ids to numbers")
    ids = [int(k) if isinstance(k, str) and k.isdecimal() and len(k) < 20 else k for k in given]
    biases = (number(-100, 100).read("each logit_bias", bias) for bias in given.values())
    return dict(zip(values.read_ids("logit_bias", ids), biases, strict=True))


def _read_variables(given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InvalidRequest("chat_template_kwargs must be an object")
    return values.read_schema("chat_template_kwargs", given)


def _json(read: Callable[[Any], Any], accepts: str) -> Kind:
    return Kind(lambda _, value: read(value), accepts, Any, is_json=True)


FLAG = Kind(values.read_flag, "true or false", bool, "BOOL")
TEXT = Kind(values.read_text, "text")
IDENTIFIER = Kind(values.read_id, "1 to 64 letters, digits or any of `_-.:`")
TOKEN_IDS = Kind(values.read_ids, "token ids", list[int], "INT32", is_list=True)
TEXT_OR_IDS = Kind(_read_text_or_ids, "text or token ids", str | list[int])
SCHEMA = Kind(
    values.read_schema, "a JSON Schema, or in Python a Pydantic class", dict[str, Any], is_json=True
)
VARIABLES = _json(_read_variables, "a JSON object")
LOGIT_BIAS = _json(_read_logit_bias, f"up to {MOST_BIASES} token ids, each with -100 to 100")
MESSAGES = _json(
    partial(chat.read_messages, with_images=True),
    f"up to {chat.MOST_MESSAGES} `{{role, content}}` objects",
)
TOOLS = _json(chat.read_tools, f"up to {chat.MOST_TOOLS} functions")
TOOL_CHOICE = _json(chat.read_tool_choice, f"{one_of(*chat.TOOL_MODES).accepts} or a function")


@dataclass(frozen=True)
class Option:
    default: Any
    kind: Kind
    help: str
    unset: str = ""  # what a default of None stands for
    see: str = ""  # a Markdown link, for the table in docs/api.md
    cli: bool = False  # `remask generate`, `chat` and `batch` have a flag for it
    gateway: bool = False  # the gateway copies it from the body's field of the same name


def option(default: Any, kind: Kind, help: str, **more: Any) -> Any:
    """A dataclass field that carries an `Option`."""
    return field(default=default, metadata={"option": Option(default, kind, help, **more)})
