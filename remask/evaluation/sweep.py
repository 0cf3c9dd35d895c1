"""Runs tasks under several decoding settings, and keeps every answer so that a run can resume.

The target is an engine in this process, or any server with OpenAI's routes.
"""

import asyncio
import hashlib
import json
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from remask.api import Engine
from remask.evaluation.problems import Body, Problem, Task
from remask.evaluation.report import Result, wilson
from remask.gateway.callers import Caller, DirectCaller, HttpCaller, message_of
from remask.gateway.routing.backends import LocalBackend
from remask.gateway.routing.models import Catalogue
from remask_client import InvalidRequest, Unavailable

_LEAST_LOAD = 4  # the least concurrency of the repeatability task
_RETRIED = (429, 500, 502, 503, 504)
_OWN_FAULT = (400, 413, 422, 500, 504)  # blamed on the request, so retried at most once
_PAUSES = (1, 2, 4, 8, 16)


class Answer(NamedTuple):
    text: str
    seconds: float
    prompt_tokens: int
    tokens: int
    passes: int  # 0 if the server doesn't say


class Target(NamedTuple):
    caller: Caller
    name: str
    identity: str  # saved answers are reused for as long as this stays the same

    async def ask(self, route: str, body: Body) -> Answer:
        """Raises `InvalidRequest` if only this request failed, and `Unavailable` if all would."""
        clock = asyncio.get_running_loop().time
        for pause in (*_PAUSES, 0):
            began = clock()
            status, reply = await self.caller.post(f"/v1{route}", body, "eval")
            if status not in _RETRIED or (status in _OWN_FAULT and pause != _PAUSES[0]):
                break
            await asyncio.sleep(pause)
        if status != 200:
            kind = InvalidRequest if status in _OWN_FAULT else Unavailable
            raise kind(f"status {status}: {message_of(reply)}")
        try:
            choice, usage = reply["choices"][0], reply.get("usage") or {}
            text = choice["message"]["content"] if "message" in choice else choice["text"]
            counts = (usage.get(k) or 0 for k in ("prompt_tokens", "completion_tokens", "passes"))
            return Answer(text or "", clock() - began, *counts)
        except (LookupError, TypeError, AttributeError):
            raise Unavailable(f"the reply is not in OpenAI's form: {message_of(reply)}") from None


def local_target(engine: Engine) -> Target:
    facts = engine.describe()
    caller = DirectCaller(Catalogue({facts["model"]: LocalBackend(engine)}))
    return Target(
        caller, facts["model"], repr([engine.bundle.recipe, facts["runtime"], engine.limits])
    )


def remote_target(url: str, key: str | None, model: str | None) -> Target:
    """Without a `model`, it is the first that the server lists."""
    http = HttpCaller(url, key)
    http.model = name = model or asyncio.run(http.models())[0]["id"]
    return Target(http, name, f"{http.url} {name}")


def settings_of(
    strategies: Sequence[str], thresholds: Sequence[float], steps: Sequence[int]
) -> list[Body]:
    """A setting for each strategy, and for each threshold or step count that it takes.

    If no strategy takes the given thresholds or steps, one that does is added.
    """
    names = list(strategies)
    if thresholds and not any(name.startswith("threshold") for name in names):
        names.append("threshold")
    if steps and not {"low_confidence", "entropy"} & set(names):
        names.append("low_confidence")
    settings: list[Body] = []
    for name in names:
        varied: list[Body] = []
        if name.startswith("threshold"):
            varied = [{"threshold": each} for each in thresholds]
        elif name in ("low_confidence", "entropy"):
            varied = [{"steps_per_block": each} for each in steps]
        settings += [{"strategy": name, **each} for each in varied or [{}]]
    return settings or [{}]


class Journal:
    """The saved answers, one on each line. A line that was cut short is ignored."""

    def __init__(self, path: Path) -> None:
        self._path, self.answers = path, dict[str, Answer]()
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, LookupError, TypeError):
                row = json.loads(line)
                self.answers[row["key"]] = Answer(*(row[name] for name in Answer._fields))

    def add(self, key: str, answer: Answer, about: Body) -> None:
        self.answers[key] = answer
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps({"key": key, **about, **answer._asdict()}))


async def run(
    target: Target,
    task: Task,
    setting: Body,
    shared: Body,
    at_once: int,
    journal: Journal,
    progress: Callable[[int, int], None],
) -> Result:
    """`shared` goes into every request. A request that is refused counts as wrong."""
    at_once = max(at_once, _LEAST_LOAD) if task.by_agreement else at_once
    outcomes: dict[int, Answer | InvalidRequest] = {}
    waiting = enumerate(task.problems)

    async def answer(number: int, problem: Problem) -> Answer:
        body = {"temperature": 0, "seed": 0, **problem.body, **shared, **setting}
        asked = json.dumps([target.identity, at_once, number * task.by_agreement, body])
        if (key := hashlib.sha256(asked.encode()).hexdigest()[:24]) not in journal.answers:
            about = {"task": task.name, "problem": number, "setting": setting}
            journal.add(key, await target.ask(problem.route, body), about)
        return journal.answers[key]

    async def work() -> None:
        for number, problem in waiting:
            try:
                outcomes[number] = await answer(number, problem)
            except InvalidRequest as error:
                outcomes[number] = error
            progress(len(outcomes), len(task.problems))

    await asyncio.gather(*(work() for _ in range(at_once)))
    judged = [(p.judge, outcomes[n]) for n, p in enumerate(task.problems) if p.judge]
    answers = [each for _, each in judged if isinstance(each, Answer)]
    if task.by_agreement:
        right = max(Counter(each.text for each in answers).values(), default=0)
    else:  # judging runs programs, so it waits until no answer is being timed
        right = sum(judge(each.text) for judge, each in judged if isinstance(each, Answer))
    refusals = [str(each) for _, each in judged if not isinstance(each, Answer)]
    seconds = [each.seconds for each in answers]
    tokens, passes = sum(each.tokens for each in answers), sum(each.passes for each in answers)
    return Result(
        task=task.name,
        model=target.name,
        setting=setting,
        right=right,
        count=len(judged),
        accuracy=right / len(judged),
        interval=wilson(right, len(judged)),
        median_seconds=statistics.median(seconds) if answers else None,
        tokens_per_second=tokens / sum(seconds) if tokens else None,
        tokens_per_pass=tokens / passes if passes else None,
        refusals=refusals,
    )
