"""What the engine needs of a runtime."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from remask.forward import ForwardBatch
from remask.program.caches import CacheLayout
from remask.sampling import SamplingRequest, SamplingResult


class RuntimeLimits(NamedTuple):
    """The size of a runtime's KV cache, and the largest batches that it must take."""

    pages: int  # in the pool
    slots: int  # in one sequence: a whole number of pages
    sequences: int  # in a batch
    token_budget: int  # positions in a batch of several sequences, and rows of logits in any batch
    widest_pass: int  # positions in a batch of one sequence
    fp8_cache: bool = False
    batch_invariant: bool = False  # a position's logits must not depend on the rest of its batch
    snapshots: int = 0  # recurrent states that the prefix cache can keep
    int8_cache: bool = False  # only `native` has one
    ranks: int = 1  # of tensor parallelism. Each has a pool of this many pages, for its own heads

    @property
    def states(self) -> int:
        """In the pool of recurrent states: one of zeros, two for each sequence, and the rest."""
        return 1 + 2 * self.sequences + self.snapshots


class DeviceFault(RuntimeError):
    """The device can't be used again by this process."""


class PageStore(Protocol):
    """The memory of the KV cache. The engine's `KVCache` decides which page holds what."""

    def copy_page(self, source: int, target: int) -> None: ...

    def clear_pages(self, pages: Sequence[int]) -> None:
        """Zero them: a NaN spoils attention even from a slot that is masked out."""


class Runtime(PageStore, Protocol):
    name: str
    kernels: str  # whose code runs its attention
    limits: RuntimeLimits
    layout: CacheLayout  # of its KV cache
    is_asynchronous: bool  # `run` only queues the pass, so the host is free until `sample`
    runs_ahead: bool  # it is an `AheadRuntime`
    features: Any  # the last batch's, after each tapped layer: [positions, taps * hidden]

    def run(self, batch: ForwardBatch) -> Any:
        """Write the new keys and values to their slots, and return logits [rows, vocab]."""

    def sample(self, logits: Any, requests: Sequence[SamplingRequest]) -> list[SamplingResult]:
        """Sample the last batch's logits. `requests` are that batch's `samplings`."""


class AheadRuntime(Runtime, Protocol):
    """It takes passes with a `Carry`, and can queue a batch before the last one's are sampled."""

    most_repeats: int  # how many times in a row it is worth running one batch

    def repeat(self) -> None:
        """Queue the last batch again. Each of its passes goes on from the tokens that it kept."""

    def sample_later(
        self, requests: Sequence[SamplingRequest]
    ) -> Callable[[], list[SamplingResult]]:
        """A function that waits for the last batch's results, whatever is run in between.

        The runs of a repeated pass give one result, which has the rows that each of them kept.
        """
