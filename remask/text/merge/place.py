"""Finds where each hunk may go in the file, and picks the places that agree in order."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import islice, pairwise

from remask.text.merge import syntax
from remask.text.merge.align import Pair, chains, with_changed_ends
from remask.text.merge.edits import Edit, Placement, edits_for, fitted
from remask.text.merge.hunks import Hunk
from remask.text.merge.lines import Lines

_MOST = 16  # places kept for a hunk

_TIE = 0.01
_Fit = Callable[[Placement, Placement], float]
_HEADER = 400  # lines at the top of a file in which imports are looked for


def placements(hunk: Hunk, file: Lines, after: int, beam: int) -> list[Placement]:
    """The places where a hunk's context fits, best first. `beam` bounds the work for each line."""
    found = list(islice(chains(hunk, file, after, beam), 1 + beam // 4))
    found = found or [(0, [pair]) for pair in _lookalikes(hunk, file, 20 * beam)]
    placed = [_place(hunk, file, score, pairs) for score, pairs in found]
    placed.sort(key=lambda one: (-round(one.score, 6), one.start < after, one.start))
    distinct: dict[tuple[Edit, ...] | int, Placement] = {}
    for one in placed:
        rival = any(one.start < o.end and o.start < one.end for o in distinct.values())
        # Of readings of one place only the best counts, or hunk order would pick a worse one.
        if len(distinct) < _MOST and not (rival and one.score < placed[0].score - 0.01):
            distinct.setdefault(one.edits or one.start, one)
    return list(distinct.values())


def _place(hunk: Hunk, file: Lines, score: float, context: list[Pair]) -> Placement:
    pairs = _balanced(hunk, file, with_changed_ends(hunk, file, context))
    score -= max(0, len(context) - len(pairs))
    edits = edits_for(hunk, file, pairs)
    changed = [(line, place) for line, place in pairs if hunk.keys[line] != file.keys[place]]
    for (line, place), (next_line, next_place) in pairwise(pairs):
        if next_line - line > 1 and next_place - place > 1:
            changed.append((line + 1, place + 1))
    score += sum(syntax.likeness(hunk.keys[line], file.keys[place]) for line, place in changed[:8])
    if not edits and len(pairs) > 1 and not hunk.definitions:
        score -= 0.7  # it was sent to change something, and this is a twin that needs no change
    start, end = pairs[0][1], pairs[-1][1] + 1
    score += 0.05 * (hunk.first and not file.rank[start])
    score += 0.05 * (hunk.last and file.rank[end] == len(file.filled))
    return Placement(score, start, end, edits)


def _balanced(hunk: Hunk, file: Lines, pairs: list[Pair]) -> list[Pair]:
    """Leaves a block of the file its closing bracket when a new block has claimed it."""
    lines, places = (set(side) for side in zip(*pairs, strict=True))

    def claimed(line: int, place: int) -> bool:
        ours = hunk.opener(line)
        if ours < 0 or ours in lines:
            return False
        theirs = file.opener(place)
        return theirs in places or theirs < pairs[0][1]

    return [pair for pair in pairs if not claimed(*pair)] or pairs


def _lookalikes(hunk: Hunk, file: Lines, budget: int) -> list[Pair]:
    """The lines that the first of a hunk may be a new version of."""
    line = hunk.filled[0]
    new = hunk.keys[line]
    if hunk.definitions or new.startswith("import "):
        return []
    word = max(sorted(syntax.tokens(new)), key=len, default="")
    words = (word, syntax.first_word(new) or word)
    keys = [key for key in islice(file.places, 10 * budget) if words[0] in key or words[1] in key]
    scored = []
    for key in keys[:budget]:
        alike = syntax.likeness(new, key)
        same = syntax.same_subject(new, key) and (alike >= 0.5 or not syntax.leaves(new))
        if same or (alike >= 0.75 and not syntax.is_import(new)):
            scored.append((alike, key))
    places = (at for _, key in sorted(scored, reverse=True)[:4] for at in file.places[key][:4])
    return [(line, at) for at in places if hunk.widths[line] in (0, file.widths[at])]


def best_places(options: Sequence[list[Placement]], file: Lines) -> list[list[Placement]]:
    """For each hunk, its place in the best reading of the snippet, then any that tie with it."""
    ahead = _totals(options, lambda a, b: _fit(a, b, file))
    behind = _totals(options[::-1], lambda a, b: _fit(b, a, file))[::-1]
    chosen: list[list[Placement]] = []
    for places, forward, backward in zip(options, ahead, behind, strict=True):
        totals = [a + b - one.score for one, a, b in zip(places, forward, backward, strict=True)]
        best = max(totals) - _TIE
        tied = [at for at, total in enumerate(totals) if total >= best]
        if chosen:  # the first choices must also go with each other
            tied.sort(
                key=lambda at: -round(backward[at] + _fit(chosen[-1][0], places[at], file), 6)
            )
        chosen.append([places[at] for at in tied])
    return chosen


def _totals(options: Sequence[list[Placement]], fit: _Fit) -> list[list[float]]:
    """For each place, the best score of the hunks up to its own, given that it is taken."""
    totals = [[one.score for one in places] for places in options[:1]]
    for earlier, places in pairwise(options):
        scored = list(zip(earlier, totals[-1], strict=True))
        totals.append([b.score + max(total + fit(a, b) for a, total in scored) for b in places])
    return totals


def _fit(a: Placement, b: Placement, file: Lines) -> float:
    if b.start >= a.end:
        # A hunk that shows a definition's first line says where the next one is.
        opened = a.start <= file.owners[b.start] < a.end
        return 0.3 * opened + 0.3 * (b.start < file.block_end(a.end - 1))
    if b.end <= a.start:
        return -1.0
    if a.edits and b.edits and a.edits[-1].end <= b.edits[0].start and a.edits[-1] != b.edits[0]:
        return -0.1  # they only share context
    return -3.0


def unanchored_placements(
    hunk: Hunk, file: Lines, after: int | None, before: int | None
) -> list[Placement]:
    """Places for a hunk without context lines. Its neighbours went to `after` and `before`."""
    top = hunk.filled[0]
    if (syntax.is_import(hunk.keys[top]) and not hunk.alone) or _only_imports(hunk):
        places = [_after_imports(file)]
    elif hunk.first and not hunk.last:
        places = [_after_imports(file) if hunk.definitions else _top(file)]
    elif hunk.last and not hunk.first and not hunk.widths[top]:
        places = [_bottom(file) if hunk.definitions else len(file)]
    elif hunk.definitions:
        places = _beside_definitions(hunk, file, after, before)
    else:
        places = [
            at for at in (after, before, _bottom(file), _after_imports(file)) if at is not None
        ]
    found = [_insert(hunk, file, at) for at in dict.fromkeys(places)]
    if hunk.alone and _may_be_whole_file(hunk, file):
        found.append(Placement(0, 0, len(file), (Edit(0, len(file), tuple(hunk.texts)),)))
    return found


def _only_imports(hunk: Hunk) -> bool:
    return syntax.is_import(hunk.keys[hunk.filled[0]]) and not hunk.definitions


def _may_be_whole_file(hunk: Hunk, file: Lines) -> bool:
    one_definition = hunk.definitions and hunk.block_end(hunk.filled[0]) > hunk.filled[-1]
    return not (one_definition or _only_imports(hunk)) and 2 * len(hunk.filled) > len(file.filled)


def _beside_definitions(
    hunk: Hunk, file: Lines, after: int | None, before: int | None
) -> list[int]:
    width = hunk.widths[hunk.filled[0]]
    if after:
        at = next(iter(file.before(after, 1)), 0)
        while file.parents[at] >= 0 and file.widths[at] > width:
            at = file.parents[at]
        return [max(after, file.block_end(at))]
    ends = [file.ends[at] for at in file.outermost] if width else []
    if before is not None and not ends:
        return [min(before, _after_imports(file))]
    if before is not None:
        return ends[bisect_left(ends, before) :][:1] or ends[-1:]
    return ends[::-1][:5] or [_bottom(file)]


def _top(file: Lines) -> int:
    """The first line after any shebang and docstring."""
    at = int(file.keys[0].startswith("#!"))
    for line in file.between(at, len(file), 1):
        quote = file.keys[line][:3]
        if quote in ('"""', "'''"):
            if file.keys[line].count(quote) > 1:
                return line + 1
            rest = file.between(line + 1, len(file), _HEADER)
            return next((end + 1 for end in rest if quote in file.keys[end]), at)
    return at


def _after_imports(file: Lines) -> int:
    end = _top(file)
    for at in file.between(end, len(file), _HEADER):
        if file.names[at]:
            break
        key = file.keys[at]
        if not file.widths[at] and (syntax.is_import(key) or key.startswith("package ")):
            end = file.block_end(at)
    return end


def _bottom(file: Lines) -> int:
    """The line after the last code, but before a script's entry point, which may use new code."""
    main = file.places.get('if __name__ == "__main__":') or file.places.get(
        "if __name__ == '__main__':", [len(file)]
    )
    return next(iter(file.before(main[-1], 1)), -1) + 1


def _insert(hunk: Hunk, file: Lines, at: int) -> Placement:
    top = hunk.filled[0]
    lines = fitted(hunk, file, top, hunk.filled[-1] + 1, 0)
    if hunk.definitions:
        python = any(hunk.keys[found[0]].endswith(":") for found in hunk.definitions.values())
        gap = ("",) * (file.spacing or 1 + python) if not hunk.widths[top] else ("",)
        above = gap if at and file.keys[at - 1] and not syntax.is_import(hunk.keys[top]) else ()
        crowded = at < len(file) and file.keys[at] and not syntax.is_closer(file.keys[at])
        lines = above + lines + (gap if crowded else ())
    elif at == len(file):
        lines = ("",) * top + lines
    elif at == 0 and file.keys[0] and not syntax.is_import(file.keys[0]):
        lines += ("",) * (len(hunk) - 1 - hunk.filled[-1])
    return Placement(0, at, at, (Edit(at, at, lines),))
