"""llama-server's own routes: `/infill`, as llama.vim and llama.vscode call it, and `/props`."""

import asyncio
import re
import time
from contextlib import aclosing
from importlib.metadata import version
from typing import Any, ClassVar

from pydantic import Field
from starlette.responses import Response

from remask.gateway.apis.defaults import Defaults
from remask.gateway.apis.fields import ListOf, Object, member, objects
from remask.gateway.apis.handler import Call, json_response
from remask.gateway.apis.openai_requests import MOST_CHOICES, Body, ChatBody, TextBody
from remask.gateway.apis.refusals import Harmless
from remask.gateway.routing.backends import Backend
from remask.gateway.routing.models import Catalogue
from remask_client import Request, Update

_VARIED_TEMPERATURE = 0.75  # several greedy completions would all be the same

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
_UNSET = -1  # llama-server's word for no limit, and for a random seed


class InfillBody(Body):
    refused: ClassVar[Harmless] = {"stream": (False,), "n": (1,)}

    input_prefix: str = ""
    input_suffix: str = ""
    prompt: str | None = Field(None, description="The cursor's line, up to the cursor.")
    input_extra: ListOf[Object] | None = Field(None, description="Each has a filename and a text.")
    n_predict: int | None = Field(None, ge=-1)
    n_cmpl: int | None = Field(None, ge=1, le=MOST_CHOICES)
    n_indent: int | None = Field(None, le=1024, description="0 and less turn it off.")
    t_max_predict_ms: float | None = None
    response_fields: ListOf[str] | None = None

    def as_fim(self) -> TextBody:
        """Make a FIM body. Other files come first, so they stay cached and are cut first."""
        extra = objects("input_extra", self.input_extra or [])
        chunks = [member(chunk, f"{at}.text", str).rstrip("\n") + "\n\n" for at, chunk in extra]
        fields = self.shared_fields() | {"suffix": self.input_suffix, "n": self.n_cmpl}
        fields["prompt"] = "".join([*chunks, self.input_prefix, self.prompt or ""])
        if self.n_predict not in (None, -1):
            fields["max_tokens"] = self.n_predict or 1  # 0 only fills the prefix cache
        if self.temperature is None and (self.n_cmpl or 1) > 1:
            fields["temperature"] = _VARIED_TEMPERATURE
        return TextBody.model_validate(fields)


async def infill(call: Call) -> Response:
    body = InfillBody.model_validate(call.given)
    model, backend = call.catalogue.find(body.model)
    requests = body.as_fim().requests("fim", call.id, call.api_key)
    tasks = [asyncio.create_task(_complete(body, backend, request)) for request in requests]
    try:
        answers = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    results = [
        _selected({"index": index, "model": model, **answer}, body.response_fields)
        for index, answer in enumerate(answers)
    ]
    return json_response(results if len(results) > 1 else results[0])


async def _complete(body: InfillBody, backend: Backend, request: Request) -> Object:
    began, first, text, last, end = time.monotonic(), 0.0, "", Update(), None
    async with aclosing(backend.call(request, True)) as updates:
        async for last in updates:
            first = first or time.monotonic()
            text += last.text
            if (end := _early_end(body, text, 1000 * (time.monotonic() - first))) is not None:
                break
    timings = {"cache_n": last.cached_tokens}
    timings |= _timing("prompt", last.prompt_tokens - last.cached_tokens, first - began)
    timings |= _timing("predicted", last.completion_tokens, time.monotonic() - first)
    return {
        "content": "" if body.n_predict == 0 else text[:end],
        "stop": True,
        "stop_type": "eos" if end is None and last.finish_reason == "stop" else "limit",
        "truncated": last.truncated,
        "tokens_evaluated": last.prompt_tokens,
        "tokens_predicted": last.completion_tokens,
        "tokens_cached": last.prompt_tokens + last.completion_tokens,
        "timings": timings,
        "warning": body.with_warnings(last).warning,
    }


def _early_end(body: InfillBody, text: str, milliseconds: float) -> int | None:
    """Where to cut the answer: at a line with too little indent, or at a line end on timeout."""
    least = body.n_indent or 0
    if least > 0 and (found := re.search(rf"\n[ \t]{{0,{least - 1}}}\S", text)):
        return found.start()
    if 0 < (body.t_max_predict_ms or 0) < milliseconds and "\n" in text.lstrip():
        return text.rindex("\n")
    return None


def _timing(phase: str, tokens: int, seconds: float) -> Object:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / max(tokens, 1),
        f"{phase}_per_second": tokens / max(seconds, 1e-6),
    }


def _selected(result: Object, paths: list[str] | None) -> Object:
    """A nested field is asked for, and given, under a key such as `timings/prompt_n`."""
    if not paths:
        return result
    flat: dict[str, Any] = {f"timings/{key}": value for key, value in result["timings"].items()}
    flat |= result
    return {path: flat[path] for path in paths if path in flat}


async def props(catalogue: Catalogue, defaults: Defaults, model: str | None) -> Object:
    """`/props`, from which clients read the context size and the chat template."""
    id_, backend = catalogue.find(model)
    facts, template = await backend.describe(), await backend.query({"query": "chat_template"})
    plain = defaults.fill({"messages": [{"role": "user", "content": "?"}]})
    (chat,) = ChatBody.model_validate(plain).requests(None, "props")
    params = {name: getattr(chat, name) for name in _SAMPLING}
    params["repeat_penalty"] = chat.repetition_penalty
    params["seed"] = _UNSET if chat.seed is None else chat.seed
    params["n_predict"] = params["max_tokens"] = defaults.max_new_tokens or _UNSET
    return {
        "default_generation_settings": {"n_ctx": facts["max_context"], "params": params},
        "total_slots": facts["max_batch"],
        "model_alias": id_,
        "model_path": facts["model"],
        "chat_template": template.text,
        "modalities": {"vision": False, "audio": False},
        "build_info": f"remask-{version('remask')}",
    }
