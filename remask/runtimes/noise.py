"""The Gumbel noise of a seed: a hash of the seed, the token's number in the answer, and its id.

It has no state, so a GPU's kernel computes the same noise for any token in any order.
"""

import struct
from functools import cache, lru_cache
from hashlib import blake2b

import numpy as np

MIXERS = (0x21F0AAAD, 0x735A2D97)


def key_words(seed: int, key: int) -> tuple[int, int]:
    """An odd multiplier and an increment, as signed 32-bit integers."""
    digest = blake2b(b"%d %d" % (seed, key), digest_size=8).digest()
    return int.from_bytes(digest[:4], signed=True) | 1, int.from_bytes(digest[4:], signed=True)


@lru_cache(maxsize=1 << 14)  # the keys of rejected drafts are drawn again
def key_bytes(seed: int, key: int) -> bytes:
    """`key_words` as a GPU reads them."""
    return struct.pack("2i", *key_words(seed, key))


def bits(words: tuple[int, int], vocab: int) -> np.ndarray:
    """32 random bits for each token of the vocabulary."""
    multiplier, increment = np.array(words, np.int32).view(np.uint32)
    keyed = _mixed_ids(vocab) * multiplier
    keyed += increment
    return _mix(keyed)


def gumbel(bits: np.ndarray) -> np.ndarray:
    """The smallest bits give the largest noise, and `log1p` keeps all 32 bits of those."""
    return -np.log(-np.log1p((bits + 0.5) / -(2**32)))


@cache
def _mixed_ids(vocab: int) -> np.ndarray:
    return _mix(np.arange(vocab, dtype=np.uint32))


def _mix(x: np.ndarray) -> np.ndarray:
    """Hashes each integer, in place."""
    for shift, multiplier in zip((16, 15), MIXERS, strict=True):
        x ^= x >> np.uint32(shift)
        x *= np.uint32(multiplier)
    return x
