"""Turns a request into its canvas: what the model is given, and how its answer is read."""

from remask.decoding.canvas import Canvas
from remask.tasks.apply import brief_apply
from remask.tasks.briefing import Model
from remask.tasks.chat import brief_chat, brief_prompt
from remask.tasks.edit import brief_edit
from remask.tasks.fim import brief_fim
from remask_client import Request

__all__ = ["Model", "lay_canvas"]

_TASKS = {"fim": brief_fim, "edit": brief_edit, "apply": brief_apply}


def lay_canvas(request: Request, model: Model) -> Canvas:
    if request.task:
        brief = _TASKS[request.task](request, model)
    elif request.messages:
        brief = brief_chat(request, model)
    elif request.suffix is not None and not model.sees_ahead:
        brief = brief_fim(request, model)
    else:
        brief = brief_prompt(request, model)
    return Canvas(request, brief, model.codec.bytes_of)
