"""Load for a running server. docs/load.md describes the flags."""

import argparse
import logging
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import gevent
import grpc.experimental.gevent
from locust import events
from locust.env import Environment
from locust.runners import MasterRunner, WorkerRunner

from load_tests import mixes, objective
from load_tests.objective import Outcome
from load_tests.users import GatewayUser, GrpcUser, RemaskUser, TritonHttpUser
from remask_client import RemaskError, Reply

__all__ = ["GatewayUser", "GrpcUser", "TritonHttpUser"]

log = logging.getLogger(__name__)

_MOST_ROUNDS = 4  # of --step-seconds, for a step that has too few answers

_verdicts: list[str] = []

grpc.experimental.gevent.init_gevent()  # after Locust's patches, and before any channel
# gRPC waits for each stream in one of these threads. With the usual ten, users would queue here.
gevent.get_hub().threadpool.maxsize = 4096


def user_counts(text: str) -> list[int]:
    counts = sorted({int(count) for count in text.split(",")})
    if counts[0] < 1:
        raise ValueError
    return counts


@events.init_command_line_parser.add_listener
def add_flags(parser: argparse.ArgumentParser) -> None:
    add: Any = parser.add_argument
    add("--grpc-url", default="grpc://127.0.0.1:8001", env_var="LOCUST_GRPC_URL")
    add("--http-url", default="http://127.0.0.1:8000", env_var="LOCUST_HTTP_URL")
    add("--api-key", default="", env_var="REMASK_API_KEY", is_secret=True, help="for every port")
    add("--mix", choices=list(mixes.MIXES), default="all")
    add("--max-tokens", type=int, default=128)
    add("--think", type=float, default=1, help="a user's mean pause, in seconds")
    add("--exact", action="store_true", help="compare some answers with the idle server's (fp32)")
    add("--ramp", type=user_counts, include_in_web_ui=False, help="steps of users: 1,2,4,8")
    add("--step-seconds", type=float, default=30, include_in_web_ui=False)
    objective.add_flags(parser)


@events.init.add_listener
def start_the_clock(**_: Any) -> None:
    """gevent last read the time before the imports, which would then count toward `--run-time`."""
    gevent.get_hub().loop.update_now()


@events.test_start.add_listener
def prepare(environment: Environment) -> None:
    """Check that each endpoint answers before the load starts."""
    options: Any = environment.parsed_options
    if options.ramp and not objective.is_given(options):
        log.error("--ramp needs an objective, such as --first-token-ms 2000")
        gevent.spawn(_quit, environment, 2)
        return
    RemaskUser.pending.clear()
    if not isinstance(environment.runner, MasterRunner):
        kinds = [kind for kind in environment.user_classes if issubclass(kind, RemaskUser)]
        try:
            for kind in kinds:
                _ask(kind, options, mixes.canary("Hi").options | {"max_tokens": 1})
            asks = [mixes.canary(text).options for text in mixes.CANARIES if options.exact]
            RemaskUser.references = {str(each): _ask(kinds[0], options, each) for each in asks}
        except RemaskError as error:
            log.error("The server doesn't answer (is `make run` running?): %s", error)
            gevent.spawn(_quit, environment, 1)
            return
    environment.stats.reset_all()
    if options.ramp and not isinstance(environment.runner, WorkerRunner):
        gevent.spawn_later(0.5, _ramp, environment, options)


@events.test_stop.add_listener
def count_unfinished(environment: Environment) -> None:
    RemaskUser.note_unfinished(environment)
    RemaskUser.pending.clear()


@events.quitting.add_listener
def judge(environment: Environment) -> None:
    if environment.process_exit_code is None and not isinstance(environment.runner, WorkerRunner):
        environment.process_exit_code = int(not _judge(environment, "Result"))


@events.quit.add_listener
def print_verdicts(exit_code: int) -> None:
    """Print the verdicts last, since Locust's tables fill a screen."""
    print(*_verdicts, sep="\n", flush=True)


def _ask(kind: type[RemaskUser], options: Any, request: dict[str, Any]) -> str:
    with closing(kind.connect(options)) as client:
        return Reply.join(client.stream(timeout=120, **request)).text


def _ramp(environment: Environment, options: Any) -> None:
    assert environment.runner
    most = 0
    for users in options.ramp:
        environment.runner.start(users, spawn_rate=users)
        environment.stats.reset_all()
        for _ in range(_MOST_ROUNDS):
            time.sleep(options.step_seconds)
            outcome = replace(_outcome(environment), unfinished=len(RemaskUser.pending))
            if outcome.is_enough:
                break
        RemaskUser.note_unfinished(environment)
        passes = _judge(environment, f"{users} users")
        log.info(_verdicts[-1])
        if not passes:
            break
        most = users
    _verdicts.append(f"The most users that meet the objective: {most}")
    _quit(environment, int(not most))


def _outcome(environment: Environment) -> Outcome:
    return Outcome.of(environment.stats, time.time() - environment.stats.start_time)


def _judge(environment: Environment, title: str) -> bool:
    options: Any = environment.parsed_options
    outcome = _outcome(environment)
    passes, verdict = outcome.verdict(options)
    _verdicts.append(f"{title}: {outcome}. {verdict}")
    return passes


def _quit(environment: Environment, status: int) -> None:
    assert environment.runner
    environment.process_exit_code = status
    environment.runner.quit()
