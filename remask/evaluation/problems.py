"""What a task is made of."""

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
    by_agreement: bool = False  # right is what most of the judged answers say


def chat(text: str, judge: Callable[[str], bool] | None, **options: Any) -> Problem:
    return Problem(CHAT, {"messages": [{"role": "user", "content": text}], **options}, judge)
