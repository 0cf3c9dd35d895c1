"""Makes the tasks: from a user's file, from their publisher's data, or from made-up text."""

import logging
import random
import urllib.request
from collections.abc import Awaitable, Callable
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from remask.bundle.files import checksum, home, is_intact, replacing
from remask.evaluation import answers, programs, sandbox
from remask.evaluation.problems import Problem, Task, chat
from remask.text.input_files.prompt_file import read_rows
from remask.text.input_files.rows import Row
from remask_client import InvalidRequest

log = logging.getLogger(__name__)

DEPTHS = 5  # at which the needle is hidden
_RUNS = 10  # of the repeated request

_KINDS = 12  # different sentences in the haystack
_ROOM = 48  # tokens of the context that are left for the answer
_SUBJECTS = ["The baker", "A sailor", "Our neighbour", "The old teacher", "A child", "The farmer"]
_DEEDS = ["painted", "repaired", "looked at", "walked past", "sold", "cleaned", "forgot"]
_OBJECTS = ["the fence", "a blue boat", "the stairs", "an apple cart", "the gate", "a small shed"]
_TIMES = ["at dawn", "before lunch", "in the rain", "last winter", "after the fair"]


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


async def needle(length: int, depths: int, count: Callable[[Problem], Awaitable[int]]) -> Task:
    """`count` asks the server for a prompt's token count. Two counts give a line's size."""
    short, long = [await count(_hidden(lines, 0, 0)) for lines in (0, _KINDS)]
    lines = max(int(0.98 * (length - _ROOM - short) * _KINDS / max(long - short, _KINDS)), 0)
    places = [round(lines * n / max(depths - 1, 1)) for n in range(depths)]
    return Task(f"needle-{length}", [_hidden(lines, at, n) for n, at in enumerate(places)])


def repeatability() -> Task:
    """Repeats one seeded, sampled request among other requests of varied sizes."""
    problems, chance = [], random.Random(0)
    for run in range(_RUNS):
        options = {"temperature": 0.8, "seed": 1, "max_tokens": 64}
        problems.append(chat("Tell a short story about a lighthouse.", bool, **options))
        for other in (2 * run, 2 * run + 1):
            text = " ".join(_sentence(chance) for _ in range(chance.randint(1, 6)))
            options |= {"seed": 2 + other, "max_tokens": chance.randint(8, 64)}
            problems.append(chat(f"Go on with this story: {text}", None, **options))
    return Task("repeatability", problems, by_agreement=True)


def _hidden(lines: int, place: int, seed: int) -> Problem:
    chance = random.Random(0)
    hay = [_sentence(chance) for _ in range(_KINDS)]  # the same that `needle` measured
    text = [each for _ in range(lines // _KINDS + 1) for each in chance.sample(hay, _KINDS)][:lines]
    code = str(random.Random(seed).randint(10000, 99999))
    text.insert(place, f"The secret code is {code}.")
    question = f"{' '.join(text)}\n\nWhat is the secret code in the text above?"
    return chat(question, lambda answer: code in answer, max_tokens=24)


def _sentence(chance: random.Random) -> str:
    return " ".join(map(chance.choice, (_SUBJECTS, _DEEDS, _OBJECTS, _TIMES))) + "."
