"""Shows what the packages have to say, for the commands. A library's user sets up their own."""

import logging
import sys
from contextlib import suppress


class _ToStderr(logging.Handler):
    """To the stream of the moment, so that a line goes above a progress bar and not through it."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()


def show_our_log() -> None:
    for package in ("remask", "remask_export", "remask_build"):
        logger = logging.getLogger(package)
        logger.handlers = [_ToStderr()]
        logger.setLevel(logging.INFO)
