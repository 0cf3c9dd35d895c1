"""Runs a `tokenizer.json`. This is the only module that knows how `tokenizers` 0.x and 1 differ."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from remask.errors import ModelError

# Since release 1, a `Tokenizer` is only a specification, and what it compiles to does the work.
_COMPILES = hasattr(Tokenizer, "compile")
_LONG_TEXT = 2048  # characters: about 2 ms


class Encoder:
    def __init__(self, tokenizer_json: str) -> None:
        self._json = tokenizer_json
        try:
            loaded: Any = Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # the library has no type of its own
            raise ModelError(f"tokenizer.json is damaged: {error}") from None
        self._tokenizer = loaded.compile() if _COMPILES else loaded

    def vocab(self) -> dict[str, int]:
        """Every token's id, those of added tokens included."""
        return self._tokenizer.get_vocab()

    def added_tokens(self) -> dict[int, AddedToken]:
        tokenizer = self._tokenizer
        return tokenizer.added_tokens if _COMPILES else tokenizer.get_added_tokens_decoder()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Special tokens' spellings are those tokens."""
        return _encode(self._tokenizer, text, add_special_tokens=add_special_tokens)

    def encode_literal(self, text: str) -> list[int]:
        """Special tokens' spellings are text."""
        if _COMPILES:
            options = {"add_special_tokens": False, "encode_special_tokens": True}
            return _encode(self._tokenizer, text, **options)
        return _encode(self._literal, text, add_special_tokens=False)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens)

    @cached_property
    def _literal(self) -> Any:
        """In 0.x the choice is a tokenizer's state, so threads need a second tokenizer for it."""
        tokenizer: Any = Tokenizer.from_str(self._json)
        tokenizer.encode_special_tokens = True
        return tokenizer


def _encode(tokenizer: Any, text: str, **options: bool) -> list[int]:
    """In 0.x only a batch lets go of the GIL. Without that, a long text pauses every stream."""
    if _COMPILES or len(text) < _LONG_TEXT:
        return tokenizer.encode(text, **options).ids
    return tokenizer.encode_batch_fast([text], **options)[0].ids
