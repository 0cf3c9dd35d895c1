"""Runs tasks under several decoding settings, and keeps every answer so that a run can resume."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from remask.evaluation.problems import Body, Problem, Task
from remask.evaluation.report import Result
from remask.evaluation.targets import Answer, Target
from remask_client import InvalidRequest

_LEAST_LOAD = 4  # requests at once, where the task is about load


def settings_of(
    strategies: Sequence[str], thresholds: Sequence[float], steps: Sequence[int]
) -> list[Body]:
    """Thresholds and steps each multiply the strategies that have them, or bring their own."""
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
    """A line for each answer. One that a kill has cut short is asked again."""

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
    progress: Callable[[int], None],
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
            progress(len(outcomes))

    await asyncio.gather(*(work() for _ in range(at_once)))
    judged = [(p.judge, outcomes[n]) for n, p in enumerate(task.problems) if p.judge]
    answers = [each for _, each in judged if isinstance(each, Answer)]
    if task.by_agreement:
        right = max(Counter(each.text for each in answers).values(), default=0)
    else:  # only now, so that no program competes with an answer that is being timed
        right = sum(judge(each.text) for judge, each in judged if isinstance(each, Answer))
    refusals = [str(each) for _, each in judged if not isinstance(each, Answer)]
    return Result.of(task.name, target.name, setting, right, answers, refusals)
