"""Loads the tasks that have data: from a user's file, or downloaded from their publisher."""

import logging
import urllib.request
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from remask.bundle.files import checksum, home, is_intact, replacing
from remask.evaluation import answers, programs, sandbox
from remask.evaluation.problems import Problem, Task
from remask.text.input_files.prompt_file import read_rows
from remask.text.input_files.rows import Row
from remask_client import InvalidRequest

log = logging.getLogger(__name__)


class _Source(NamedTuple):
    convert: Callable[[Row], Problem]
    published: str  # its path under `PUBLISHER`
    runs_code: bool = True


PUBLISHER = "https://raw.githubusercontent.com/openai"
_HUMANEVAL = "human-eval/master/data/HumanEval.jsonl.gz"
_INFILLS = "human-eval-infilling/master/data/HumanEval-SingleLineInfilling.jsonl.gz"
_GSM8K = "grade-school-math/master/grade_school_math/data/test.jsonl"
_SOURCES = {
    "gsm8k": _Source(answers.gsm8k, _GSM8K, runs_code=False),
    "humaneval": _Source(programs.completion, _HUMANEVAL),
    "humaneval-chat": _Source(programs.instructed, _HUMANEVAL),
    "humaneval-infill": _Source(programs.infill, _INFILLS),
}
WITH_DATA = (*_SOURCES, "custom")


def load(
    name: str,
    path: Path | None,
    limit: int | None,
    match: str,
    may_run: bool,
    encoding: str | None = None,
) -> Task:
    if name == "custom":
        if path is None:
            raise InvalidRequest("custom needs --data: rows with `prompt` and `answer`")
        return Task(path.stem, _read(path, partial(answers.own, match=match), limit, encoding))
    source = _SOURCES[name]
    if source.runs_code and not may_run:
        raise InvalidRequest(f"{name} runs the model's code here, in a sandbox: pass --run-code")
    if source.runs_code and (reason := sandbox.why_unavailable()):
        raise InvalidRequest(f"{name} runs code only in a sandbox, which can't start: {reason}")
    if path is None:
        path, encoding = download(source.published), None
    return Task(name, _read(path, source.convert, limit, encoding))


def download(name: str) -> Path:
    """Fetch `name` from the publisher into `REMASK_HOME`, unless it is there already."""
    path, url = home() / "data" / Path(name).name, f"{PUBLISHER}/{name}"
    summed = path.with_name(f"{path.name}.checksum")
    if not _is_usable(path, summed):
        log.info("Downloading %s", url)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with urllib.request.urlopen(url, timeout=60) as response, replacing(path) as partial:
                partial.write_bytes(response.read())
                read_rows(partial)
                summed.write_text(checksum(partial), "utf-8")
        except (OSError, HTTPException, InvalidRequest) as error:
            raise InvalidRequest(f"can't download {url} ({error}): give --data") from None
    return path


def _is_usable(path: Path, summed: Path) -> bool:
    """A file that a user has put there has no checksum, so its rows are checked instead."""
    if summed.exists():
        return is_intact(path, summed.read_text("utf-8", "replace"))
    try:
        return not any(row.fault for row in read_rows(path))
    except InvalidRequest:
        return False


def _read(
    path: Path, convert: Callable[[Row], Problem], limit: int | None, encoding: str | None = None
) -> list[Problem]:
    """Every row is checked. With a `limit`, those that are kept are spread over the file."""
    converted = []
    for row in read_rows(path, encoding):
        try:
            if row.fault or not isinstance(row.value, dict):
                raise InvalidRequest(row.fault or "expected a JSON object")
            converted.append(convert(row))
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}, line {row.line}: {error}") from None
    count = min(limit or len(converted), len(converted))
    return [converted[n * len(converted) // count] for n in range(count)]
