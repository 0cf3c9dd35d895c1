"""The shapes that an engine is compiled for."""

from collections.abc import Mapping
from dataclasses import dataclass

from remask.program.caches import PAGE_SIZE
from remask_export.onnx.attention import TILE_GROUPS

DECODE, PREFILL = 0, 1

# The minimum, the optimum and the maximum size of each of a graph's named axes.
Bounds = Mapping[str, tuple[int, int, int]]


@dataclass(frozen=True)
class Profiles:
    """One optimisation profile for decoding and one for prefill.

    TensorRT chooses kernels at a profile's optimum, and sizes scratch memory for its maximum.
    """

    rows: int  # sequences in a batch
    capacity: int  # slots in a sequence
    narrow: int  # the most positions that count as decoding
    wide: int  # positions in a batch
    reads: int  # rows of logits in a batch

    def index_for(self, new: int) -> int:
        """The profile for this many positions."""
        return DECODE if new <= self.narrow else PREFILL

    def piece_bounds(self, index: int) -> Bounds:
        """For the pieces between attentions, which do not depend on `rows` or `capacity`."""
        usual, most = (32, self.narrow) if index == DECODE else (512, self.wide)
        return {"positions": _up_to(most, usual), "logit_rows": _up_to(self.reads, 32)}

    def bounds(self, index: int) -> Bounds:
        """For the whole graph: a narrow tile for each sequence, or one wide tile."""
        bounds = dict(self.piece_bounds(index))
        tiles, pages = self.rows if index == DECODE else 1, -(-self.capacity // PAGE_SIZE)
        for group in range(TILE_GROUPS):
            bounds[f"tiles_{group}"] = _up_to(tiles, 1)
            bounds[f"width_{group}"] = bounds["positions"]
            bounds[f"pages_{group}"] = _up_to(pages, 32)
        _, usual, width = bounds["positions"]
        pool = self.rows * pages * PAGE_SIZE
        return bounds | {"positions": _up_to(tiles * width, usual), "pool_slots": (pool,) * 3}


def _up_to(most: int, usual: int) -> tuple[int, int, int]:
    return 1, min(usual, most), most
