"""The shapes that an engine is compiled for."""

from collections.abc import Mapping
from dataclasses import dataclass

DECODE, PREFILL = 0, 1


@dataclass(frozen=True)
class Profiles:
    """Many narrow rows for decoding, or one wide row for a prompt.

    A profile is a box, and TensorRT sizes scratch memory for its far corner. One box that held
    both would be for many wide rows.
    """

    rows: int
    capacity: int
    narrow: int  # the most new positions in a row that shares its pass
    wide: int
    reads: int

    def index_for(self, new: int) -> int:
        return DECODE if new <= self.narrow else PREFILL

    def bounds(self, index: int) -> Mapping[str, tuple[int, int, int]]:
        """The least, the tuned-for and the greatest size of each of the graph's named axes."""
        rows, widest, usual = (
            (self.rows, self.narrow, 32) if index == DECODE else (1, self.wide, 512)
        )
        return {
            "batch": (1, 1, rows),
            "new": (1, min(usual, widest), widest),
            "attended": (1, min(1024, self.capacity), self.capacity),
            "reads": (1, min(32, self.reads), self.reads),
        }
