"""Prints a contest's results in Markdown. Two players are compared on the turns that both took."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from os.path import commonprefix

from benchmarks.peers.client import Answer
from benchmarks.peers.contest import OURS, PLAIN, Results, Turns

Rate = Callable[[Sequence[Answer]], float]


def _shared(own: Turns, other: Turns) -> list[Answer]:
    return [answer for turn, answers in own.items() if turn in other for answer in answers]


def _pairs(own: Turns, other: Turns) -> list[tuple[Answer, Answer]]:
    return list(zip(_shared(own, other), _shared(other, own), strict=True))


def rates(results: Results, rate: Rate) -> dict[str, str]:
    """Each player's rate, and in brackets how many times faster Remask was on the same prompts."""
    cells = {}
    for name, turns in results.items():
        ours, theirs = results[OURS], _shared(turns, turns)
        ratio = rate(_shared(ours, turns)) / rate(_shared(turns, ours))
        part = f", on {len(turns)} of {len(ours)}" if len(turns) < len(ours) else ""
        cells[name] = f"{rate(theirs):.1f}" + (f" ({ratio:.2f}{part})" if name != OURS else "")
    return cells


def checks(results: Results) -> dict[str, dict[str, str]]:
    """Each answer is checked against plain decoding on its own server, and against ours."""
    columns: dict[str, dict[str, str]] = {}
    for name, turns in results.items():
        answers, pairs = _shared(turns, turns), _pairs(turns, results[PLAIN])
        if any(one.prompt_tokens != other.prompt_tokens for one, other in pairs):
            sys.exit(f"{name} rendered another prompt than Remask")
        plain = PLAIN if name.startswith(OURS) else name.removesuffix(", speculative")
        same = [one.text == other.text for one, other in _pairs(turns, results[plain])]
        shared = sum(len(commonprefix([one.text, other.text])) for one, other in pairs)  # noqa: RUF071
        cells = {
            "First chunk, s": f"{statistics.mean(a.first_chunk_seconds for a in answers):.2f}",
            "Tokens": str(sum(each.tokens for each in answers)),
            "As its plain text": f"{sum(same)} of {len(same)}" if plain != name else "",
            "As ours": f"the first {shared / sum(len(other.text) for _, other in pairs):.0%}",
        }
        for heading, cell in cells.items():
            columns.setdefault(heading, {})[name] = cell
    return columns


def show(title: str, columns: Mapping[str, Mapping[str, str]]) -> None:
    """A column has a cell for each player that took part in it."""
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for name in dict.fromkeys(name for cells in columns.values() for name in cells):
        row = " | ".join(cells.get(name, "") for cells in columns.values())
        print(f"| {name} | {row} |", flush=True)
