"""Runs the scheduler's batches. On a GPU it queues each before it reads the last one's result."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

from remask.engine.draft_model import DraftModel
from remask.engine.latency import LatencyModel, Workload, workload_of
from remask.engine.reporter import CPU_PACE, GPU_PACE, Reporter
from remask.engine.scheduler import Scheduler
from remask.engine.token_budget import ScheduledPass
from remask.forward import ForwardBatch
from remask.images.placement import with_images
from remask.runtimes.base import AheadRuntime, DeviceFault, Runtime
from remask.sampling import SamplingResult

log = logging.getLogger(__name__)

_HOST_SHARE = 0.5  # a batch is repeated until the host's work takes at most this share of its time


class _Step(NamedTuple):
    """A batch that the runtime has been given."""

    batch: list[ScheduledPass]
    work: Workload
    repeats: int
    began: float
    draft_seconds: float  # predicted for the drafter's passes that are queued before it
    wait: Callable[[], list[SamplingResult]]


class StepRunner:
    def __init__(
        self,
        runtime: Runtime,
        scheduler: Scheduler,
        latency: LatencyModel,
        draft_model: DraftModel | None = None,
    ) -> None:
        self._runtime, self._scheduler, self._latency = runtime, scheduler, latency
        self._draft_model = draft_model
        self.reporter = Reporter(GPU_PACE if runtime.is_asynchronous else CPU_PACE)
        self._ahead: _Step | None = None
        self._last_end, self._wanted_repeats = 0.0, 1
        self.further_runs = 0  # of all batches so far, beyond the first of each

    def step(self) -> None:
        """Give one batch's results to its decoders."""
        step, self._ahead = self._ahead, None
        batch = step.batch if step else self._scheduler.schedule(time.monotonic())
        if not batch:
            self.reporter.flush()
            return
        results: list[SamplingResult | Exception]
        try:
            step = step or self._start(batch)
        except DeviceFault:
            raise
        except Exception as error:
            results = self._run_each_alone(batch, error)
        else:
            if self._runtime.is_asynchronous:  # the device is busy, and the host is free
                self._work_ahead(batch)
            results = self._finish(step)
        self._scheduler.update(batch, results, time.monotonic())
        self.reporter.after_pass(batch)
        if not self._scheduler.running:
            self._ahead = None

    def _start(self, batch: list[ScheduledPass]) -> _Step:
        runtime, passes = self._runtime, [each.forward_pass for each in batch]
        work, samplings = workload_of(passes), [each.sampling for each in passes]
        repeats = min(each.repeats for each in passes)
        self.reporter.before_pass(batch, time.monotonic(), repeats * self._latency.predict(work))
        if not runtime.is_asynchronous:
            self.reporter.flush_if_due()
        drafting = self._draft_model.take_queued_seconds() if self._draft_model else 0
        began = time.perf_counter()
        tables = [each.sequence.table.pages for each in batch]
        loras = [each.sequence.lora for each in batch]
        inputs = ForwardBatch.of(passes, tables, len(runtime.layout.windows), loras)
        logits = runtime.run(with_images(inputs, [each.sequence.images for each in batch]))
        for _ in range(repeats - 1):
            if drafting and self._draft_model:
                self._draft_model.repeat()
            cast("AheadRuntime", runtime).repeat()
        for each in passes:
            each.repeats = repeats
        self.further_runs += repeats - 1
        if runtime.runs_ahead:
            wait = cast("AheadRuntime", runtime).sample_later(samplings)
        else:
            wait = partial(runtime.sample, logits, samplings)
        return _Step(batch, work, repeats, began, drafting, wait)

    def _work_ahead(self, running: list[ScheduledPass]) -> None:
        scheduler, now, repeats = self._scheduler, time.monotonic(), self._wanted_repeats
        if self._runtime.runs_ahead and (batch := scheduler.schedule(now, running, repeats)):
            try:
                self._ahead = self._start(batch)
                scheduler.note_queued(batch)
            except DeviceFault:
                raise
            except Exception:  # the next step runs the same passes, and finds whose fault it is
                log.debug("A step could not be queued ahead", exc_info=True)
        else:
            scheduler.prepare(time.monotonic())
        self.reporter.flush_if_due()

    def _finish(self, step: _Step) -> list[SamplingResult | Exception]:
        host_done = time.perf_counter()
        try:
            results = step.wait()
        except DeviceFault:
            raise
        except Exception as error:
            has_states = self._runtime.runs_ahead and self._runtime.layout.state
            if self._ahead or has_states or any(each.forward_pass.is_ahead for each in step.batch):
                return [error] * len(step.batch)  # the device has moved on from their inputs
            return self._run_each_alone(step.batch, error)
        began, self._last_end = max(step.began, self._last_end), time.perf_counter()
        a_run = (self._last_end - began) / step.repeats
        self._latency.observe(step.work, a_run - step.draft_seconds)
        if self._ahead:  # more repeats come at once, and fewer by one a step
            needed = math.ceil((host_done - began) / _HOST_SHARE / a_run)
            most = cast("AheadRuntime", self._runtime).most_repeats
            self._wanted_repeats = min(max(needed, self._wanted_repeats - 1, 1), most)
        return [*results]

    def _run_each_alone(
        self, batch: list[ScheduledPass], error: Exception
    ) -> list[SamplingResult | Exception]:
        """Rerun a failed batch one pass at a time, so that only the pass at fault fails."""
        if len(batch) == 1:
            return [error]
        results: list[SamplingResult | Exception] = []
        for each in batch:
            try:
                results += self._finish(self._start([each]))
            except DeviceFault:
                raise
            except Exception as own_error:
                results.append(own_error)
        return results
