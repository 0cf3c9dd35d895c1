"""Turns a request into a `PreparedPrompt`: the model's input, and how its answer is parsed."""

from dataclasses import replace

from remask.tasks.apply import prepare_apply
from remask.tasks.chat import prepare_chat, prepare_prompt
from remask.tasks.edit import prepare_edit
from remask.tasks.fim import prepare_fim
from remask.tasks.model import Model, PreparedPrompt
from remask_client import Request

__all__ = ["Model", "PreparedPrompt", "prepare", "prompt_ids"]

_COUNTED_TOKENS = 1 << 21
_TASKS = {"fim": prepare_fim, "edit": prepare_edit, "apply": prepare_apply}


def prompt_ids(request: Request, model: Model) -> list[int]:
    """Also of a prompt that is too long, so that a client can count it."""
    return list(
        prepare(request, replace(model, context=max(_COUNTED_TOKENS, model.context))).prompt
    )


def prepare(request: Request, model: Model) -> PreparedPrompt:
    if request.task:
        return _TASKS[request.task](request, model)
    if request.messages:
        return prepare_chat(request, model)
    if request.suffix is not None and not model.has_full_attention:
        return prepare_fim(request, model)
    return prepare_prompt(request, model)
