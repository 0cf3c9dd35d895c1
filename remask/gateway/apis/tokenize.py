"""vLLM's `/tokenize` and `/detokenize`."""

from typing import Any

from pydantic import BaseModel, Field
from starlette.responses import Response

from remask.gateway.apis.fields import ListOf, Object
from remask.gateway.apis.handler import Call, json_response
from remask.gateway.apis.refusals import unsupported
from remask_client import Request, wire
from remask_client.values import read_text

_CHAT_FIELDS = {"tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"}


class TokenizeBody(BaseModel, strict=True):
    model: str | None = None
    prompt: str | None = Field(None, examples=["Hello!"])
    messages: ListOf[Object] | None = None
    tools: ListOf[Object] | None = None
    chat_template: str | None = Field(None, description="Refused.")
    chat_template_kwargs: Object | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def query(self) -> dict[str, Any]:
        if self.chat_template:
            raise unsupported("chat_template")
        if self.messages is not None and self.add_special_tokens:
            raise unsupported("add_special_tokens", "add_special_tokens goes with a prompt only")
        is_bare = self.prompt == "" or (self.prompt and self.add_special_tokens is False)
        if is_bare and self.messages is None:
            return {"query": "tokenize_bare", "text_input": read_text("prompt", self.prompt)}
        names = {"prompt", "messages", *_CHAT_FIELDS}
        return wire.tokenize_query(Request.of(**{name: getattr(self, name) for name in names}))


class DetokenizeBody(BaseModel, strict=True):
    model: str | None = None
    tokens: ListOf[int]


async def tokenize(call: Call) -> Response:
    body = TokenizeBody.model_validate(call.given)
    _, backend = call.catalogue.find(body.model)
    ids, strings = (await call.query(backend, body.query())).token_ids, None
    if body.return_token_strs:
        spelt = (await call.query(backend, wire.detokenize_query(ids, "token_strings"))).token_bytes
        strings = [spelt[id_].decode() for id_ in ids]
    context = (await backend.describe())["max_context"]
    return json_response(
        {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": strings}
    )


async def detokenize(call: Call) -> Response:
    body = DetokenizeBody.model_validate(call.given)
    _, backend = call.catalogue.find(body.model)
    spelt = await call.query(backend, wire.detokenize_query(body.tokens))
    return json_response({"prompt": spelt.text})
