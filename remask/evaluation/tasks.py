"""The tasks that have data, by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from remask.evaluation import answers, data, programs, sandbox
from remask.evaluation.problems import Problem, Task
from remask.text.input_files.rows import Row
from remask_client import InvalidRequest


class _Source(NamedTuple):
    convert: Callable[[Row], Problem]
    published: str
    runs_code: bool = True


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
        return Task(path.stem, data.read(path, partial(answers.own, match=match), limit, encoding))
    source = _SOURCES[name]
    if source.runs_code and not may_run:
        raise InvalidRequest(f"{name} runs the model's code here, in a sandbox: pass --run-code")
    if source.runs_code and (reason := sandbox.why_unavailable()):
        raise InvalidRequest(f"{name} runs code only in a sandbox, which can't start: {reason}")
    if path is None:
        path, encoding = data.download(source.published), None
    return Task(name, data.read(path, source.convert, limit, encoding))
