"""An engine on a stand-in GPU, whose passes take a fixed time and compute nothing.

The host does all that it does for a real one, up to the packed buffer that it would upload. The
text is scripted, and so is how many tokens of a draft are right.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from remask import Engine
from remask.bundle.bundle import Bundle
from remask.engine.draft_model import DraftSetup
from remask.engine.latency import LatencyModel
from remask.engine.limits import GPU, Limits
from remask.forward import ForwardBatch
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu import buckets, step_inputs
from remask.runtimes.gpu.attention_plan import AttentionPlanner
from remask.runtimes.kernels import results
from remask.sampling import Action, DeviceText, SamplingRequest, SamplingResult

STREAMS, CONTEXT = 32, 8192
_RIGHT_DRAFTS, _MATCH = 5, 8  # of each draft, and the n-gram that it is said to be found by
_CONFIDENT_MASKS = 3  # of each pass


@dataclass
class Timeline:
    """When the device works. Like a GPU, it starts a pass once the one before has ended."""

    free_at: float = 0
    passes: list[tuple[float, float]] = field(default_factory=list)  # each one's start and end

    def queue(self, seconds: float) -> float:
        start = max(self.free_at, time.perf_counter())
        self.free_at = start + seconds
        self.passes.append((start, self.free_at))
        return self.free_at

    def take_idle_share(self) -> float:
        """Between the first pass since the last call, and the last."""
        passes, self.passes = self.passes, []
        return 1 - sum(end - start for start, end in passes) / (passes[-1][1] - passes[0][0])


class InstantRuntime:
    name, kernels = "instant", "none"
    is_asynchronous = runs_ahead = True

    def __init__(
        self, bundle: Bundle, limits: RuntimeLimits, timeline: Timeline, pass_seconds: float
    ) -> None:
        self.limits, self.timeline, self._pass_seconds = limits, timeline, pass_seconds
        self.layout = bundle.architecture.program.layout
        self._vocab, self._seats = bundle.architecture.vocab, step_inputs.Seats(limits)
        self._planner = AttentionPlanner(32, 8, 264)  # an 8B model on an H100
        self._last: WeakKeyDictionary[DeviceText, int] = WeakKeyDictionary()
        self._text = np.zeros((CONTEXT + 128, results.SOFT_EMBEDDING), np.float32)
        self._text[:, 0] = 65 + np.arange(len(self._text)) % 26
        self._text[1:, results.INPUT], self._text[:, results.OUTCOME] = self._text[:-1, 0], _MATCH
        self._masks = self._text.copy()
        self._masks[_CONFIDENT_MASKS:, 1], self._masks[_CONFIDENT_MASKS:, results.OUTCOME] = -5, 0

    def run(self, batch: ForwardBatch) -> None:
        buckets.check(batch, self.limits)
        plan, rows = self._planner.plan(batch), len(batch.logit_indices)
        shape = step_inputs.StepShape(len(batch.input_ids), len(plan.work[0]), rows, 0)
        step_inputs.pack(batch, plan, shape, self._vocab, self._seats)
        self._ready = self.timeline.queue(self._pass_seconds)

    def sample(self, logits: None, requests: Sequence[SamplingRequest]) -> list[SamplingResult]:
        return self.sample_later(requests)()

    def sample_later(
        self, requests: Sequence[SamplingRequest]
    ) -> Callable[[], list[SamplingResult]]:
        ready, table = self._ready, np.concatenate([self._rows_for(each) for each in requests])

        def collect() -> list[SamplingResult]:
            time.sleep(max(ready - time.perf_counter(), 0))
            return results.split_table(table, requests)

        return collect

    def copy_page(self, source: int, target: int) -> None:
        pass

    def clear_pages(self, pages: Sequence[int]) -> None:
        pass

    def _rows_for(self, request: SamplingRequest) -> np.ndarray:
        carry, rows = request.carry, len(request.noise_keys)
        if not carry or carry.action != Action.VERIFY:
            return self._masks[:rows]
        last = self._last[carry.text] if carry.slack else carry.last
        self._last[carry.text] = last + min(rows, 1 + _RIGHT_DRAFTS)
        table = self._text[last : last + rows].copy()
        table[1 + _RIGHT_DRAFTS :, results.INPUT] = 1
        return table


def instant_engine(
    bundle: Bundle, pass_seconds: float = 0, drafter: Bundle | None = None
) -> tuple[Engine, Timeline]:
    """A drafter's pass takes a third of the target's time."""
    limits = Limits(
        CONTEXT, STREAMS, prefix_cache_mb=1, max_wait=3600, threads=1, batch_invariant=True
    )
    sizes, timeline = limits.for_runtime(bundle, GPU.token_budget), Timeline()
    drafting = None
    if drafter:
        own = InstantRuntime(drafter, sizes, timeline, pass_seconds / 3)
        drafting = DraftSetup(drafter, own, LatencyModel({1: 0.001, 1024: 0.0015}))
    runtime = InstantRuntime(bundle, sizes, timeline, pass_seconds)
    latency = LatencyModel({1: 0.003, 1024: 0.0045})
    return Engine(bundle, limits, runtime, latency, drafting), timeline
