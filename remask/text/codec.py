"""Turns prompts and chats into token ids, and ids into text."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property

from tokenizers import Tokenizer

from remask.text.template import ChatTemplate
from remask_client.errors import InvalidRequest
from remask_export import Vocabulary


class Codec:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)
        self._template = None
        if vocabulary.chat_template:
            self._template = ChatTemplate(vocabulary.chat_template, vocabulary.template_variables)
        added = self._tokenizer.get_added_tokens_decoder()
        self._special_ids = {token.content: id_ for id_, token in added.items() if token.special}
        spellings = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))

    @property
    def can_chat(self) -> bool:
        return self._template is not None

    def encode(self, prompt: str) -> list[int]:
        """A raw prompt: special tokens' spellings are those tokens."""
        return self._tokenizer.encode(prompt).ids

    def encode_suffix(self, suffix: str) -> list[int]:
        return self._tokenizer.encode(suffix, add_special_tokens=False).ids

    def start_of_text(self) -> list[int]:
        """What stands in for an empty prompt."""
        start = self._vocabulary.template_variables.get("bos_token") or ""
        return self.encode_suffix(start)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Only the template can write special tokens: in a message, their spelling is text."""
        if not any(self._special.search(message["content"]) for message in messages):
            return self._tokenizer.encode(self._render(messages), add_special_tokens=False).ids
        marker = secrets.token_hex(16)

        def hide(match: re.Match[str]) -> str:
            return f"{marker}{match[0].encode().hex()}."

        hidden = [{**m, "content": self._special.sub(hide, m["content"])} for m in messages]
        ids = []
        for index, piece in enumerate(self._special.split(self._render(hidden))):
            if index % 2:
                ids.append(self._special_ids[piece])
            else:
                text = re.sub(rf"{marker}(\w+)\.", lambda m: bytes.fromhex(m[1]).decode(), piece)
                ids += self._literal.encode(text, add_special_tokens=False).ids
        return ids

    def open_user_turn(self, opening: str) -> list[int]:
        """A chat that breaks off inside the user's first message, for the model to go on with."""
        marker = secrets.token_hex(16)
        before = self._render([{"role": "user", "content": marker}]).partition(marker)[0]
        return self._tokenizer.encode(before + opening, add_special_tokens=False).ids

    def _render(self, messages: Sequence[Mapping[str, str]]) -> str:
        if self._template is None:
            raise InvalidRequest("this model has no chat template: send a prompt, not messages")
        return self._template.render(messages)

    @cached_property
    def _literal(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._vocabulary.tokenizer_json)
        tokenizer.encode_special_tokens = True
        return tokenizer
