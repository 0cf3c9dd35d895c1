"""What layers keep between passes: rows in one pool of pages, and recurrent states."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

PAGE_SIZE = 32  # slots in a page
SPARE_POSITIONS = 64  # slots past the end of the context, for masks and the rest of a block
LOGGED_POSITIONS = 64  # that a recurrent state can hold without having folded them in

_MOST_GROUPS = 8  # about: each costs the host a block table for every sequence


class Cache(NamedTuple):
    """One layer's rows in the pool of pages."""

    layer: int
    width: int
    parts: int  # 2 for keys and values
    window: int = 0  # a position reads only this many slots, its own included; 0 for all


class StateShape(NamedTuple):
    """The heads of a model's `GatedDelta` layers, which are all alike.

    For each layer, a state has a matrix for each head, and a log of the layer's inputs. The
    matrices stand at some position of the text, and the log starts `taps - 1` positions before it.
    """

    layers: int
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        """Those of the queries, keys and values, which are convolved."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def matrices(self) -> tuple[int, int, int]:
        return self.heads, self.key_size, self.value_size

    @property
    def log(self) -> tuple[int, int]:
        """A row has a position's channels, and then its two gates for each head."""
        return self.taps - 1 + LOGGED_POSITIONS, self.channels + 2 * self.heads

    def bytes_a_state(self, activation_bytes: int) -> int:
        """The matrices are in fp32, and the log has the type of the activations."""
        return self.layers * (4 * prod(self.matrices) + activation_bytes * prod(self.log))


class Place(NamedTuple):
    group: int  # whose block table it is read through
    lanes: range  # its parts in turn. A part that is wider than a lane takes several


class CacheLayout(NamedTuple):
    """A page has `lanes` rows of `width` values for each of its slots.

    As in vLLM's hybrid KV cache, layers with the same window form groups that each fill a page's
    lanes, and a sequence has a block table for each group. So all groups share one pool, and a
    group with a window can free the pages that its window has left.
    """

    width: int
    lanes: int
    windows: tuple[int, ...]  # of each group. Those with no window come first
    places: dict[Cache, Place]
    state: StateShape | None = None  # of the recurrent layers, which have a pool of their own

    @property
    def values_a_page(self) -> int:
        return PAGE_SIZE * self.lanes * self.width

    @classmethod
    def of(cls, caches: Sequence[Cache], keeps_all: bool = False) -> "CacheLayout":
        """With `keeps_all` there is one group, which frees nothing."""
        width = max(each.width for each in caches if each.parts > 1)
        needs = {each: each.parts * -(-each.width // width) for each in caches}
        by_window = Counter[int]()
        for each, count in needs.items():
            by_window[0 if keeps_all else each.window] += count
        lanes = max(min(by_window.values()), by_window.total() // _MOST_GROUPS, *needs.values())
        windows, places, used = list[int](), {}, 0
        for each in sorted(caches, key=lambda each: 0 if keeps_all else each.window):
            window = 0 if keeps_all else each.window
            if windows[-1:] != [window] or used + needs[each] > lanes:
                windows.append(window)
                used = 0
            places[each] = Place(len(windows) - 1, range(used, used + needs[each]))
            used += needs[each]
        return cls(width, lanes, tuple(windows), places)
