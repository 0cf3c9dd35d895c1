"""What each layer keeps for a token, and how all of that is laid out in one pool of pages."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

PAGE_SIZE = 32  # slots in a page
SPARE_POSITIONS = 64  # slots past the end of the context, for masks and the rest of a block

_MOST_GROUPS = 8  # about: each costs the host a block table for every sequence


class Cache(NamedTuple):
    """One layer's rows in the pool. Recurrent state would be another kind, with no slots."""

    layer: int
    width: int
    parts: int  # 2 for keys and values
    window: int = 0  # a position reads only this many slots, its own included; 0 for all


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
