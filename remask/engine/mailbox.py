"""Carries a request's updates from the loop to its reader. Posting never waits."""

import logging
import threading
from collections.abc import Callable, Iterator

from remask_client import RemaskError, Update

log = logging.getLogger(__name__)

_MOST_FRAMES = 256  # canvases kept for a reader who has fallen behind


class Mailbox:
    def __init__(self, on_post: Callable[[], None] | None = None) -> None:
        self._on_post = on_post
        self._posted = threading.Condition()
        self._updates: list[Update] = []
        self._error: RemaskError | None = None

    def post(self, item: Update | RemaskError) -> None:
        with self._posted:
            if isinstance(item, RemaskError):
                self._error = item
            else:
                self._updates.append(item)
                if item.canvas is not None and len(self._updates) > _MOST_FRAMES:
                    self._updates[:2] = [Update.join(self._updates[:2])]
            self._posted.notify_all()
        if self._on_post:
            try:
                self._on_post()
            except Exception:  # the reader's fault, which must not reach the loop
                log.exception("A request's on_post failed")

    def follow(self) -> Iterator[Update]:
        """Wait for each update, up to the last."""
        while True:
            for update in self.take(wait=True):
                yield update
                if update.finish_reason:
                    return

    def take(self, wait: bool) -> list[Update]:
        """What is waiting: text as one update, canvases one by one. After that, any error."""
        with self._posted:
            if wait:
                self._posted.wait_for(lambda: self._updates or self._error)
            updates, self._updates = self._updates, []
            if self._error and not updates:
                raise self._error
        return [Update.join(updates)] if updates[1:] and updates[0].canvas is None else updates
