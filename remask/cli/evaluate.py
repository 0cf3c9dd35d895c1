"""Measure accuracy against speed, in this process or on any OpenAI-compatible server."""

import argparse
import asyncio
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remask.api import Engine
from remask.cli import display, flags
from remask.evaluation import tasks
from remask.evaluation.answers import MATCHES
from remask.evaluation.problems import Problem, Task
from remask_client import InvalidRequest

if TYPE_CHECKING:
    from remask.evaluation.report import Result
    from remask.evaluation.sweep import Target

_TASKS = (*tasks.WITH_DATA, "needle", "repeatability")
_COUNT = flags.number(int, 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("tasks", nargs="+", metavar="TASK[=FILE]", help=f"{', '.join(_TASKS)}; with its data")
    add("--data", type=Path, metavar="FILE", help="the data of tasks that name no file")
    flags.add_encoding_flag(parser)
    add("--limit", type=_COUNT, metavar="N", help="problems of each task, spread over its file")
    add("--run-code", action="store_true", help="let the model's programs run, in a sandbox")
    add("--match", choices=MATCHES, default=MATCHES[0], help="for custom")
    add("--lengths", type=_listed(_COUNT), default="1024,2048", help="the needle prompts' tokens")
    add("-o", "--output", type=Path, default="./remask-eval", metavar="FOLDER", help="for results")
    add("--model", help=f"{flags.MODEL_HELP}; with --url, the server's id for it")
    add("--url", help="a base URL, such as http://127.0.0.1:8080/v1")
    add("--api-key", metavar="KEY", help="for --url (default: REMASK_API_KEY)")
    add("--concurrency", type=_COUNT, default=1, metavar="N", help="requests at once")
    add("--max-tokens", type=_COUNT, metavar="N", help="default: each task's own")
    add = parser.add_argument_group("sweep", "Each takes a list, separated by commas.").add_argument
    add("--strategies", type=_listed(str), default=[], help="default: the model's own")
    add(
        "--thresholds",
        type=_listed(flags.number(float, 0, 1)),
        default=[],
        help="confidences at which a token is kept unverified",
    )
    add("--steps", type=_listed(_COUNT), default=[], help="passes for a block")
    flags.add_loading_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from remask.evaluation import report, sweep  # imported late, to keep other commands quick

    loaded = [task for given in arguments.tasks if (task := _load(given, arguments))]
    arguments.output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if arguments.url:
            flags.refuse_loading_flags(arguments)
            target = sweep.remote_target(arguments.url, arguments.api_key, arguments.model)
        else:
            engine = stack.enter_context(Engine.load(arguments.model, **_loading(arguments)))
            target = sweep.local_target(engine)
        results = asyncio.run(_sweep(target, loaded, arguments))

    print(report.table(results))
    for result in (result for result in results if result.refusals):
        count, first = len(result.refusals), result.refusals[0]
        print(f"{result.task}, {result.label}: {count} refused, and counted as wrong ({first})")
    text = json.dumps([asdict(result) for result in results], indent=2)
    (arguments.output / "results.json").write_text(text + "\n", encoding="utf-8")
    if all(len(result.refusals) == result.count for result in results):
        raise InvalidRequest("every request was refused")
    try:
        report.plot(results, arguments.output / "results.png")
    except ImportError:
        print("No plot: that needs matplotlib, which comes with the `eval` extra")
    print(f"The results and every answer are in {arguments.output}")


def _load(given: str, arguments: argparse.Namespace) -> Task | None:
    """None for the needle, which is built later, once the target can count its tokens."""
    name, _, file = given.partition("=")
    if name not in _TASKS or (file and name not in tasks.WITH_DATA):
        raise InvalidRequest(f"there is no task {given}: use {', '.join(_TASKS)}")
    if name in tasks.WITH_DATA:
        path = Path(file).expanduser() if file else arguments.data
        return tasks.load(
            name, path, arguments.limit, arguments.match, arguments.run_code, arguments.encoding
        )
    return tasks.repeatability() if name == "repeatability" else None


def _loading(arguments: argparse.Namespace) -> dict[str, Any]:
    """The prefix cache is off, so that no run is sped up by the one before it."""
    usual: dict[str, Any] = {"prefix_cache_mb": 0, "max_wait": 86400}
    if "needle" in arguments.tasks and max(arguments.lengths) > 2048:
        usual["max_context"] = max(arguments.lengths)
    return usual | flags.loading_options(arguments)


async def _sweep(
    target: "Target", loaded: list[Task], arguments: argparse.Namespace
) -> list["Result"]:
    from remask.evaluation import sweep

    async def count(problem: Problem) -> int:
        answer = await target.ask(problem.route, problem.body | {"max_tokens": 1})
        return answer.prompt_tokens or len(str(problem.body["messages"])) // 4

    journal, results = sweep.Journal(arguments.output / "answers.jsonl"), []
    settings = sweep.settings_of(arguments.strategies, arguments.thresholds, arguments.steps)
    shared = {"max_tokens": arguments.max_tokens} if arguments.max_tokens else {}
    try:
        depths, at_once = arguments.limit or tasks.DEPTHS, arguments.concurrency
        for length in arguments.lengths if "needle" in arguments.tasks else ():
            loaded.append(await tasks.needle(length, depths, count))
        runs = list(product(loaded, settings))
        with display.progress() as show:
            for number, (task, setting) in enumerate(runs, 1):
                tell = partial(_show_run, show, f"run {number} of {len(runs)}, {task.name}")
                results.append(
                    await sweep.run(target, task, setting, shared, at_once, journal, tell)
                )
    finally:
        await target.caller.close()
    return results


def _show_run(show: Callable[[float, float, str], None], title: str, done: int, size: int) -> None:
    show(done, size, f"{title}: {done} of {size}")


def _listed(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [convert(each.strip()) for each in text.split(",")]
