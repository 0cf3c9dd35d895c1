"""Turns prompts and chats into token ids, and ids into text."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from remask.text.offsets import token_starts
from remask.text.stream import Decode
from remask.text.template import ChatTemplate
from remask.text.tool_calls import CallForm, find_form
from remask_client.chat import Message
from remask_client.errors import InvalidRequest
from remask_export import ModelError, Vocabulary
from remask_export.encoder import Encoder

if TYPE_CHECKING:
    from remask.text.grammars import Grammars


_PROMPT_END = 8  # tokens in which a template opens or closes the thinking


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, logits: int = 0) -> None:
        """`logits` is the model's number of them, which can be more than there are tokens."""
        self._vocabulary = vocabulary
        self._encoder = Encoder(vocabulary.tokenizer_json)
        self._template = None
        if vocabulary.chat_template:
            self._template = ChatTemplate(vocabulary.chat_template, vocabulary.template_variables)
        added = self._encoder.added_tokens()
        self.added_ids = {token.content: id_ for id_, token in added.items()}
        self._special_ids = {token.content: id_ for id_, token in added.items() if token.special}
        spellings = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        tokens = self._encoder.vocab()
        self.longest_token = max(map(len, tokens))
        self.size = max(logits, max(tokens.values()) + 1)

    @property
    def can_chat(self) -> bool:
        return self._template is not None

    @property
    def think_ids(self) -> tuple[int, int] | None:
        """The tokens around a model's thinking, if it has them and its family lets it think."""
        opening, closing = map(self.added_ids.get, ("<think>", "</think>"))
        is_off = self._vocabulary.template_variables.get("enable_thinking") is False
        return None if is_off or opening is None or closing is None else (opening, closing)

    def thinking_state(self, prompt: Sequence[int]) -> bool | None:
        """True if a prompt ends in an open thought, and False if it has just closed one."""
        ids = self.think_ids or ()
        marks = [token for token in prompt[-_PROMPT_END:] if token in ids]
        return ids.index(marks[-1]) == 0 if marks else None

    @cached_property
    def end_of_turn(self) -> int:
        """Of the stop ids, the one that the template writes after an answer."""
        stop_ids, written = self._vocabulary.stop_ids, []
        if not stop_ids:
            raise ModelError("the model has no stop token: set eos_token_id in config.json")
        if self.can_chat:
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
            written = self.encode_suffix(self._render(chat).partition("\ue000")[2])
        return next((id_ for id_ in written if id_ in stop_ids), stop_ids[0])

    @cached_property
    def call_form(self) -> CallForm | None:
        """How the template writes tool calls, if we can follow that."""
        return find_form(lambda m, tools: self._render(m, tools=tools, add_generation_prompt=False))

    @cached_property
    def grammars(self) -> "Grammars":
        from remask.text.grammars import Grammars  # on use, so that a GPU benchmark runs without

        v = self._vocabulary
        return Grammars(v.tokenizer_json, self.size, v.stop_ids, self.added_ids)

    @cached_property
    def follows_grammars(self) -> bool:
        try:
            return bool(self.grammars)
        except (InvalidRequest, ImportError):
            return False

    def warm_up(self) -> None:
        """Build now what would hold up every stream on its first use."""
        self.encode_literal("".join(self._special_ids))
        self.bytes_of(0)

    def bytes_of(self, token: int) -> bytes:
        """Which can be a part of a character."""
        if self.follows_grammars:
            return self.grammars.bytes_of(token)
        return self._encoder.decode([token], skip_special_tokens=False).encode()

    def spell(self, ids: Sequence[int]) -> str:
        """The text of any ids, with special tokens."""
        if (largest := max(ids, default=0)) >= self.size:
            raise InvalidRequest(f"token id {largest} is outside the vocabulary of {self.size}")
        return self._encoder.decode(list(ids), skip_special_tokens=False)

    def encode(self, prompt: str) -> list[int]:
        """A raw prompt: special tokens' spellings are those tokens."""
        return self._encoder.encode(prompt, add_special_tokens=True)

    def encode_suffix(self, suffix: str) -> list[int]:
        return self._encoder.encode(suffix)

    def encode_literal(self, text: str) -> list[int]:
        """Special tokens' spellings are text."""
        if self._special.search(text):
            return self._encoder.encode_literal(text)
        return self._encoder.encode(text)

    def token_starts(self, text: str) -> list[int]:
        ids = self._encoder.encode(text)
        spellings = {id_: self.bytes_of(id_) for id_ in set(ids)}
        return token_starts(text, [spellings[id_] for id_ in ids])

    def start_of_text(self) -> list[int]:
        """What stands in for an empty prompt."""
        start = self._vocabulary.template_variables.get("bos_token") or ""
        return self.encode_suffix(start)

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoder.decode(ids, skip_special_tokens=True)

    def decoder(self, shown: str = "", hidden: Sequence[int] = ()) -> Decode:
        """As `decode`, but the special tokens spelt in `shown` appear, and `hidden` never do."""
        dropped = {*hidden, *(id_ for s, id_ in self._special_ids.items() if s not in shown)}
        return lambda ids: self._encoder.decode([i for i in ids if i not in dropped], False)

    def encode_chat(
        self, messages: Sequence[Message], prefill: str = "", **variables: Any
    ) -> list[int]:
        """Only the template can write special tokens: in a message, their spelling is text.

        `prefill` is the start of the answer, and `variables` go to the template.
        """
        marker = secrets.token_hex(16)

        def hide(text: str) -> str:
            return self._special.sub(lambda match: f"{marker}{match[0].encode().hex()}.", text)

        rendered = self._render(_map_texts(hide, messages), **_map_texts(hide, variables))
        rendered += hide(prefill)
        if marker not in rendered:
            return self.encode_suffix(rendered)
        ids = []
        for index, piece in enumerate(self._special.split(rendered)):
            if index % 2:
                ids.append(self._special_ids[piece])
            else:
                text = re.sub(rf"{marker}(\w+)\.", lambda m: bytes.fromhex(m[1]).decode(), piece)
                ids += self.encode_literal(text)
        return ids

    def open_user_turn(self, opening: str) -> list[int]:
        """A chat that breaks off inside the user's first message, for the model to go on with."""
        marker = secrets.token_hex(16)
        before = self._render([{"role": "user", "content": marker}]).partition(marker)[0]
        return self.encode_suffix(before + opening)

    def _render(self, messages: Sequence[Message], **variables: Any) -> str:
        if self._template is None:
            raise InvalidRequest("this model has no chat template: send a prompt, not messages")
        return self._template.render(messages, **variables)


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(key): _map_texts(change, each) for key, each in value.items()}
    return [_map_texts(change, v) for v in value] if isinstance(value, list | tuple) else value
