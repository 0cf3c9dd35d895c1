"""Turns a request into a `PreparedPrompt`: the model's input, and how its answer is parsed."""

import json
from dataclasses import replace

from remask.tasks.apply import prepare_apply
from remask.tasks.chat import encode_chat_request, prepare_chat, prepare_prompt
from remask.tasks.edit import prepare_edit
from remask.tasks.fim import prepare_fim
from remask.tasks.model import Model, PreparedPrompt
from remask_client import InvalidRequest, Request

__all__ = ["Model", "PreparedPrompt", "prepare", "prompt_ids"]

_TEMPLATE_OPTIONS = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message")
_TASKS = {"fim": prepare_fim, "edit": prepare_edit, "apply": prepare_apply}


def prompt_ids(request: Request, model: Model) -> list[int]:
    """Also of a prompt that is too long, so that a client can count it."""
    model.refuse_uncountable(_text_of(request))
    model = replace(model, context=2 * model.most_counted)
    if request.messages and not request.task:
        return encode_chat_request(request, model)[0]
    unconstrained = replace(request, json_schema=None, regex=None, choices=())
    return list(_prepare(unconstrained, model).prompt)


def prepare(request: Request, model: Model) -> PreparedPrompt:
    if not request.task and request.suffix is None:  # the others cut their text to fit
        model.refuse_uncountable(_text_of(request))
    return _prepare(request, model)


def _text_of(request: Request) -> str:
    if request.messages:
        return json.dumps([request.messages, request.tools], ensure_ascii=False)
    return "".join(each for each in (request.prompt, request.suffix) if isinstance(each, str))


def _prepare(request: Request, model: Model) -> PreparedPrompt:
    if request.task or not request.messages:
        for name in _TEMPLATE_OPTIONS:
            if getattr(request, name) not in (None, {}):
                other = f"the task {request.task}" if request.task else "a prompt"
                raise InvalidRequest(f"{name} goes with a chat, not with {other}")
    if request.task:
        return _TASKS[request.task](request, model)
    if request.messages:
        return prepare_chat(request, model)
    if request.suffix is not None and not model.has_full_attention:
        return prepare_fim(request, model)
    return prepare_prompt(request, model)
