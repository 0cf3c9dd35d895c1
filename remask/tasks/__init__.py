"""Turns a request into a `PreparedPrompt`: the model's input, and how its answer is parsed."""

from dataclasses import replace

from remask.tasks.apply import prepare_apply
from remask.tasks.chat import encode_chat_request, prepare_chat, prepare_prompt
from remask.tasks.edit import prepare_edit
from remask.tasks.fim import prepare_fim
from remask.tasks.model import Model, PreparedPrompt
from remask_client import InvalidRequest, Request

__all__ = ["Model", "PreparedPrompt", "prepare", "prompt_ids"]

_COUNTED_TOKENS = 1 << 21
_TEMPLATE_OPTIONS = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message")
_TASKS = {"fim": prepare_fim, "edit": prepare_edit, "apply": prepare_apply}


def prompt_ids(request: Request, model: Model) -> list[int]:
    """Also of a prompt that is too long, so that a client can count it."""
    model = replace(model, context=max(_COUNTED_TOKENS, model.context))
    if request.messages and not request.task:
        return encode_chat_request(request, model)[0]
    unconstrained = replace(request, json_schema=None, regex=None, choices=())
    return list(prepare(unconstrained, model).prompt)


def prepare(request: Request, model: Model) -> PreparedPrompt:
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
