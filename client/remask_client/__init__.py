"""gRPC and HTTP clients for a Remask server, and the request, reply and error types."""

from remask_client.chat import image_part
from remask_client.client import AsyncClient, Client
from remask_client.errors import (
    Cancelled,
    ContextLengthExceeded,
    DeadlineExceeded,
    InternalError,
    InvalidRequest,
    Overloaded,
    RemaskError,
    Unauthenticated,
    Unavailable,
)
from remask_client.reply import Reply, Span, ToolCall, Update
from remask_client.request import Request

__all__ = [
    "AsyncClient",
    "Cancelled",
    "Client",
    "ContextLengthExceeded",
    "DeadlineExceeded",
    "InternalError",
    "InvalidRequest",
    "Overloaded",
    "RemaskError",
    "Reply",
    "Request",
    "Span",
    "ToolCall",
    "Unauthenticated",
    "Unavailable",
    "Update",
    "image_part",
]
