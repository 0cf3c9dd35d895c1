"""Text as lines, with the structure that indentation gives them."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from remask.text.merge.syntax import defined_name, is_closer

BOM = "\ufeff"


def split_lines(text: str) -> tuple[list[str], list[str]]:
    """The lines and their endings. Unlike `splitlines`, a form feed or U+2028 ends no line."""
    parts = re.split(r"(\r?\n)" if "\n" in text else r"(\r)", text)
    lines, endings = parts[::2], parts[1::2]
    return (lines, [*endings, ""]) if lines[-1] else (lines[:-1], endings)


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def tab_width(*texts: Sequence[str]) -> int:
    """A tab's width in spaces: the usual indent step of the first text that uses spaces."""
    for lines in texts:
        if sum(line[:1] == "\t" for line in lines) > sum(line[:1] == " " for line in lines):
            continue
        code = (line for line in lines if line.strip()[:1] not in ("", "*"))
        widths = (len(indent_of(line)) for line in code if not line.startswith("\t"))
        steps = Counter(abs(b - a) for a, b in pairwise(widths) if abs(b - a) in (2, 3, 4))
        if steps:
            return min(step for step in steps if 3 * steps[step] >= max(steps.values()))
    return 4


class Lines:
    def __init__(self, texts: Sequence[str], tab: int) -> None:
        self.texts, self.tab = texts, tab
        self.keys = [text.strip() for text in texts]
        self.widths = [len(indent_of(text).expandtabs(tab)) for text in texts]
        self.filled = [at for at, key in enumerate(self.keys) if key]
        self.rank = [0, *accumulate(map(bool, self.keys))]  # filled lines before each line
        self.places: dict[str, list[int]] = {}
        for at in self.filled:
            self.places.setdefault(self.keys[at], []).append(at)
        names = {key: defined_name(key) for key in self.places}
        self.names = [names.get(key) for key in self.keys]
        self.definitions: dict[str, list[int]] = {}
        self.parents = [-1] * len(texts)  # the line that each is indented under
        self.owners = [-1] * len(texts)  # the innermost definition that each is inside
        self.ends = list(range(1, len(texts) + 1))  # just past all that is indented under each
        self._nest()

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def uses_tabs(self) -> bool | None:
        """Whether tabs indent most lines, or None if nothing is indented."""
        starts = Counter(self.texts[at][0] for at in self.filled if self.keys[at][0] != "*")
        return starts["\t"] > starts[" "] if starts["\t"] or starts[" "] else None

    @cached_property
    def outermost(self) -> list[int]:
        """The definitions at the margin that hold other definitions: classes, mostly."""
        inner = (self.parents[at] for at in self.filled if self.names[at])
        return [at for at in dict.fromkeys(inner) if at >= 0 and not self.widths[at]]

    @cached_property
    def spacing(self) -> int:
        """The usual number of blank lines above a definition at the margin, or 0."""
        pairs = pairwise(self.filled)
        gaps = Counter(b - a - 1 for a, b in pairs if self.names[b] and not self.widths[b])
        return max((gap for gap in gaps if gap), key=gaps.__getitem__, default=0)

    def between(self, start: int, end: int, most: int | None = None) -> list[int]:
        """The filled lines of a range, or the first few."""
        first, last = self.rank[start], self.rank[end]
        return self.filled[first : last if most is None else min(last, first + most)]

    def before(self, at: int, most: int) -> list[int]:
        """The filled lines above a line, nearest first."""
        return self.filled[max(0, self.rank[at] - most) : self.rank[at]][::-1]

    def block_end(self, at: int) -> int:
        """Just past the block that a line opens, with its closing bracket."""
        end = self.ends[at]
        for after in self.between(end, len(self), 1):
            if is_closer(self.keys[after]) and self.widths[after] == self.widths[at]:
                return self.ends[after]
        return end

    def opener(self, at: int) -> int:
        """The line whose block this one closes, or -1."""
        line = next(iter(self.before(at, 1)), -1) if is_closer(self.keys[at]) else -1
        while line >= 0 and self.widths[line] > self.widths[at]:
            line = self.parents[line]
        return line

    def _nest(self) -> None:
        stack: list[int] = []
        for at in self.filled:
            # The `):` or `{` of a header that takes several lines does not end the header.
            key = self.keys[at]
            goes_on = key == "{" or (key[0] == ")" and key[-1] in ":{")
            while stack and self.widths[stack[-1]] >= self.widths[at] + goes_on:
                stack.pop()
            if stack:
                parent = self.parents[at] = stack[-1]
                self.owners[at] = parent if self.names[parent] else self.owners[parent]
            if name := self.names[at]:
                self.definitions.setdefault(name, []).append(at)
            if not goes_on:
                stack.append(at)
        for at in reversed(self.filled):
            if (parent := self.parents[at]) >= 0:
                self.ends[parent] = max(self.ends[parent], self.ends[at])
