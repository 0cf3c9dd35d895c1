"""Chat in the terminal, in this process or through a server."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from remask.api import Engine
from remask.cli import display, request_flags
from remask_client import Client, ContextLengthExceeded, RemaskError
from remask_client.chat import Message

_HELP = (
    "End a line with \\ to go on in the next. /clear forgets the chat, "
    "Ctrl-C stops an answer, and /exit or Ctrl-D leaves."
)
_LEAST_ANSWER = 128  # tokens of context that old turns must leave


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--watch", action="store_true", help="show the masks filling in")
    request_flags.add_flags(parser, temperature=0)


def run(arguments: argparse.Namespace) -> None:
    options = request_flags.decoding_options(arguments)
    options |= {"diffusing": arguments.watch, "open_ended": "max_tokens" not in options}
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    with request_flags.open_source(arguments) as source:
        facts = source.describe()
        _note(f"{facts['model']}. {_HELP}")
        turns: list[Message] = []
        for text in _messages():
            if text == "/exit":
                return
            if text == "/clear":
                turns = []
                continue
            try:
                turns = _answer(
                    source, system, [*turns, {"role": "user", "content": text}], options
                )
            except KeyboardInterrupt:
                _note("\n[stopped, and left out of the chat]")
            except RemaskError as error:
                _note(f"[{error}]")


def _answer(
    source: Engine | Client, system: list[Message], turns: list[Message], options: dict[str, Any]
) -> list[Message]:
    """Show an answer. Returns the turns with it added, less old ones that no longer fit."""
    while turns[1:] and not _has_room(source, [*system, *turns]):
        turns = turns[2:]
        _note("[the oldest turn was dropped, to fit the context]")
    reply = display.show(source.stream(messages=[*system, *turns], **options), options["diffusing"])
    return [*turns, {"role": "assistant", "content": reply.text}]


def _has_room(source: Engine | Client, messages: list[Message]) -> bool:
    """Only the model's side can count tokens. It keeps the prompt cached for the real request."""
    try:
        used = source.generate(messages=messages, max_tokens=1).prompt_tokens
    except ContextLengthExceeded:
        return False
    context = source.describe()["max_context"]
    return context - used >= min(_LEAST_ANSWER, context // 4)


def _messages() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` its editing keys and history)
    prompts = ("\n> ", "  ") if sys.stdin.isatty() else ("", "")
    lines: list[str] = []
    with suppress(EOFError):
        while True:
            line = input(prompts[bool(lines)])
            lines.append(line.removesuffix("\\"))
            if not line.endswith("\\"):
                text, lines = "\n".join(lines).strip(), []
                if text:
                    yield text


def _note(text: str) -> None:
    print(text, file=sys.stderr)
