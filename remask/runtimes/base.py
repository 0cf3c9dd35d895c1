"""What the engine needs of a runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from remask.decoding.predictions import Predictions, Question

NARROW = 64  # a row with more new positions than this has a batch to itself


@dataclass(frozen=True)
class Batch:
    """One pass over adjacent cache rows. The arrays are the graph's inputs of those names."""

    first_row: int
    input_ids: np.ndarray  # [batch, new]
    positions: np.ndarray  # [batch, new]
    write_index: np.ndarray  # [batch]: the cache slots before it are visible
    pattern: np.ndarray  # [batch, new, new]: who sees whom among the new positions
    is_mask: np.ndarray  # [batch, new]
    gate: np.ndarray  # [batch, new]: where the adapter acts
    read: np.ndarray  # [reads], indices into batch * new
    lengths: np.ndarray  # [batch]: the positions before the padding. No graph takes this


class Extent(NamedTuple):
    """What a runtime holds, and the largest batches that it takes."""

    rows: int
    capacity: int  # slots a row
    positions: int  # in a batch of several rows
    widest: int  # in a batch of one
    skips_padding: bool = False  # so rows of any widths can share a batch, at no cost
    runs_ahead: bool = False  # `run` only queues a pass, so the host is free until `predict`


class Runtime(Protocol):
    name: str
    extent: Extent

    def run(self, batch: Batch) -> Any:
        """Write the new keys and values in place, and return logits [reads, vocab]."""

    def predict(self, logits: Any, questions: Sequence[Question]) -> list[Predictions]:
        """Answer each row's question from the logits of the last batch."""

    def save(self, row: int, length: int) -> Any:
        """A copy of the row's first slots, which has `nbytes`."""

    def restore(self, row: int, saved: Any, length: int) -> None:
        """Put the first `length` slots of a copy into the row."""

    def clear(self, row: int) -> None:
        """Zero the row: a NaN spoils attention even from a hidden slot."""
