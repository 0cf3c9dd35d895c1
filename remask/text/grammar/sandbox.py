"""Compiles a request's grammar in a child process first, where a crash or a runaway is harmless.

A compiled grammar can't move between processes. So the caller compiles one that passes again,
knowing that this is safe.
"""

import atexit
import json
import os
import selectors
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from remask.text.grammar import worker
from remask_client import InternalError

MOST_SECONDS = 2.0  # of processor time, so that a busy machine gives the same result
MOST_MB = 200  # of the whole child, which has about 20 when idle
_POLL_SECONDS = 0.01
_MOST_IDLE, _MOST_IDLE_MB = 2, 64
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL")  # any other signal came from outside


class TrialFailed(Exception):
    """Compiling the grammar crashed the child process, or exceeded a limit."""


class _Killed(InternalError):
    """The child was ended from outside, which says nothing about the grammar."""


class _Child:
    def __init__(self) -> None:
        self._process = psutil.Popen(
            [sys.executable, "-P", worker.__file__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is its parent's to handle
        )
        if not self._process.stdout.readline():
            self.close()
            raise RuntimeError(f"{sys.executable} could not run {worker.__file__}")

    @property
    def is_reusable(self) -> bool:
        return self._process.poll() is None and self._usage()[1] < _MOST_IDLE_MB

    def compile(self, lark: str) -> None:
        before, _ = self._usage()
        with suppress(BrokenPipeError):  # it has ended, which its replies show
            self._process.stdin.write(json.dumps(lark).encode() + b"\n")
            self._process.stdin.flush()
        replies = selectors.PollSelector()
        replies.register(self._process.stdout, selectors.EVENT_READ)
        while True:
            if replies.select(_POLL_SECONDS):
                if self._process.stdout.readline():
                    return
                status = self._process.wait() or 0
                if status < 0 and signal.Signals(-status).name not in _CRASHES:
                    raise _Killed("the process that checks grammars was killed: try again")
                raise TrialFailed("it is nested too deeply to compile, as a long chain of $ref is")
            seconds, megabytes = self._usage()
            if megabytes > MOST_MB:
                raise TrialFailed(f"compiling it takes more than {MOST_MB} MB")
            if seconds - before > MOST_SECONDS:
                raise TrialFailed(f"compiling it takes more than {MOST_SECONDS:g} s")

    def close(self) -> None:
        with suppress(psutil.Error):
            self._process.kill()
        with suppress(OSError):
            self._process.stdin.close()
        self._process.stdout.close()
        self._process.wait()

    def _usage(self) -> tuple[float, float]:
        """Processor seconds and megabytes."""
        with suppress(psutil.Error):
            return sum(self._process.cpu_times()[:2]), self._process.memory_info().rss / 2**20
        return 0, 0


_idle: list[_Child] = []


def try_compiling(lark: str) -> None:
    """Raises `TrialFailed` only for a crash or a runaway, and not for an invalid grammar."""
    try:
        _compile_in(_take_child(), lark)
    except _Killed:
        _compile_in(_Child(), lark)


def _compile_in(child: _Child, lark: str) -> None:
    try:
        child.compile(lark)
    except BaseException:
        child.close()
        raise
    if len(_idle) < _MOST_IDLE and child.is_reusable:
        _idle.append(child)
    else:
        child.close()


def _take_child() -> _Child:
    with suppress(IndexError):
        while not (child := _idle.pop()).is_reusable:
            child.close()
        return child
    return _Child()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
