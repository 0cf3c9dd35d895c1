"""Decides whether the lines outside a hunk's context replace lines of the file or join them."""

from collections.abc import Sequence

from remask.text.merge import syntax
from remask.text.merge.align import Pair
from remask.text.merge.hunks import Hunk
from remask.text.merge.lines import Lines

_REACH = 12  # lines past the context that are compared


def with_head(hunk: Hunk, file: Lines, pairs: list[Pair]) -> list[Pair]:
    """Adds the pairs of changed lines above the first line of context."""
    line, place = pairs[0]
    lines, places = hunk.before(line, _REACH), file.before(place, _REACH)
    return _edited(hunk, file, pairs[0], lines, places)[::-1] + pairs


def with_tail(hunk: Hunk, file: Lines, pairs: list[Pair]) -> list[Pair]:
    line, place = pairs[-1]
    lines = hunk.between(line + 1, len(hunk), _REACH)
    places = file.between(place + 1, len(file), _REACH)
    return pairs + _edited(hunk, file, pairs[-1], lines, places)


def rewritten_to(hunk: Hunk, file: Lines, paired: dict[int, int], line: int) -> int | None:
    """Where the old body ends, if the hunk gives all of the definition that `line` is in."""
    place = paired[line]
    header = line if hunk.names[line] else hunk.owners[line]
    old = paired.get(header)
    if old is None or place >= file.ends[old] or hunk.ends[header] == header + 1:
        return None
    final, old_final = hunk.ends[header] - 1, file.ends[old] - 1
    if hunk.owners[final] != header or file.owners[old_final] != old:
        return None  # a class, which is seldom given whole
    returns = hunk.parents[final] == header and syntax.leaves(hunk.keys[final])
    unmarked = hunk.alone and final > line and not syntax.leaves(file.keys[old_final])
    return file.ends[old] if returns or unmarked else None


def _edited(
    hunk: Hunk, file: Lines, anchor: Pair, lines: Sequence[int], places: Sequence[int]
) -> list[Pair]:
    """Pair changed lines outward from the context, up to a file line that nothing resembles."""
    pairs: list[Pair] = []
    for place in places:
        scores = [(_edit_score(hunk, file, anchor, line, place), line) for line in lines]
        score, line = max(scores, key=lambda scored: scored[0], default=(0, 0))
        if not score:
            break
        pairs.append((line, place))
        lines = lines[lines.index(line) + 1 :]
    return pairs


def _edit_score(hunk: Hunk, file: Lines, anchor: Pair, line: int, place: int) -> float:
    """Above zero if the hunk's line is a new version of the file's."""
    new, old = hunk.keys[line], file.keys[place]
    if file.widths[place] - hunk.widths[line] != file.widths[anchor[1]] - hunk.widths[anchor[0]]:
        return 0
    if _is_new_block(hunk, file, anchor[0], line):
        return 0
    alike = syntax.likeness(new, old)
    if alike == 1 or syntax.same_subject(new, old):
        return 1 + alike
    if hunk.names[line] or file.names[place]:
        holds = hunk.names[line] and file.names[place] and line < anchor[0] < hunk.ends[line]
        return 1 + alike if holds else 0
    if syntax.opens_block(new) and syntax.opens_block(old):
        shares_body = line == hunk.filled[-1] or line < anchor[0] < hunk.ends[line]
        level = hunk.widths[line] == file.widths[place] > 0  # so it cannot be wrapping the body
        if shares_body and (level or syntax.first_word(new) == syntax.first_word(old)):
            return 1 + alike
        if not _same_body(hunk, file, line, place):
            return 0
    if syntax.is_import(new):
        return alike if syntax.tokens(old) < syntax.tokens(new) else 0
    # In a run of lines that are all alike, one more of the kind is an addition.
    sibling = syntax.likeness(new, hunk.keys[anchor[0]])
    return alike if alike >= 0.6 and alike > sibling + 0.1 else 0


def _same_body(hunk: Hunk, file: Lines, line: int, place: int) -> bool:
    ours, theirs = hunk.between(line + 1, len(hunk), 1), file.between(place + 1, len(file), 1)
    pairs = zip(ours, theirs, strict=False)
    return all(syntax.likeness(hunk.keys[a], file.keys[b]) >= 0.6 for a, b in pairs)


def _is_new_block(hunk: Hunk, file: Lines, anchor: int, line: int) -> bool:
    """Whether the line is part of a new definition that lies wholly outside the context."""
    below = hunk.between(line + 1, len(hunk), 1) if hunk.keys[line].startswith("@") else []
    for header in (line, hunk.owners[line], *below):
        name = hunk.names[header] if header >= 0 else None
        if name and name not in file.definitions and not header <= anchor < hunk.ends[header]:
            return True
    return False
