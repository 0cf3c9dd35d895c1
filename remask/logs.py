"""Logging for the `remask` command. A program that imports Remask configures its own."""

import json
import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

LEVELS = ("debug", "info", "warning", "error", "critical")
FORMATS = ("text", "json")

_LEVEL, _FORMAT = "REMASK_LOG_LEVEL", "REMASK_LOG_FORMAT"
_PACKAGES = ("remask", "remask_export", "remask_build", "uvicorn")


class LogStyle(NamedTuple):
    """How a server logs. It reaches Triton's processes through their environment."""

    level: str = "info"
    format: str = "text"

    @classmethod
    def from_environment(cls) -> "LogStyle":
        level = os.environ.get(_LEVEL, "").lower() or "info"
        format_ = os.environ.get(_FORMAT, "").lower() or "text"
        for variable, value, words in ((_LEVEL, level, LEVELS), (_FORMAT, format_, FORMATS)):
            if value not in words:
                raise ValueError(f"{variable} must be one of {', '.join(words)}, not {value!r}")
        return cls(level, format_)

    def to_environment(self) -> dict[str, str]:
        return {_LEVEL: self.level, _FORMAT: self.format}


class _ToStderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since a progress bar replaces it while it is shown."""

    style: LogStyle | None = None

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            line = self.format(record)
            if self.style:
                line = _stamped(self.style, record.levelname, record.name, line)
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()


_HANDLER = _ToStderr()


def show_our_log(style: LogStyle | None = None) -> None:
    """Without a style, a line is its message alone, as suits a command at a terminal."""
    _HANDLER.style = style
    for package in _PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers = [_HANDLER]
        logger.setLevel(style.level.upper() if style else logging.INFO)


def log_style() -> LogStyle | None:
    return _HANDLER.style


def as_logged(text: str, source: str, level: str = "INFO") -> str:
    """Wrap printed text as a log record if the log is JSON, and otherwise leave it as it is."""
    style = log_style()
    if not style or style.format != "json" or text.startswith('{"time": '):
        return text
    return _stamped(style, level, source, text.strip())


def throttled(show: Callable[[str], object], seconds: float) -> Callable[[str], None]:
    """`show`, but it drops each line that comes within `seconds` of the last one shown."""
    shown = -float("inf")

    def show_if_due(line: str) -> None:
        nonlocal shown
        if time.monotonic() - shown > seconds:
            shown = time.monotonic()
            show(line)

    return show_if_due


def _stamped(style: LogStyle, level: str, source: str, message: str) -> str:
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    if style.format == "json":
        return json.dumps({"time": now, "level": level, "logger": source, "message": message})
    return f"{now} {level} {message}"
