"""Runs the parts of the acceptance run, and keeps a file of their results.

Each part has a process of its own, so that it frees the GPU's memory and a fault ends only it.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from benchmarks.accept import SOURCE_FOLDERS


class Part(NamedTuple):
    title: str
    arguments: list[str]  # Python's
    timeout: float = threading.TIMEOUT_MAX  # in seconds


class Result(NamedTuple):
    title: str
    verdict: str
    seconds: float
    output: str


class Runner:
    def __init__(self, heading: str, results_file: Path) -> None:
        self._heading, self._file = heading, results_file
        self._began = time.monotonic()
        self._results: list[Result] = []
        self._skipped: list[str] = []
        self._save()

    @property
    def failures(self) -> list[str]:
        return [result.title for result in self._results if result.verdict != "passed"]

    def run_in_turn(self, parts: Sequence[Part], **environment: str) -> None:
        for part in parts:
            print(f"\n## {part.title}\n", flush=True)
            self._record(_run(part, environment, prefix=""))

    def run_together(self, parts: Sequence[Part], **environment: str) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            running = [pool.submit(_run, part, environment, f"[{part.title}] ") for part in parts]
            for finished in as_completed(running):
                self._record(finished.result())

    def skip(self, note: str) -> None:
        self._skipped.append(note)
        self._save()

    def summary(self) -> str:
        lines = ["| Part | Result | Seconds |", "|---|---|---|"]
        lines += [f"| {r.title} | {r.verdict} | {r.seconds:.0f} |" for r in self._results]
        lines += ["", f"{time.monotonic() - self._began:.0f} seconds in all.", *self._skipped]
        return "\n".join(lines)

    def _record(self, result: Result) -> None:
        print(f"{result.title}: {result.verdict} after {result.seconds:.0f} s", flush=True)
        self._results.append(result)
        self._save()

    def _save(self) -> None:
        sections = [f"# {self._heading}", self.summary()]
        sections += [f"## {r.title}\n\n```\n{r.output}```" for r in self._results]
        self._file.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _run(part: Part, environment: Mapping[str, str], prefix: str) -> Result:
    """Shows its output as it comes, each line after `prefix`."""
    path = os.pathsep.join(filter(None, [*SOURCE_FOLDERS, os.environ.get("PYTHONPATH")]))
    began, lines = time.monotonic(), []
    with subprocess.Popen(
        [sys.executable, *part.arguments],
        env={**os.environ, **environment, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        timer = threading.Timer(part.timeout, process.kill)
        timer.daemon = True
        timer.start()
        for line in process.stdout or ():
            print(prefix + line, end="", flush=True)
            lines.append(line)
    timer.cancel()
    seconds, verdict = time.monotonic() - began, "passed"
    if process.returncode:
        verdict = "timed out" if seconds >= part.timeout else "failed"
    return Result(part.title, verdict, seconds, "".join(lines))
