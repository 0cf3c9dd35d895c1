"""One rank's share of a bundle's weights, in the forms in which the bundle stores them."""

from collections.abc import Iterator, Mapping

import numpy as np

from remask.bundle.bundle import Bundle
from remask.bundle.loras import LowRank
from remask.program.ops import Program, Slice

_ENDINGS = ("", ".codes", ".scales", ".packed", ".group_scales", ".zeros", ".groups")


class ShardedTensors(Mapping[str, np.ndarray]):
    """As `Bundle.tensors`, for one rank's program. Each is read when it is asked for."""

    def __init__(self, bundle: Bundle, program: Program) -> None:
        self._bundle, masks = bundle, [n for n in bundle.index if n.startswith("adapter.mask_")]
        self._entries = {
            name + ending: (own, ending)
            for name in (*program.weights, *program.ropes, *masks)
            for own in [program.slices.get(name, Slice(name))]
            for ending in _ENDINGS
            if own.source + ending in bundle.index
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> np.ndarray:
        (source, rows, columns), ending = self._entries[name]
        stored = self._bundle.tensor(source + ending)
        stored = stored if ending == ".groups" else stored[rows]
        if columns == slice(None) or ending == ".scales":
            return stored
        if ending in (".group_scales", ".zeros", ".groups"):
            groups = self._bundle.tensor(f"{source}.groups")[columns]
            used, renumbered = np.unique(groups, return_inverse=True)
            return renumbered.astype(np.int32) if ending == ".groups" else stored[:, used]
        if ending == ".packed" and stored.dtype == np.uint8:  # see `Packed.to_tensors`
            low, high = np.split(np.concatenate([stored & 15, stored >> 4], 1)[:, columns], 2, 1)
            return low | high << 4
        return stored[:, columns]


def sharded_low_ranks(bundle: Bundle, program: Program) -> dict[str, dict[int, LowRank]]:
    """As `Bundle.low_ranks`, for one rank's program."""
    whole, own = bundle.low_ranks(), {}
    for name in program.weights:
        source, rows, columns = program.slices.get(name, Slice(name))
        if by_owner := whole.get(source.removesuffix(".weight")):
            parts = {owner: LowRank(a[:, columns], b[rows]) for owner, (a, b) in by_owner.items()}
            own[name.removesuffix(".weight")] = parts
    return own
