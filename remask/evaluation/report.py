"""Scores with their intervals, as a table and as a plot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from remask.evaluation.problems import Body

_Z = 1.96  # for 95%
_COLUMNS = ["Task", "Setting", "Right", "Accuracy", "95% interval"]
_COLUMNS += ["Median s", "Tokens/s", "Tokens a pass"]


def wilson(right: int, count: int) -> tuple[float, float]:
    middle, scale = right + _Z**2 / 2, count + _Z**2
    reach = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return max((middle - reach) / scale, 0), min((middle + reach) / scale, 1)


@dataclass(frozen=True)
class Result:
    task: str
    model: str
    setting: Body
    right: int
    count: int
    accuracy: float
    interval: tuple[float, float]
    median_seconds: float | None
    tokens_per_second: float | None  # of one request, its prompt's time included
    tokens_per_pass: float | None
    refusals: list[str]

    @property
    def label(self) -> str:
        words = (f"{v} steps" if k == "steps_per_block" else v for k, v in self.setting.items())
        return " ".join(map(str, words)) or "default"


def table(results: Sequence[Result]) -> str:
    def shown(value: float | None, digits: int) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    rows = [_COLUMNS]
    for r in results:
        low, high = r.interval
        score = [f"{r.right}/{r.count}", f"{r.accuracy:.1%}", f"{low:.1%} to {high:.1%}"]
        speed = map(shown, (r.median_seconds, r.tokens_per_second, r.tokens_per_pass), (2, 0, 2))
        rows.append([r.task, r.label, *score, *speed])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def plot(results: Sequence[Result], path: Path) -> None:
    """A row for each task: accuracy against latency, and against tokens a pass.

    A line joins the settings of one strategy.
    """
    from matplotlib.figure import Figure  # only the `eval` extra installs it

    tasks = list(dict.fromkeys(result.task for result in results))
    labels = list(dict.fromkeys(result.label for result in results))
    figure = Figure(figsize=(10, 0.6 + 2.8 * len(tasks)), layout="constrained")
    figure.suptitle(f"{results[0].model}: accuracy, with its 95% interval")
    marks = {}
    for task, pair in zip(tasks, figure.subplots(len(tasks), 2, squeeze=False), strict=True):
        for axes, field in zip(pair, ("median_seconds", "tokens_per_pass"), strict=True):
            shown = [r for r in results if r.task == task and getattr(r, field) is not None]
            for _, curve in groupby(shown, lambda r: r.setting.get("strategy")):
                points = sorted((getattr(r, field), 100 * r.accuracy) for r in curve)
                axes.plot(*zip(*points, strict=True), color="grey", linewidth=1)
            for r in shown:
                spread = [[100 * abs(end - r.accuracy)] for end in r.interval]
                style = {"fmt": "osD^vP"[labels.index(r.label) % 6], "capsize": 3}
                style["color"] = f"C{labels.index(r.label)}"
                marks[r.label] = axes.errorbar(getattr(r, field), 100 * r.accuracy, spread, **style)
            axes.set(xlabel=field.replace("_", " "), ylabel=f"{task}, % right", ylim=(0, None))
            axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
            axes.grid(alpha=0.3)
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=min(len(labels), 5))
    figure.savefig(path, dpi=100)
