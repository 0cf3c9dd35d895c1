"""Finds where each token starts in a text, since `tokenizers` 1 gives no offsets."""

from collections.abc import Sequence

import numpy as np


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
