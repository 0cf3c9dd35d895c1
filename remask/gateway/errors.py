"""OpenAI's error bodies and statuses."""

import json
import logging
import re
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from remask_client import RemaskError
from remask_client.request import OPTIONS

log = logging.getLogger(__name__)

_RETRY_SECONDS = "1"
_STATUSES = {
    "invalid_request": (400, None),
    "context_length_exceeded": (400, "context_length_exceeded"),
    "overloaded": (429, "rate_limit_reached"),
    "unavailable": (503, "service_unavailable"),
    "deadline_exceeded": (504, "timeout"),
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_OPTION = re.compile(rf"(?:unsupported )?({'|'.join(OPTIONS)})\b")


@dataclass
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """What we didn't foresee goes to the log, and not to the client."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RemaskError):
            status, code = _STATUSES.get(error.code, (500, "server_error"))
            option = _OPTION.match(str(error))
            return cls(status, str(error), code, option[1] if option else None)
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            param = str(first["loc"][0])[:60] if first["loc"] else None
            return cls(400, f"{param or 'the body'}: {first['msg']}", None, param)
        log.error("A request failed", exc_info=error)
        return cls(500, f"the request failed with {type(error).__name__}", "server_error")

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        headers = {"Retry-After": _RETRY_SECONDS} if self.status in (429, 503) else {}
        return Response(json.dumps(self.body()), self.status, headers, "application/json")
