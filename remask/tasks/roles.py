"""Rearranges a chat for a template that is strict about the order of its roles."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from remask_client.chat import Message


def arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """The chat as it is, then with only an opening system message, and then with none.

    A system message becomes the user's where it stands, so the turns before it stay cached.
    """
    yield messages
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = list(map(_as_users, messages[len(opening) :]))
    first: list[Message] = []
    if rest and rest[0]["role"] != "user":
        first = [{"role": "user", "content": ""}]
    if (alternating := _joined([*opening, *first, *rest])) != messages:
        yield alternating
    if opening:
        yield _joined([*map(_as_users, opening), *rest])


def _as_users(message: Message) -> Message:
    return message | {"role": "user"} if message["role"] == "system" else message


def _joined(messages: Sequence[Message]) -> list[Message]:
    """Messages of one role in a row become one. Calls end a turn, and results stay apart."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        run[-1] | {"content": "\n\n".join(each["content"] for each in run if each["content"])}
        for run in runs
    ]
