"""Shows answers in a terminal."""

import re
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from remask_client import Update

_STYLES = {"settled": "", "guess": "italic yellow", "mask": "magenta"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def summarise(last: Update, seconds: float) -> str:
    tokens = last.completion_tokens
    return (
        f"{tokens} tokens in {last.passes} passes: "
        f"{last.tokens_per_pass:.2f} tokens per pass, {tokens / seconds:.0f} tokens/s"
    )


def print_stream(updates: Iterable[Update]) -> Update:
    """Print text as it settles, and return the last update."""
    for update in updates:
        print(_harmless(update.text) if sys.stdout.isatty() else update.text, end="", flush=True)
    print()
    return update


def watch(updates: Iterable[Update]) -> Update:
    """Redraw the canvas at every pass. Into a pipe or a file, print a line for each pass."""
    console = Console()
    if not console.is_terminal:
        for update in updates:
            print(f"pass {update.passes:>3}: {update.text[-70:]!r}")
        print(update.text)
        return update
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for update in updates:
            canvas = Text.assemble(*((_harmless(t), _STYLES[s]) for t, s in update.canvas or ()))
            lines = canvas.wrap(console, console.width)[-max(console.height - 3, 1) :]
            status = f"\npass {update.passes}, {update.tokens_per_pass:.2f} tokens per pass"
            live.update(Text("\n").join([*lines, Text(status, "dim")]), refresh=True)
    print(_harmless(update.text))
    return update


def _harmless(text: str) -> str:
    """A model's text must not steer the terminal."""
    return _CONTROLS.sub("", text)
