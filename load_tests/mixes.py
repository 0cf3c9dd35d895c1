"""What the users ask for. Prompts vary, so that the prefix cache helps no more than in real use."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

_TOPICS = ["tides", "vaccines", "compilers", "inflation", "volcanoes", "jazz", "bridges", "bees"]
_TOPICS += ["satellites", "sourdough", "elections", "batteries", "glaciers", "databases", "chess"]
_READERS = ["a child", "an engineer", "a journalist", "a new colleague", "a sceptic", "a student"]
_THINGS = ["orders", "users", "readings", "invoices", "events", "files", "scores", "tickets"]
_VERBS = ["sort", "count", "merge", "filter", "group", "validate", "sum", "deduplicate"]
_QUESTIONS = [
    "Explain {topic} to {reader}.",
    "{reader} asks for {number} facts about {topic}. List them.",
    "Write a Python function to {verb} up to {number} {things}.",
    "We get {number} {things} a day, and 12% more each month. How many in two months?",
]
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "maxLength": 40},
        "difficulty": {"enum": ["easy", "medium", "hard"]},
        "hours": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["topic", "difficulty", "hours"],
}
CANARIES = [f"Say one thing about {topic}." for topic in _TOPICS[:6]]


class Ask(NamedTuple):
    kind: str
    options: dict[str, Any]  # those of `remask_client.Request`
    abandon_after: float | None = None  # seconds until the next keystroke


def chat(chance: random.Random, max_tokens: int) -> Iterator[Ask]:
    text = chance.choice(_QUESTIONS).format(**_words(chance))
    yield Ask("chat", {**_turn(text), "max_tokens": max_tokens, "temperature": 0.75})


def canary(text: str) -> Ask:
    return Ask("canary", {**_turn(text), "max_tokens": 32, "temperature": 0})


def structured(chance: random.Random, max_tokens: int) -> Iterator[Ask]:
    text = "How hard are {topic} for {reader} to learn?".format(**_words(chance))
    options = {"max_tokens": max_tokens, "temperature": 0.75, "json_schema": SCHEMA}
    yield Ask("json", _turn(text) | options)


def editor(chance: random.Random, max_tokens: int) -> Iterator[Ask]:
    """Each keystroke cancels the request before it, and the last one waits for its answer."""
    function = "def {verb}_{things}({things}, limit={number}):\n    result = []\n"
    body = "    for item in {things}[:limit]:\n        result.append(item)\n    return result\n\n\n"
    above = "".join((function + body).format(**_words(chance)) for _ in range(chance.randint(1, 4)))
    above += function.format(**_words(chance)) + "    "
    typed = "for item"[: chance.randint(2, 6)]
    for count in range(1, len(typed) + 1):
        options = {"prompt": above + typed[:count], "suffix": "\n    return result\n"}
        pause = chance.uniform(0.05, 0.2) if count < len(typed) else None
        yield Ask("fim", {**options, "task": "fim", "max_tokens": min(max_tokens, 24)}, pause)


MIXES = {"chat": [chat], "editor": [editor], "json": [structured]}
MIXES["all"] = [chat, chat, editor, structured]


def _turn(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]}


def _words(chance: random.Random) -> dict[str, Any]:
    pools = {"topic": _TOPICS, "reader": _READERS, "things": _THINGS, "verb": _VERBS}
    return {"number": chance.randint(3, 500)} | {k: chance.choice(v) for k, v in pools.items()}
