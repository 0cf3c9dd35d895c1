"""Which job is in which cache row."""

from remask.decoding.passes import Backlog
from remask.engine.job import Job
from remask.engine.prefixes import PrefixStore
from remask.runtimes.base import Runtime


class Rows:
    def __init__(self, runtime: Runtime, prefixes: PrefixStore) -> None:
        self._runtime, self._prefixes = runtime, prefixes
        self._jobs: list[Job | None] = [None] * runtime.extent.rows

    @property
    def has_room(self) -> bool:
        return None in self._jobs

    def occupied(self) -> dict[int, Job]:
        return {row: job for row, job in enumerate(self._jobs) if job}

    def seat(self, job: Job) -> None:
        row, canvas = self._jobs.index(None), job.canvas
        self._jobs[row] = job
        if job.grid:
            # The last token is always run, for its logits.
            canvas.cached = self._prefixes.restore(row, canvas.tokens[:-1], job.grid)
            canvas.reused = canvas.cached
        job.advance(None)

    def remember(self, row: int, job: Job) -> None:
        if job.grid:
            self._prefixes.keep(row, job.canvas.tokens[: job.canvas.cached], job.grid)

    def release_ended(self) -> None:
        for row, job in self.occupied().items():
            if job.ended:
                self._jobs[row] = None
                if job.is_sound:
                    self.remember(row, job)
                else:
                    self._runtime.clear(row)

    def tidy(self) -> None:
        """A batch takes adjacent rows, so keep decoders first, then prompts, then free rows."""
        jobs = self._jobs
        for row, wanted in enumerate(sorted(map(_rank, jobs))):
            if _rank(jobs[row]) != wanted:
                self._swap(row, max(r for r, job in enumerate(jobs) if _rank(job) == wanted))

    def _swap(self, one: int, other: int) -> None:
        moves = [
            (to, self._runtime.save(row, job.canvas.cached), job.canvas.cached)
            for row, to in ((one, other), (other, one))
            if (job := self._jobs[row])
        ]
        for move in moves:
            self._runtime.restore(*move)
        self._jobs[one], self._jobs[other] = self._jobs[other], self._jobs[one]


def _rank(job: Job | None) -> int:
    return 2 if job is None else int(isinstance(job.wants, Backlog))
