"""The one thread that owns the model: admit, collect each decoder's pass, run, hand back."""

import logging
import time
from collections.abc import Collection, Mapping

from remask.decoding.passes import WIDEST_DRAFT, Backlog, Offer, Pass
from remask.engine.admission import Admission
from remask.engine.batching import group_rows, pack
from remask.engine.costs import Costs
from remask.engine.job import Job
from remask.engine.rows import Rows
from remask.runtimes.base import Runtime
from remask_client import InternalError, Unavailable

log = logging.getLogger(__name__)

_CHUNKS_A_SPAN = 16  # after each span of context, a prompt's chunks get smaller
_OLDEST_EVERY = 4  # steps: the oldest prompt then goes first, so that shorter ones can't starve it


class Loop:
    def __init__(self, runtime: Runtime, costs: Costs, rows: Rows, admission: Admission) -> None:
        self._runtime, self._costs, self._rows, self._admission = runtime, costs, rows, admission
        self._unreported: list[Job] = []  # their new text is decoded and sent during the next pass
        self._steps = 0

    def run(self) -> None:
        try:
            while self._admission.wait_for_work():
                try:
                    self._step()
                except Exception as error:
                    log.exception("A step failed")
                    for job in self._rows.occupied().values():
                        job.fail(InternalError(f"the step failed with {type(error).__name__}"))
        finally:
            self._admission.close()
            for job in self._admission.jobs():
                job.fail(Unavailable("the engine was closed before the answer ended"))
            for mailbox, _ in self._admission.take_probes():
                mailbox.post(Unavailable("the engine is closed"))

    def _step(self) -> None:
        began = time.monotonic()
        self._steps += 1
        for mailbox, answer in self._admission.take_probes():
            mailbox.post(answer)
        self._admission.end_unwanted(began)
        self._rows.release_ended()
        while self._rows.has_room and (newcomer := self._admission.take()):
            self._rows.seat(newcomer)
        self._rows.tidy()
        jobs = self._rows.occupied()
        lengths = {row: len(job.canvas.tokens) for row, job in jobs.items()}
        prefilling = {row: job for row, job in jobs.items() if isinstance(job.wants, Backlog)}

        prompt_tokens = self._grant_prefill(prefilling.values(), len(jobs) > len(prefilling))
        self._grant_width(jobs.values())
        passes = {row: job.wants for row, job in jobs.items() if isinstance(job.wants, Pass)}
        for row in passes.keys() - prefilling.keys():
            if jobs[row].canvas.request.diffusing:
                jobs[row].report()  # the canvas as it goes into this pass
        for group in group_rows(passes, self._costs.of, self._runtime.extent):
            self._run(group, jobs, passes)

        for row, job in prefilling.items():
            if isinstance(job.wants, Offer | Pass):  # others can use this prompt from now on
                self._rows.remember(row, job)
        if not self._rows.has_room:
            settled = sum(len(job.canvas.tokens) - lengths[row] for row, job in jobs.items())
            self._admission.record_full_step(time.monotonic() - began, prompt_tokens, settled)

    def _grant_prefill(self, jobs: Collection[Job], others_run: bool) -> int:
        """Share a step's prompt tokens, shortest first. Running streams wait for just one chunk."""
        positions = self._runtime.extent.positions
        budget = left = self._costs.prefill_chunk if others_run else positions
        turns = sorted(jobs, key=lambda job: len(job.canvas.tokens) - job.canvas.cached)
        if not self._steps % _OLDEST_EVERY:
            turns.sort(key=lambda job: job.arrived)
        for job in turns:
            if left and isinstance(job.wants, Backlog):
                # Attention's time and memory go by the chunk times the context.
                shrunk = budget // (1 + job.canvas.cached // (_CHUNKS_A_SPAN * positions))
                allowed = min(left, job.wants.tokens, max(shrunk, WIDEST_DRAFT))
                left -= allowed
                job.advance(allowed)
        return budget - left

    def _grant_width(self, jobs: Collection[Job]) -> None:
        """Where padding costs, all get one width, since a batch is as wide as its widest row."""
        offers = {job: job.wants for job in jobs if isinstance(job.wants, Offer)}
        if offers:
            rows = sum(not isinstance(job.wants, Backlog) for job in jobs)
            if self._runtime.extent.skips_padding:
                extras = self._costs.share_extra(list(offers.values()), rows)
            else:
                gains = [offer.gains for offer in offers.values()]
                extras = [self._costs.choose_extra(gains, rows)] * len(gains)
            for job, extra in zip(offers, extras, strict=True):
                job.advance(extra)

    def _run(self, rows: range, jobs: Mapping[int, Job], passes: Mapping[int, Pass]) -> None:
        """Run one batch. A fault ends only the job whose row it is in."""
        try:
            logits = self._runtime.run(pack(rows.start, [passes[row] for row in rows]))
            self._report_earlier()
            answers = self._runtime.predict(logits, [passes[row].question for row in rows])
        except Exception as error:
            if len(rows) == 1:
                log.exception(
                    "request=%s: its pass failed", jobs[rows.start].canvas.request.request_id
                )
                jobs[rows.start].fail(InternalError(f"the pass failed with {type(error).__name__}"))
            else:
                for row in rows:
                    self._run(range(row, row + 1), jobs, passes)
            return
        for row, predictions in zip(rows, answers, strict=True):
            job = jobs[row]
            if not predictions.is_finite:
                job.fail(InternalError("the model gave NaN or infinite logits"))
                continue
            job.advance(predictions)
            if job.ended or job.canvas.request.diffusing:
                continue
            if self._runtime.extent.runs_ahead and job.has_reported:  # a first token never waits
                self._unreported.append(job)
            else:
                job.report()

    def _report_earlier(self) -> None:
        jobs, self._unreported = self._unreported, []
        for job in jobs:
            if not job.ended:
                job.report()
