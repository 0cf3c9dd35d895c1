"""Runs a `tokenizer.json`. This is the only module that knows how `tokenizers` 0.x and 1 differ."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

# Since release 1, a `Tokenizer` is only a specification, and what it compiles to does the work.
_COMPILES = hasattr(Tokenizer, "compile")


class Encoder:
    def __init__(self, tokenizer_json: str) -> None:
        self._json = tokenizer_json
        loaded: Any = Tokenizer.from_str(tokenizer_json)
        self._tokenizer = loaded.compile() if _COMPILES else loaded

    def vocab(self) -> dict[str, int]:
        """Every token's id, those of added tokens included."""
        return self._tokenizer.get_vocab()

    def added_tokens(self) -> dict[int, AddedToken]:
        tokenizer = self._tokenizer
        return tokenizer.added_tokens if _COMPILES else tokenizer.get_added_tokens_decoder()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Special tokens' spellings are those tokens."""
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_literal(self, text: str) -> list[int]:
        """Special tokens' spellings are text."""
        if _COMPILES:
            options = {"add_special_tokens": False, "encode_special_tokens": True}
            return self._tokenizer.encode(text, **options).ids
        return self._literal.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens)

    @cached_property
    def _literal(self) -> Any:
        """In 0.x the choice is a tokenizer's state, so threads need a second tokenizer for it."""
        tokenizer: Any = Tokenizer.from_str(self._json)
        tokenizer.encode_special_tokens = True
        return tokenizer
