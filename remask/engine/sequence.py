"""A request inside the engine: its tokens, its pages, and the pass that its decoder waits for."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from remask.decoding.state import DecodingState
from remask.decoding.strategies import Strategies
from remask.engine.cache.manager import BlockTable
from remask.engine.cache.pages import Tenant
from remask.engine.mailbox import Mailbox
from remask.engine.output import OutputProcessor
from remask.forward import ForwardPass
from remask.images.placement import PromptImages
from remask.sampling import SamplingResult
from remask.tasks import PreparedPrompt
from remask_client import Cancelled, DeadlineExceeded, InternalError, RemaskError, Request

log = logging.getLogger(__name__)

User = tuple[Tenant, str | None]


class Sequence:
    """Any thread may read `mailbox` and `ended`, and call `cancel`. Only the loop uses more."""

    next_pass: ForwardPass

    def __init__(
        self,
        request: Request,
        prepared: PreparedPrompt,
        strategies: Strategies,
        bytes_of: Callable[[int], bytes],
        mailbox: Mailbox,
        is_streamed: bool,
        lora: int = 0,
        images: PromptImages | None = None,
        deadline: float = math.inf,
    ) -> None:
        """Unless it `is_streamed`, only its first and its last update are posted."""
        self.request, self.mailbox, self.is_streamed = request, mailbox, is_streamed
        self.lora = lora  # its number among the bundle's, from 1
        self.state = state = DecodingState(
            request,
            prepared.prompt,
            prepared.max_tokens,
            prepared.stop_ids,
            prepared.suffix,
            prepared.constraint,
            prepared.prediction,
        )
        self.tokens, self.images = state.tokens, images
        self._keys = images.keys if images else self.tokens
        self.prompt = np.array(self._keys[: len(prepared.prompt)], np.int32)  # its part of `keys`
        self._output = OutputProcessor(state, prepared, bytes_of)
        state.on_token = self._output.on_token if self._output.needs_each_token else None
        self._decoder, grid = strategies.start(state)
        self.tenant: Tenant = request.tenant  # the fair share that it counts against
        self.user: User = request.tenant, request.user
        self.table = BlockTable(grid, request.cache_scope, self.tenant)

        self.arrived, self._deadline = time.monotonic(), deadline
        self.start_by = math.inf  # it is refused as overloaded if it has had no pass by then
        self.queue_seconds = 0.0  # until its first pass
        self.last_step = 0  # the number of the last step that it ran in
        self.is_prefilled = False  # it has run a decoder's pass since it was last admitted
        self.waits_for: tuple[Sequence, int] | None = None  # another's prefill, up to a length
        self.pages_wanted = 0  # the pages that it needed when its admission last failed
        self.draft_saving = 0.0  # the seconds that its drafts have lately saved in a step
        self.drafts_from = 0  # it has no drafts before this step
        self.cached_tokens = 0
        self.has_reported = self.is_cancelled = self.ended = False

    @property
    def is_wanted(self) -> bool:
        return not (self.ended or self.is_cancelled)

    @property
    def keys(self) -> list[int]:
        """What the prefix cache knows its tokens by. They differ from the tokens only in images."""
        self._keys += self.tokens[len(self._keys) :]
        return self._keys

    def two_way_image_at(self, slot: int) -> range | None:
        return self.images.two_way_at(slot) if self.images else None

    def cancel(self) -> None:
        """End it at the next step."""
        self.is_cancelled = True

    def end_if_unwanted(self, now: float) -> None:
        if self.is_cancelled:
            self.fail(Cancelled("the request was cancelled"))
        elif now > self._deadline:
            self.fail(too_late(self.request))

    def advance(self, result: SamplingResult | None) -> None:
        """Give the decoder its last pass's result, or None to start it, and get its next pass."""
        state = self.state
        try:
            if result is None:
                state.accept_forced()
                self.next_pass = next(self._decoder)
            else:
                state.passes += 1
                self.next_pass = self._decoder.send(result)
            if state.passes >= state.max_passes:
                state.finish_reason = "length"
        except StopIteration:
            pass
        except Exception as error:
            self.fail_in("decoding", error)

    def make_follower(self, repeats: int) -> ForwardPass | None:
        """The pass after `next_pass`, which is running, if its decoder can make one now."""
        try:
            follow = self.next_pass.follow
            return follow(self.next_pass, repeats) if follow else None
        except Exception as error:
            self.fail_in("decoding", error)
            return None

    def report(self) -> None:
        """Post what is new. Once the answer is finished, that ends the sequence."""
        if self.ended:
            return
        try:
            update = self._output.take_update(self.cached_tokens)
        except Exception as error:
            self.fail_in("reporting", error)
            return
        if update:
            self.has_reported, self.ended = True, update.finish_reason is not None
            if self.ended:
                update = replace(update, queue_seconds=self.queue_seconds)
            self.mailbox.post(update)

    def fail_in(self, stage: str, error: Exception) -> None:
        """An error that we didn't foresee goes to the log, and only its type to the client."""
        if not isinstance(error, RemaskError):
            log.error("request=%s: %s failed", self.request.request_id, stage, exc_info=error)
            error = InternalError(f"{stage} failed with {type(error).__name__}")
        self.fail(error)

    def fail(self, error: RemaskError) -> None:
        if not self.ended:
            self.ended = True
            self.mailbox.post(error)

    def close(self) -> None:
        """Break its reference cycles, so that its memory is freed without the garbage collector."""
        self._decoder.close()
        self.state.on_token = self.waits_for = None


def too_late(request: Request) -> DeadlineExceeded:
    return DeadlineExceeded(f"the answer wasn't finished within {request.timeout} s")
