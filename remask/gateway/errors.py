"""Maps errors to HTTP statuses, and to bodies in OpenAI's and Anthropic's formats."""

import json
import logging
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from remask_client import RemaskError

log = logging.getLogger(__name__)

_RETRY_SECONDS = "1"
_STATUSES = {
    "invalid_request": (400, None),
    "context_length_exceeded": (400, "context_length_exceeded"),
    "unauthenticated": (401, "invalid_api_key"),
    "overloaded": (429, "rate_limit_reached"),
    "unavailable": (503, "service_unavailable"),
    "deadline_exceeded": (504, "timeout"),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}
_TOO_LONG = "context_length_exceeded"


@dataclass
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    limit: int | None = None  # these two are as in `RemaskError`
    prompt_tokens: int | None = None

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Convert any exception. An unexpected one is logged, and the client sees only its type."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RemaskError):
            status, code = _STATUSES.get(error.code, (500, "server_error"))
            return cls(status, str(error), code, error.param, error.limit, error.prompt_tokens)
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            param = str(first["loc"][0])[:60] if first["loc"] else None
            return cls(400, f"{param or 'the body'}: {first['msg']}", None, param)
        log.error("A request failed", exc_info=error)
        return cls(500, f"the request failed with {type(error).__name__}", "server_error")

    def anthropic_body(self, request_id: str) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        message = self.message
        if self.code == _TOO_LONG:  # LiteLLM matches these words, and Claude Code reads the numbers
            sizes = (
                f"{self.prompt_tokens} tokens > {self.limit - 1} maximum: " if self.limit else ""
            )
            message = f"prompt is too long: {sizes}{message}"
        error = {"type": _ANTHROPIC_TYPES.get(self.status, usual), "message": message}
        return {"type": "error", "error": error, "request_id": request_id}

    def body(self) -> dict[str, Any]:
        message = self.message
        if self.code == _TOO_LONG:  # LiteLLM and several agents know it by OpenAI's words
            limit = f"{self.limit} tokens" if self.limit else "exceeded"
            message = f"This model's maximum context length is {limit}: {message}"
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, scope: Scope) -> Response:
        """The HTTP response, in the error format of the API that the path belongs to."""
        is_anthropics = scope["path"].startswith("/v1/messages") or (
            scope["path"].startswith("/v1/models")
            and b"anthropic-version" in dict(scope["headers"])
        )
        body = self.anthropic_body(scope["request_id"]) if is_anthropics else self.body()
        headers = {"Retry-After": _RETRY_SECONDS} if self.status in (429, 503) else {}
        return Response(json.dumps(body), self.status, headers, "application/json")
