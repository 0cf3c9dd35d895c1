"""Runs the passes of a drafter with weights, batched across sequences, while they pay."""

import logging
import time
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from remask.bundle.bundle import Bundle
from remask.engine.draft_pages import DraftPages, TargetPages
from remask.engine.draft_payoff import DraftPayoff
from remask.engine.latency import LatencyModel, Workload, share_positions, workload_of
from remask.engine.sequence import Sequence
from remask.forward import (
    MAX_DRAFT_WIDTH,
    ON_DEVICE,
    BlockGrid,
    DraftPass,
    ForwardBatch,
    ForwardPass,
    SpeculativePass,
    prefill_pass,
)
from remask.logs import throttled
from remask.runtimes.base import AheadRuntime, Runtime
from remask.sampling import SamplingResult

log = logging.getLogger(__name__)

_PREFILL_BATCHES = 2  # the most batches of the draft model's prefill in one step
_TOKENS_A_STEP, _EXPECTED_TOKENS = 4, 128  # to spread that prefill's cost over the steps to come
_MARGIN = 1.1  # a pass must promise this much more than it costs
_FEW_POSITIONS = 64
_LOG_EVERY_SECONDS = 60
# What a drafter gets for a pass with a `Carry`, whose tokens stay on the device.
_QUEUED = cast("SamplingResult", True)


class DraftSetup(NamedTuple):
    bundle: Bundle
    runtime: Runtime
    latency: LatencyModel


@dataclass(slots=True)
class Drafting:
    """A sequence whose drafter waits for a pass."""

    sequence: Sequence
    proposal: Generator[DraftPass, SamplingResult | None, None]
    wanted: DraftPass = field(init=False)
    uncached: int = 0

    def send(self, result: SamplingResult | None) -> bool:
        """Start it, or give it its pass's result. Returns whether it wants another pass."""
        try:
            self.wanted = self.proposal.send(result)
        except StopIteration:
            return False
        except Exception as error:  # from its grammar: a drafter's own errors are caught earlier
            self.sequence.fail_in("decoding", error)
            return False
        return True


class DraftModel:
    def __init__(
        self,
        setup: DraftSetup,
        pages: DraftPages,
        grid: BlockGrid,
        target: LatencyModel,
        payoff: DraftPayoff,
    ) -> None:
        _, self._runtime, self._latency = setup
        self.pages, self._grid, self._target, self.payoff = pages, grid, target, payoff
        self.can_repeat = isinstance(pages, TargetPages)  # a head has no context to catch up on
        self._speedups: dict[int, float] = {}  # from recent drafts, by the step's positions
        self._log_failure, self._queued_seconds = throttled(log.exception, _LOG_EVERY_SECONDS), 0.0

    def take_queued_seconds(self) -> float:
        """The predicted time of the passes since the last call that nobody waited for."""
        seconds, self._queued_seconds = self._queued_seconds, 0
        return seconds

    def repeat(self) -> None:
        """Queue the last batch again, for the tokens that the target has kept since."""
        cast("AheadRuntime", self._runtime).repeat()

    def serve(self, waiting: list[Drafting], base: Workload, tokens: float) -> None:
        """Answer the drafters until all have returned.

        `base` is the target's step without drafts, and `tokens` what it yields. A pass runs if its
        tokens come faster than those of the step so far, and than those of recent steps.
        """
        allows, costs = self.payoff.allows, defaultdict[Sequence, float](float)
        waiting = [each for each in waiting if allows(each.sequence.state) or each.send(None)]
        everyone, prefill_left = waiting, _PREFILL_BATCHES * self._runtime.limits.token_budget
        base_seconds = self._target.predict(base)
        usual = self._speedups.get(base.positions, 1.0)
        spent, speedup = 0.0, 1.0
        try:
            for each in waiting:
                self.pages.begin(each.sequence)
            while waiting:
                width = base.positions + sum(each.wanted.drafted for each in everyone)
                won = tokens + sum(each.wanted.drafted_gain for each in everyone)
                verifying = self._target.seconds(width) - self._target.seconds(base.positions)
                speedup = won / tokens * base_seconds / (base_seconds + spent + verifying)
                rate = max(speedup, usual, 1) * tokens / base_seconds
                chosen = self._choose(waiting, width, rate)
                for each in chosen:
                    prefill_left -= self._prefill(each, prefill_left)
                results, seconds = self._decode([each for each in chosen if self._is_ready(each)])
                spent += seconds
                for each in (each for each in chosen if each.sequence in results):
                    costs[each.sequence] += self._latency.seconds(len(each.wanted.forward_pass.ids))
                waiting = [each for each in waiting if each.send(results.get(each.sequence))]
        except Exception:
            self._log_failure("The draft model failed, so this step goes without it")
            for each in waiting:
                self.pages.release(each.sequence)
                each.send(None)
        for sequence, cost in costs.items():
            self.payoff.charge(sequence.state, cost)
        if base.positions <= _FEW_POSITIONS:
            self._speedups[base.positions] = usual + (speedup - usual) / 8

    def _choose(self, waiting: list[Drafting], width: int, rate: float) -> list[Drafting]:
        """The drafters whose passes gain most together, when a second is worth `rate` tokens."""
        able = []
        for each in waiting:
            if (uncached := self.pages.uncached(each.sequence, each.wanted)) is not None:
                each.uncached = uncached
                able.append(each)
        able.sort(key=lambda each: (not each.sequence.request.width, -each.wanted.gain))
        latency, target = self._latency, self._target
        a_token = latency.seconds(MAX_DRAFT_WIDTH) / MAX_DRAFT_WIDTH
        best, count, gain, positions, added, other = 0.0, 0, 0.0, 0, 0.0, 0.0
        for index, each in enumerate(able[: self._runtime.limits.sequences], 1):
            step = each.wanted.forward_pass
            steps_left = max(min(each.sequence.state.room, _EXPECTED_TOKENS) / _TOKENS_A_STEP, 1)
            gain, added = gain + each.wanted.gain, added + each.wanted.positions
            positions += len(step.ids) + 2 * isinstance(step, SpeculativePass)
            other += each.uncached * a_token / steps_left + step.context * latency.per_slot
            other += each.wanted.positions * (target.per_draft + step.context * target.per_pair)
            verifying = target.seconds(width + round(added)) - target.seconds(width)
            surplus = gain - _MARGIN * rate * (latency.seconds(positions) + verifying + other)
            if surplus > best or each.sequence.request.width:  # a fixed width is always drafted
                best, count = surplus, index
        return able[:count]

    def _is_ready(self, each: Drafting) -> bool:
        return each.uncached <= self._grid.size + MAX_DRAFT_WIDTH

    def _prefill(self, each: Drafting, most: int) -> int:
        """Compute what the draft model has missed, in chunks. Returns their tokens."""
        wanted, done = each.wanted, 0
        while not self._is_ready(each) and done < most:
            start = wanted.forward_pass.context - each.uncached
            count = min(each.uncached, self._runtime.limits.token_budget)
            end = self._grid.floor(min(start + count, len(wanted.tokens)))
            sampler = wanted.forward_pass.sampling.sampler
            chunk = prefill_pass(start, wanted.tokens[start:end], self._grid, sampler)
            if not chunk.ids or not self._run({each.sequence: chunk}):
                break
            each.uncached, done = each.uncached - (end - start), done + end - start
        return done

    def _decode(self, ready: list[Drafting]) -> tuple[dict[Sequence, SamplingResult], float]:
        """Run one batch, and return its results and predicted time. A drafter may speculate too."""
        left, fitting = self._runtime.limits.token_budget, []
        for each in ready:
            if (count := each.uncached + len(each.wanted.forward_pass.ids)) <= left:
                left -= count
                fitting.append(each)
        if not fitting:
            return {}, 0
        steps = [each.wanted.forward_pass for each in fitting]
        if speculative := [step for step in steps if isinstance(step, SpeculativePass)]:
            for step in speculative:
                next(step.propose(), None)
            base = workload_of([self._with_uncached(each) for each in fitting])
            extras = share_positions(speculative, base, len(steps), left, self._latency)
            for step, extra in zip(speculative, extras, strict=True):
                step.widen(extra)
        passes = {each.sequence: self._with_uncached(each) for each in fitting}
        return self._run(passes), self._latency.predict(workload_of(passes.values()))

    def _with_uncached(self, each: Drafting) -> ForwardPass:
        step = each.wanted.forward_pass
        lead = each.wanted.tokens[step.context - each.uncached : step.context]
        if step.sampling.carry:
            lead = [ON_DEVICE] * each.uncached
        return step.after(lead, self._grid) if lead else step

    def _run(self, passes: dict[Sequence, ForwardPass]) -> dict[Sequence, SamplingResult]:
        """Run the passes that get their pages, and return the results that are finite."""
        tables = {s: pages for s, p in passes.items() if (pages := self.pages.reserve(s, p))}
        if not tables:
            return {}
        steps, began = [passes[sequence] for sequence in tables], time.perf_counter()
        groups = len(self._runtime.layout.windows)
        logits = self._runtime.run(ForwardBatch.of(steps, list(tables.values()), groups))
        if all(step.sampling.carry for step in steps):
            self._queued_seconds += self._latency.predict(workload_of(steps))
            for sequence in tables:
                self.pages.commit(sequence, passes[sequence], True)
            return dict.fromkeys(tables, _QUEUED)
        samplings = [step.sampling for step in steps]
        results = dict(zip(tables, self._runtime.sample(logits, samplings), strict=True))
        if not self.take_queued_seconds():  # otherwise the time includes earlier passes
            self._latency.observe(workload_of(steps), time.perf_counter() - began)
        for sequence, result in results.items():
            self.pages.commit(sequence, passes[sequence], result.is_finite)
        return {sequence: result for sequence, result in results.items() if result.is_finite}
