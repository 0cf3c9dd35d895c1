"""Runs a `tokenizer.json`. This is the only module that knows how `tokenizers` 0.x and 1 differ."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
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
        """Tokenize, parsing special tokens in the text."""
        return _encode(self._tokenizer, text, add_special_tokens=add_special_tokens)

    def encode_literal(self, text: str) -> list[int]:
        """Tokenize, treating special tokens in the text as plain text."""
        if _COMPILES:
            options = {"add_special_tokens": False, "encode_special_tokens": True}
            return _encode(self._tokenizer, text, **options)
        return _encode(self._literal, text, add_special_tokens=False)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens)

    @cached_property
    def _literal(self) -> Any:
        """A second tokenizer for `encode_literal`, since 0.x has that mode as mutable state."""
        tokenizer: Any = Tokenizer.from_str(self._json)
        tokenizer.encode_special_tokens = True
        return tokenizer


def _encode(tokenizer: Any, text: str, **options: bool) -> list[int]:
    """Encode long text as a batch: in 0.x only that releases the GIL, so that streams go on."""
    if _COMPILES or len(text) < _LONG_TEXT:
        return tokenizer.encode(text, **options).ids
    return tokenizer.encode_batch_fast([text], **options)[0].ids


def token_starts(text: str, spellings: Sequence[bytes]) -> list[int]:
    """The index of the character in which each token starts, given the tokens' bytes.

    This is exact in every line that the tokens spell as it was written. In a line that the
    tokenizer normalised, or dropped bytes from, the starts are scaled to the line's length.
    """
    if not text:
        return [0] * len(spellings)
    written, spelt = (np.frombuffer(b, np.uint8) for b in (text.encode(), b"".join(spellings)))
    anchors = [np.flatnonzero(each == ord("\n")) + 1 for each in (spelt, written)]
    if len(anchors[0]) != len(anchors[1]):
        anchors = [each[:0] for each in anchors]
    lengths = np.array([len(spelling) for spelling in spellings], int)
    starts = np.interp(
        lengths.cumsum() - lengths, [0, *anchors[0], len(spelt)], [0, *anchors[1], len(written)]
    )
    characters = np.cumsum(written & 0xC0 != 0x80) - 1  # of each byte; 10xxxxxx continues one
    return characters[np.minimum(starts.astype(int), len(written) - 1)].tolist()
