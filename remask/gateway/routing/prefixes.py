"""Remembers which prompts a replica has had, and so is likely to hold in its prefix cache."""

import json
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, takewhile

from remask_client import Request

_CHARACTERS, _IDS = 256, 64  # in a chunk
_MOST_CHUNKS = 65536  # for each replica: about four million tokens


def prefix_keys(request: Request) -> list[int]:
    """A key for each chunk of the prompt, which also depends on its scope and earlier chunks."""
    scope = hash(request.cache_scope)
    keys = accumulate(_chunks(request), lambda key, chunk: hash((key, chunk)), initial=scope)
    return list(keys)[1:]


class Prefixes:
    def __init__(self) -> None:
        self._keys: OrderedDict[int, None] = OrderedDict()

    def matched(self, keys: Sequence[int]) -> int:
        return sum(1 for _ in takewhile(self._keys.__contains__, keys))

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # so that a prompt is forgotten from its end
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > _MOST_CHUNKS:
            self._keys.popitem(last=False)


def _chunks(request: Request) -> Iterator[Hashable]:
    """A chat grows by whole messages. A raw prompt grows anywhere, so its tail is left out."""
    if request.messages:
        for part in filter(None, [request.tools, *request.messages]):
            text = json.dumps(part, ensure_ascii=False)
            yield from (text[at : at + _CHARACTERS] for at in range(0, len(text), _CHARACTERS))
    elif prompt := request.prompt:
        size = _CHARACTERS if isinstance(prompt, str) else _IDS
        yield from (tuple(prompt[at - size : at]) for at in range(size, len(prompt) + 1, size))
