"""Typed errors, and their form on the wire: `code: message [param=top_k]`.

Triton gives a stream's error only as text, so the code and the fields travel in that text.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

_FIELDS = ("param", "limit", "prompt_tokens")
_SUFFIX = re.compile(r" \[(?:param=(\w+))? ?(?:limit=(\d+))? ?(?:prompt_tokens=(\d+))?\]\Z")


class RemaskError(Exception):
    code: ClassVar[str] = "internal"

    def __init__(
        self,
        message: str = "",
        param: str | None = None,
        limit: int | None = None,
        prompt_tokens: int | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param  # the request option at fault
        self.limit = limit  # the context's size in tokens, if the prompt doesn't fit
        self.prompt_tokens = prompt_tokens  # an estimate, if the prompt was too long to count

    def to_wire(self) -> str:
        fields = " ".join(f"{name}={value}" for name in _FIELDS if (value := getattr(self, name)))
        # Empty brackets keep a message that ends in brackets from being read as fields.
        suffix = f" [{fields}]" if fields or str(self).endswith("]") else ""
        return f"{self.code}: {self}{suffix}"


class InvalidRequest(RemaskError, ValueError):
    """The request is wrong, and would fail again."""

    code = "invalid_request"


class ContextLengthExceeded(InvalidRequest):
    """The prompt leaves no room for an answer."""

    code = "context_length_exceeded"


class Unauthenticated(RemaskError):
    """The server asks for an API key, and got none or a wrong one."""

    code = "unauthenticated"


class Overloaded(RemaskError):
    """The request would wait too long in the queue. Try again later."""

    code = "overloaded"


class DeadlineExceeded(RemaskError, TimeoutError):
    """The request's `timeout` ran out."""

    code = "deadline_exceeded"


class Cancelled(RemaskError):
    """The caller gave the request up."""

    code = "cancelled"


class Unavailable(RemaskError):
    """The server can't be reached, or is shutting down."""

    code = "unavailable"


class InternalError(RemaskError):
    """The server failed on this request."""


_BY_CODE = {kind.code: kind for kind in RemaskError.__subclasses__()}
_BY_CODE[ContextLengthExceeded.code] = ContextLengthExceeded
CODES = tuple(_BY_CODE)
_CODED = re.compile(rf"\b({'|'.join(CODES)}): (.*)", re.DOTALL)


def from_wire(text: str) -> RemaskError:
    """Rebuild an error from `to_wire`'s text. Text without a code comes from Triton itself."""
    if not (coded := _CODED.search(text)):
        is_away = re.search("unknown model|not ready|not healthy|exiting", text)
        return Unavailable(text) if is_away else InternalError(text)
    kind, message = _BY_CODE[coded[1]], coded[2]
    if not (suffix := _SUFFIX.search(message)):
        return kind(message)
    limit, tokens = (int(digits) if digits else None for digits in suffix.group(2, 3))
    return kind(message[: suffix.start()], suffix[1], limit, tokens)


@contextmanager
def blame(param: str) -> Iterator[None]:
    """Set `param` on any `InvalidRequest` from the block that names no option yet."""
    try:
        yield
    except InvalidRequest as error:
        error.param = error.param or param
        raise
