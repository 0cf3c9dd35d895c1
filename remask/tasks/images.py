"""Takes the images out of a chat, and puts their tokens into its prompt.

In between, a message's content is plain text, in which `_MARK` stands for each image.
"""

import copy
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from remask.images.pictures import Picture, named
from remask.images.sources import read_url
from remask.models.vision import Vision
from remask.text.tokenizer import Tokenizer
from remask_client import InvalidRequest, Request
from remask_client.chat import Message

MOST_BYTES_IN_ALL = 64 * 2**20
_MARK = secrets.token_hex(16)


def has_images(request: Request) -> bool:
    return any(isinstance(message["content"], list) for message in request.messages or ())


class ChatImages:
    def __init__(self, vision: Vision, tokenizer: Tokenizer, allowed_hosts: Sequence[str]) -> None:
        self._vision, self._tokenizer, self._allowed_hosts = vision, tokenizer, allowed_hosts

    def take_from(self, request: Request) -> tuple[Request, list[Picture]]:
        """The request with text alone, and its images, which are checked but not decoded."""
        if request.task or request.prompt_logprobs:
            name = "task" if request.task else "prompt_logprobs"
            raise InvalidRequest(f"{name} takes no images", name)
        messages, pictures = list(request.messages or ()), list[Picture]()
        for index, message in enumerate(messages):
            if isinstance(parts := message["content"], str):
                continue
            for given in (part["image_url"] for part in parts if "image_url" in part):
                with named(name := f"image {len(pictures) + 1}, in messages[{index}],"):
                    data = read_url(given["url"], self._allowed_hosts)
                    is_low = given["detail"] == "low"
                    pictures.append(Picture.read(name, data, self._vision, is_low))
                if sum(len(each.data) for each in pictures) > MOST_BYTES_IN_ALL:
                    limit = f"more than {MOST_BYTES_IN_ALL >> 20} MB"
                    raise InvalidRequest(f"the images have {limit} together", "messages")
            messages[index] = message | {"content": "".join(p.get("text", _MARK) for p in parts)}
        object.__setattr__(request := copy.copy(request), "messages", messages)
        return request, pictures

    def for_template(self, message: Message) -> Message:
        """With parts, as transformers gives them. Templates take only text as a tool's result."""
        first, *rest = message["content"].split(_MARK)
        if not (rest and message["role"] == "user" and self._takes_parts):
            spelt = self._vision.in_template(self._tokenizer.spell) if rest else ""
            return message | {"content": spelt.join([first, *rest])}
        parts = [{"type": "text", "text": first}]
        for text in rest:
            parts += {"type": "image"}, {"type": "text", "text": text}
        return message | {"content": [part for part in parts if part.get("text") != ""]}

    def expand(self, prompt: list[int], pictures: Sequence[Picture]) -> list[int]:
        """Replace each of the template's placeholders with all the tokens of its image."""
        vision, tokenizer, expanded = self._vision, self._tokenizer, list[int]()
        if (count := prompt.count(vision.placeholder)) != len(pictures):
            message = f"the chat template shows {count} of the {len(pictures)} images"
            raise InvalidRequest(message, "messages")
        texts = (vision.text(each.tiling, tokenizer.spell) for each in pictures)
        for id_ in prompt:
            expanded += tokenizer.encode_suffix(next(texts)) if id_ == vision.placeholder else [id_]
        return expanded

    @cached_property
    def _takes_parts(self) -> bool:
        with suppress(InvalidRequest):
            shown = self._tokenizer.render([{"role": "user", "content": [{"type": "image"}]}])
            return self._vision.placeholder in self._tokenizer.encode_suffix(shown)
        return False
