"""Every route that takes a body."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from pydantic import BaseModel
from starlette.responses import Response

from remask.gateway.apis.anthropic import MessagesBody, count_tokens, create_message
from remask.gateway.apis.handler import Call, complete
from remask.gateway.apis.llama_server import InfillBody, infill
from remask.gateway.apis.openai_requests import Body, ChatBody, TextBody
from remask.gateway.apis.responses import ResponsesBody, compact, count_input_tokens, respond
from remask.gateway.apis.tokenize import DetokenizeBody, TokenizeBody, detokenize, tokenize


class Endpoint(NamedTuple):
    body: type[BaseModel]
    answer: Callable[[Call], Awaitable[Response]]
    summary: str


def _completions(body: type[Body], summary: str, task: str | None = None) -> Endpoint:
    return Endpoint(body, partial(complete, body, task), summary)


ENDPOINTS = {
    "/v1/chat/completions": _completions(ChatBody, "Answer a chat"),
    "/v1/completions": _completions(TextBody, "Continue a prompt, or fill in before a suffix"),
    "/v1/fim/completions": _completions(TextBody, "Fill in between a prompt and a suffix", "fim"),
    "/v1/edit/completions": _completions(ChatBody, "Rewrite the region at the cursor", "edit"),
    "/v1/apply/completions": _completions(ChatBody, "Merge an update into a file", "apply"),
    "/v1/responses": Endpoint(ResponsesBody, respond, "Answer in OpenAI's Responses API"),
    "/v1/responses/input_tokens": Endpoint(ResponsesBody, count_input_tokens, "Count an input"),
    "/v1/responses/compact": Endpoint(ResponsesBody, compact, "Not supported"),
    "/v1/messages": Endpoint(MessagesBody, create_message, "Answer in Anthropic's Messages API"),
    "/v1/messages/count_tokens": Endpoint(MessagesBody, count_tokens, "Count a prompt's tokens"),
    "/tokenize": Endpoint(TokenizeBody, tokenize, "Give the token ids of a prompt or a chat"),
    "/detokenize": Endpoint(DetokenizeBody, detokenize, "Spell token ids"),
    "/infill": Endpoint(InfillBody, infill, "Fill in code, in llama-server's API"),
}
