"""A request inside the engine."""

import logging
import math
import time
from typing import Any

from remask.decoding.canvas import Canvas
from remask.decoding.passes import Decoder, Grid, Want
from remask.engine.mailbox import Mailbox
from remask_client import Cancelled, DeadlineExceeded, InternalError, RemaskError

log = logging.getLogger(__name__)


class Job:
    """Any thread may read `mailbox` and call `cancel`. The rest belongs to the loop."""

    def __init__(
        self, canvas: Canvas, decoder: Decoder, grid: Grid | None, mailbox: Mailbox
    ) -> None:
        """Jobs on one `grid` can share a cached prefix. Under full attention there is none."""
        self.canvas, self.grid, self.mailbox = canvas, grid, mailbox
        self.wants: Want | None = None
        self.ended = False
        self.is_streamed = True  # otherwise there is just the first update, and the last
        self.has_reported = False
        self.is_sound = True  # whether what it left in its cache row can be trusted
        self._decoder = decoder
        self._cancelled = False
        self.arrived = time.monotonic()
        self._deadline = self.arrived + (canvas.request.timeout or math.inf)

    def cancel(self) -> None:
        """The job ends at the next step."""
        self._cancelled = True

    def end_if_unwanted(self, now: float) -> None:
        if self._cancelled:
            self.fail(Cancelled("the request was cancelled"))
        elif now > self._deadline:
            timeout = self.canvas.request.timeout
            self.fail(DeadlineExceeded(f"the answer wasn't finished within {timeout} s"))

    def advance(self, answer: Any) -> None:
        """Answer the decoder, and learn what it wants next."""
        try:
            self.wants = self._decoder.send(answer)
        except StopIteration:
            self.advance_to_end()
        except RemaskError as error:
            self.fail(error)
        except Exception as error:
            log.exception("request=%s: its decoder failed", self.canvas.request.request_id)
            self.fail(InternalError(f"decoding failed with {type(error).__name__}"))

    def advance_to_end(self) -> None:
        self.wants, self.ended = None, True
        self.report()

    def report(self) -> None:
        is_due = self.is_streamed or self.ended or not self.has_reported
        if is_due and (update := self.canvas.report()):
            self.has_reported = True
            self.mailbox.post(update)

    def fail(self, error: RemaskError) -> None:
        if not self.ended:
            self.wants, self.ended = None, True
            self.is_sound = not isinstance(error, InternalError)
            self.mailbox.post(error)
