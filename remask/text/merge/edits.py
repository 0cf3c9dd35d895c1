"""Turns a hunk whose lines are paired with the file's into changes to the file."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from remask.text.merge.align import Pair, rewritten_to
from remask.text.merge.hunks import Hunk
from remask.text.merge.lines import Lines, indent_of
from remask.text.merge.syntax import is_import, opens_block


class Edit(NamedTuple):
    start: int
    end: int
    lines: tuple[str, ...]


class Placement(NamedTuple):
    score: float
    start: int  # the lines of the file that the hunk covers, context included
    end: int
    edits: tuple[Edit, ...]


def fitted(hunk: Hunk, file: Lines, start: int, end: int, shift: int) -> tuple[str, ...]:
    """Lines of the hunk, moved `shift` columns and indented the way the file is."""
    tabs = hunk.uses_tabs if file.uses_tabs is None else file.uses_tabs

    def fit(at: int) -> str:
        text, width = hunk.texts[at], max(0, hunk.widths[at] + shift)
        if not hunk.keys[at] or (not shift and text.startswith("\t") == bool(tabs)):
            return text
        indent = "\t" * (width // file.tab) + " " * (width % file.tab) if tabs else " " * width
        return indent + text[len(indent_of(text)) :]

    return tuple(map(fit, range(start, end)))


def edits_for(hunk: Hunk, file: Lines, pairs: list[Pair]) -> tuple[Edit, ...]:
    shift, paired = _shift(hunk, file, pairs), dict(pairs)
    edits = [*_head(hunk, file, pairs[0], shift)]
    for line, place in pairs:
        if hunk.keys[line] != file.keys[place]:
            edits.append(Edit(place, place + 1, fitted(hunk, file, line, line + 1, shift)))
        elif hunk.widths[line] + shift != file.widths[place]:
            indent = indent_of(fitted(hunk, file, line, line + 1, shift)[0])
            edits.append(Edit(place, place + 1, (indent + file.texts[place].lstrip(" \t"),)))
    partial = hunk.alone and 2 * len(pairs) <= len(file.filled)
    for (line, place), (next_line, next_place) in pairwise(pairs):
        if next_line - line == next_place - place == 1:
            continue
        if _skips_definitions(hunk, file, (line, place), (next_line, next_place), partial):
            edits += _tail(hunk, file, paired, line, next_line, shift)
        else:
            lines = fitted(hunk, file, line + 1, next_line, shift)
            edits.append(Edit(place + 1, next_place, lines))
    edits += _tail(hunk, file, paired, pairs[-1][0], len(hunk), shift)
    trimmed = (_trim(edit, file) for edit in edits)
    return tuple(sorted(edit for edit in trimmed if edit.lines or edit.start < edit.end))


def _shift(hunk: Hunk, file: Lines, pairs: list[Pair]) -> int:
    """The indentation that the hunk lacks, judged by context that the change did not move."""
    shifts = [file.widths[place] - hunk.widths[line] for line, place in pairs]
    if 0 in shifts and all(hunk.widths[at] for at in hunk.filled):
        return 0
    line, place = pairs[0]
    wrapper = hunk.parents[line]
    if wrapper < 0 or not opens_block(hunk.keys[wrapper]):
        return shifts[0]
    while hunk.parents[wrapper] >= 0:
        wrapper = hunk.parents[wrapper]
    outside = (s for (at, _), s in zip(pairs, shifts, strict=True) if at >= hunk.ends[wrapper])
    return next(outside, file.widths[place] - hunk.widths[wrapper])


def _skips_definitions(hunk: Hunk, file: Lines, above: Pair, below: Pair, partial: bool) -> bool:
    """Whether a marker was forgotten between whole definitions, or under a class's first line."""
    if not (hunk.names[below[0]] or hunk.keys[below[0]].startswith("@")):
        return False
    top = hunk.filled[0]
    under_class = above[0] == top == hunk.parents[below[0]] and hunk.names[top]
    whole = partial and (hunk.names[top] or is_import(hunk.keys[top]) or hunk.keys[top][0] == "@")
    return bool(under_class or whole) and any(file.names[above[1] + 1 : below[1]])


def _head(hunk: Hunk, file: Lines, first: Pair, shift: int) -> Iterator[Edit]:
    line, place = first
    if not (new := hunk.between(0, line)):
        return
    lines = fitted(hunk, file, new[0], line, shift)
    above = next(iter(file.before(place, 1)), -1)
    shared = min(line - new[-1], place - above) - 1  # blank lines that both have
    apart = new[0] or any(hunk.names[at] for at in new)
    yield Edit(place - (0 if apart else shared), place, lines)


def _tail(
    hunk: Hunk, file: Lines, paired: dict[int, int], line: int, end: int, shift: int
) -> Iterator[Edit]:
    place, new = paired[line], hunk.between(line + 1, end)
    lines = fitted(hunk, file, line + 1, new[-1] + 1, shift) if new else ()
    if old_end := rewritten_to(hunk, file, paired, line):
        yield Edit(place + 1, old_end, lines)
    if old_end or not new:
        return
    defines = any(hunk.names[at] for at in new)
    start = place + 1
    while defines and place >= 0 and file.widths[place] >= hunk.widths[new[0]] + shift:
        if hunk.parents[new[0]] == line:
            break
        start = max(start, file.block_end(place))  # a definition never cuts a block in two
        place = file.parents[place]
    below = next(iter(file.between(start, len(file), 1)), len(file))
    shared = min(new[0] - line - 1, below - start)
    apart = defines or new[-1] + 1 < end
    yield Edit(start, start + (0 if apart else shared), lines)


def _trim(edit: Edit, file: Lines) -> Edit:
    """Leaves alone the lines at either end that differ only in trailing space."""
    start, end, lines = edit
    low, high = 0, len(lines)
    for form in (str, str.rstrip):  # exact matches first, so that blank lines pair with their own
        while start < end and low < high and form(file.texts[start]) == form(lines[low]):
            start, low = start + 1, low + 1
        while start < end and low < high and form(file.texts[end - 1]) == form(lines[high - 1]):
            end, high = end - 1, high - 1
    return Edit(start, end, lines[low:high])
