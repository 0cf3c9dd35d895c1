"""Shows answers in a terminal."""

import re
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import tee

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from remask.logs import throttled
from remask_client import Update

_STYLES = {"settled": "", "guess": "italic yellow", "mask": "magenta"}
_LINE_SECONDS = 15
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def summarise(last: Update, seconds: float) -> str:
    tokens = last.completion_tokens
    return (
        f"{tokens} tokens in {last.passes} passes: "
        f"{last.tokens_per_pass:.2f} tokens per pass, {tokens / seconds:.0f} tokens/s"
    )


def show(updates: Generator[Update, None, None], is_canvas: bool) -> Update:
    """Show an answer as it grows, and return it. Thinking and figures go to stderr."""
    began = time.monotonic()
    shown, kept = tee(updates)
    with closing(updates):
        (_watch if is_canvas else _print_stream)(shown)
    reply = Update.join(kept)
    ending = ", cut at the token limit" if reply.finish_reason == "length" else ""
    sys.stdout.flush()
    print(f"[{summarise(reply, time.monotonic() - began)}{ending}]", file=sys.stderr)
    return reply


def _print_stream(updates: Iterable[Update]) -> None:
    notes = Console(stderr=True, style="dim", soft_wrap=True)
    for update in updates:
        if update.reasoning:
            notes.print(Text(_printable(update.reasoning)), end="")
        print(_printable(update.text) if sys.stdout.isatty() else update.text, end="", flush=True)
    print()


def _watch(updates: Iterable[Update]) -> None:
    """Redraw the canvas at every pass. Into a pipe or a file, print a line for each pass."""
    console = Console()
    if not console.is_terminal:
        for update in updates:
            print(f"pass {update.passes:>3}: {update.text[-70:]!r}")
        print(update.text)
        return
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for update in updates:
            canvas = Text.assemble(*((_printable(t), _STYLES[s]) for t, s in update.canvas or ()))
            lines = canvas.wrap(console, console.width)[-max(console.height - 3, 1) :]
            status = f"\npass {update.passes}, {update.tokens_per_pass:.2f} tokens per pass"
            live.update(Text("\n").join([*lines, Text(status, "dim")]), refresh=True)
    print(_printable(update.text))


@contextmanager
def progress() -> Iterator[Callable[[float, float, str], None]]:
    """A progress bar, moved by `show(done, total, status)`. Off a terminal, it prints lines."""
    console = Console(stderr=True)
    print_line = throttled(lambda line: print(line, file=sys.stderr, flush=True), _LINE_SECONDS)
    status = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), TimeRemainingColumn(), status)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def show(done: float, total: float, status: str) -> None:
            bar.update(task, completed=done, total=total, description=status)
            if bar.disable:
                print_line(status)

        yield show


def _printable(text: str) -> str:
    """Strip control characters, so that a model's text can't send the terminal commands."""
    return _CONTROLS.sub("", text)
