"""The queue for cache rows. It is bounded by the wait that it means, not by its length."""

import threading
from collections import deque

from remask.engine.costs import Costs
from remask.engine.job import Job
from remask.engine.mailbox import Mailbox
from remask_client import Overloaded, Unavailable, Update

_MOST_WAITING = 4096  # a bound on memory, should the estimates be far too low
_FIRST_ANSWER_LENGTH = 256.0
_DECAY = 0.995


class Admission:
    def __init__(self, costs: Costs, rows: int, max_wait: float) -> None:
        self._rows, self._max_wait = rows, max_wait
        self._per_prompt_token = costs.per_position
        self._per_answer_token = costs.of(rows) / rows
        self._answer_length = _FIRST_ANSWER_LENGTH  # a running mean
        # Recent seconds, as they were and as estimated. Their ratio corrects for the strategy,
        # the length of contexts and the machine's other work.
        self._taken = self._estimated = costs.of(rows)
        self._changed = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._seated: list[Job] = []
        self._probes: list[tuple[Mailbox, Update]] = []
        self.is_open = True

    def add(self, job: Job) -> None:
        with self._changed:
            if not self.is_open:
                raise Unavailable("the engine is closed")
            wait = self._estimate_wait()
            if wait > self._max_wait or len(self._waiting) >= _MOST_WAITING:
                raise Overloaded(f"the queue is full, with about {wait:.1f} s of work: try later")
            self._waiting.append(job)
            self._changed.notify()

    def add_probe(self, mailbox: Mailbox, answer: Update) -> None:
        with self._changed:
            if not self.is_open:
                raise Unavailable("the engine is closed")
            self._probes.append((mailbox, answer))
            self._changed.notify()

    def take_probes(self) -> list[tuple[Mailbox, Update]]:
        with self._changed:
            probes, self._probes = self._probes, []
            return probes

    def take(self) -> Job | None:
        with self._changed:
            if not self._waiting:
                return None
            self._seated.append(self._waiting.popleft())
            return self._seated[-1]

    def end_unwanted(self, now: float) -> None:
        """End the jobs that were cancelled or are overdue, wherever they are."""
        with self._changed:
            for job in (*self._seated, *self._waiting):
                job.end_if_unwanted(now)
            for canvas in (job.canvas for job in self._seated if job.canvas.finished):
                length = len(canvas.tokens) - canvas.prompt_length
                self._answer_length += 0.05 * (length - self._answer_length)
            self._seated = [job for job in self._seated if not job.ended]
            self._waiting = deque(job for job in self._waiting if not job.ended)

    def wait_for_work(self) -> bool:
        """Sleep while there is no job at all. False once closed."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._waiting or self._seated or self._probes or not self.is_open
            )
            return self.is_open

    def close(self) -> None:
        with self._changed:
            self.is_open = False
            self._changed.notify()

    def jobs(self) -> list[Job]:
        with self._changed:
            return [*self._seated, *self._waiting]

    def load(self) -> dict[str, int]:
        with self._changed:
            queues = {"waiting": self._waiting, "running": self._seated}
            return {name: sum(not job.ended for job in jobs) for name, jobs in queues.items()}

    def record_full_step(self, seconds: float, prompt_tokens: int, answer_tokens: int) -> None:
        """Correct the estimates by a step in which every row was busy."""
        self._taken = _DECAY * self._taken + seconds
        self._estimated = _DECAY * self._estimated + self._work(prompt_tokens, answer_tokens)

    def _estimate_wait(self) -> float:
        """A new job starts when all but `rows - 1` of those before it have ended."""
        ahead = [job.canvas for job in self.jobs() if not job.ended][self._rows - 1 :]
        prompts = sum(canvas.prompt_length for canvas in ahead)
        answers = sum(min(canvas.room, self._answer_length) for canvas in ahead)
        return self._work(prompts, answers) * self._taken / self._estimated

    def _work(self, prompt_tokens: float, answer_tokens: float) -> float:
        return prompt_tokens * self._per_prompt_token + answer_tokens * self._per_answer_token
