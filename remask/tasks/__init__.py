"""Turns a request into a `PreparedPrompt`: the model's input, and how its answer is parsed."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace

from remask.images.pictures import Picture
from remask.tasks.apply import prepare_apply
from remask.tasks.chat import encode_chat_request, prepare_chat, prepare_prompt
from remask.tasks.edit import prepare_edit
from remask.tasks.fim import prepare_fim
from remask.tasks.images import has_images
from remask.tasks.prompt_builder import PreparedPrompt, PromptBuilder
from remask_client import InvalidRequest, Request

__all__ = ["PreparedPrompt", "PromptBuilder", "prepare", "prompt_ids"]

_TEMPLATE_OPTIONS = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message")
_TASKS = {"fim": prepare_fim, "edit": prepare_edit, "apply": prepare_apply}


def prompt_ids(request: Request, builder: PromptBuilder) -> list[int]:
    """A request's token ids, even if they exceed the context, so that a client can count them."""
    request, pictures = _without_images(request, builder)
    builder.refuse_uncountable(_text_of(request))
    builder = replace(builder, context=2 * builder.most_counted)
    if request.messages and not request.task:
        return encode_chat_request(request, builder, pictures)[0]
    unconstrained = replace(request, json_schema=None, regex=None, choices=())
    return list(_prepare(unconstrained, builder).prompt)


def prepare(request: Request, builder: PromptBuilder) -> PreparedPrompt:
    """Render and tokenize a request, once for all its choices.

    The `n` choices of a call arrive as separate requests that differ only in their seed. They
    have a `request_id` and a tenant in common, so no other request finds their prompt.
    """

    def build() -> PreparedPrompt:
        plain, pictures = _without_images(request, builder)
        if not request.task and request.suffix is None:  # the others cut their text to fit
            builder.refuse_uncountable(_text_of(plain))
        prepared = _prepare(plain, builder, pictures)
        vision = builder.bundle.vision
        if vision and not pictures and vision.placeholder in prepared.prompt:
            raise InvalidRequest(
                f"the prompt has token {vision.placeholder}, the placeholder of an image: "
                "send images as parts of messages"
            )
        return prepared

    if not request.request_id:
        return build()
    key = hashlib.sha256(json.dumps(vars(request) | {"seed": None}).encode()).digest()
    return builder.recent.get(key, build).for_another_choice()


def _without_images(request: Request, builder: PromptBuilder) -> tuple[Request, list[Picture]]:
    if not has_images(request):
        return request, []
    if not builder.images:
        raise InvalidRequest(
            "messages has an image, and this model reads text only: send a description", "messages"
        )
    return builder.images.take_from(request)


def _text_of(request: Request) -> str:
    if request.messages:
        return json.dumps([request.messages, request.tools], ensure_ascii=False)
    return "".join(each for each in (request.prompt, request.suffix) if isinstance(each, str))


def _prepare(
    request: Request, builder: PromptBuilder, pictures: Sequence[Picture] = ()
) -> PreparedPrompt:
    if request.task or not request.messages:
        for name in _TEMPLATE_OPTIONS:
            if getattr(request, name) not in (None, {}):
                other = f"the task {request.task}" if request.task else "a prompt"
                raise InvalidRequest(f"{name} goes with a chat, not with {other}", name)
    if request.task:
        return _TASKS[request.task](request, builder)
    if request.messages:
        return prepare_chat(request, builder, pictures)
    if request.suffix is not None and not builder.has_full_attention:
        return prepare_fim(request, builder)
    return prepare_prompt(request, builder)
