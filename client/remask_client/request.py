"""What a caller can ask for. A `Request` that exists is well formed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

import numpy as np

from remask_client.errors import InvalidRequest

Message = dict[str, str]

ROLES = ("system", "user", "assistant", "tool")
MOST_STOPS = 32
LONGEST_STOP = 256

_INT32 = 2**31 - 1
# Each numeric option's type, and its least and greatest value.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, _INT32),
    "temperature": (float, 0, 100),
    "top_k": (int, -1, _INT32),
    "top_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 100),
    "seed": (int, 0, 2**64 - 1),
    "top_logprobs": (int, 0, 20),
    "block_size": (int, 1, 1024),
    "sub_block_size": (int, 1, 1024),
    "steps_per_block": (int, 1, 4096),
    "steps": (int, 1, 4096),
    "threshold": (float, 0, 1),
    "remask_threshold": (float, 0, 1),
    "width": (int, 1, 32),
    "timeout": (float, 0.001, 86400),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    """Give either `prompt` or `messages`. docs/api.md describes every option."""

    prompt: str | Sequence[int] | None = None
    messages: Sequence[Message] | None = None
    suffix: str | Sequence[int] | None = None
    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()
    logprobs: bool = False
    top_logprobs: int = 0
    strategy: str | None = None
    block_size: int | None = None
    sub_block_size: int | None = None
    steps_per_block: int | None = None
    steps: int | None = None
    threshold: float | None = None
    remask_threshold: float = 0.0
    width: int | None = None
    copy_guesses: bool = True
    diffusing: bool = False
    timeout: float | None = None

    @classmethod
    def of(cls, **options: Any) -> "Request":
        """As the constructor, but `None` means the default and a misspelt option is named."""
        known = [field.name for field in fields(cls)]
        for name in options.keys() - known:
            hint = "".join(f" (did you mean {m}?)" for m in get_close_matches(name, known, 1))
            raise InvalidRequest(f"unknown option {name[:40]!r}{hint}")
        return cls(**{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("give a prompt or messages: exactly one of the two")
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _read(field.name, value))
        if self.messages and self.suffix is not None:
            raise InvalidRequest("a suffix goes with a prompt, not with messages")
        if not (self.messages or self.prompt or self.suffix):
            raise InvalidRequest("the prompt is empty")


def read_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequest("messages must be a list of at least one {role, content} object")
    chat = [_read_message(f"messages[{index}]", item) for index, item in enumerate(messages)]
    if not any(message["content"].strip() for message in chat):
        raise InvalidRequest("the prompt is empty")
    return chat


def _read(name: str, value: Any) -> Any:
    if name in _RANGES:
        return _read_number(name, value, *_RANGES[name])
    match name:
        case "messages":
            return read_messages(value)
        case "prompt" | "suffix":
            return _read_text(name, value) if isinstance(value, str) else _read_ids(name, value)
        case "stop":
            return _read_stops(value)
        case "stop_ids":
            return _read_ids(name, value)
        case "strategy":
            return _read_text(name, value)
    if not isinstance(value, bool | np.bool_):
        raise InvalidRequest(f"{name} must be true or false, not {_brief(value)}")
    return bool(value)


def _read_number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    fits = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not fits or not least <= value <= most or not math.isfinite(value):
        noun = "an integer" if kind is int else "a number"
        raise InvalidRequest(f"{name} must be {noun} from {least} to {most}, not {_brief(value)}")
    return kind(value)


def _read_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{name} must be a string, not {_brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{name} is not valid UTF-8 at character {error.start}") from None
    return value


def _read_ids(name: str, value: Any) -> tuple[int, ...]:
    ids = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(ids, list | tuple):
        wanted = "a list" if name == "stop_ids" else "a string or a list"
        raise InvalidRequest(f"{name} must be {wanted} of token ids, not {_brief(value)}")
    return tuple(_read_number(f"a token id in {name}", id_, int, 0, _INT32) for id_ in ids)


def _read_stops(value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or len(stops) > MOST_STOPS:
        raise InvalidRequest(f"stop must be a string, or a list of at most {MOST_STOPS}")
    if not all(0 < len(_read_text("stop", stop)) <= LONGEST_STOP for stop in stops):
        raise InvalidRequest(f"each stop string must have 1 to {LONGEST_STOP} characters")
    return tuple(stops)


def _read_message(name: str, message: Any) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidRequest(f"{name} must be a {{role, content}} object, not {_brief(message)}")
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise InvalidRequest(f"{name}.role must be one of {', '.join(ROLES)}, not {_brief(role)}")
    return {"role": role, "content": _read_text(f"{name}.content", content)}


def _brief(value: Any) -> str:
    return ascii(value)[:40]
