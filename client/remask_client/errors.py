"""Typed errors. Triton drops status codes from streams, so the code leads the message."""

import re
from typing import ClassVar


class RemaskError(Exception):
    code: ClassVar[str] = "internal"

    def to_wire(self) -> str:
        return f"{self.code}: {self}"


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
    """The wait for a free row would be too long. Try again later."""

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


_BY_CODE = {
    kind.code: kind
    for kind in (
        InvalidRequest,
        ContextLengthExceeded,
        Unauthenticated,
        Overloaded,
        DeadlineExceeded,
        Cancelled,
        Unavailable,
        InternalError,
    )
}
CODES = tuple(_BY_CODE)
_CODED = re.compile(rf"\b({'|'.join(_BY_CODE)}): (.*)", re.DOTALL)


def from_wire(message: str) -> RemaskError:
    """Rebuild an error from its message. One without a code comes from Triton itself."""
    if match := _CODED.search(message):
        return _BY_CODE[match[1]](match[2])
    if re.search("unknown model|not ready|not healthy|exiting", message):
        return Unavailable(message)
    return InternalError(message)
