"""A task is a list of problems: requests, each with a judge of its answer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

CHAT, COMPLETIONS = "/chat/completions", "/completions"

Body = dict[str, Any]


class Problem(NamedTuple):
    route: str
    body: Body
    # Takes the answer. Where it is None, the request is only there to load the server.
    judge: Callable[[str], bool] | None


class Task(NamedTuple):
    name: str
    problems: Sequence[Problem]
    by_agreement: bool = False  # the most common answer counts as the right one


def chat(text: str, judge: Callable[[str], bool] | None, **options: Any) -> Problem:
    return Problem(CHAT, {"messages": [{"role": "user", "content": text}], **options}, judge)
