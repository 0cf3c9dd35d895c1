"""Pairs a hunk's lines with the file's: first its context, then the changed lines around that."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from math import log2
from typing import NamedTuple

from remask.text.merge import syntax
from remask.text.merge.hunks import Hunk
from remask.text.merge.lines import Lines

Pair = tuple[int, int]  # a line of the hunk, and the line of the file that it stands for
_MARGIN = 2.5  # chains further behind the best than this cannot catch up
_REACH = 12  # lines past the context that are compared


class _Link(NamedTuple):
    score: float
    line: int
    place: int
    shift: int  # the indentation that the first line of the chain lacks
    previous: "_Link | None"


def chains(hunk: Hunk, file: Lines, after: int, beam: int) -> Iterator[tuple[float, list[Pair]]]:
    """Yield the hunk's alignments to the file, best first. Ties go to lines past `after`."""
    new = _new_definitions(hunk, file)
    places = {at: found for at in hunk.filled if at not in new and (found := _find(hunk, at, file))}
    _drop_new_closers(hunk, places)
    seeds = _from(min(places.values(), key=len, default=[]), after, beam)
    links: list[_Link] = []
    for line, found in places.items():
        weight = _weight(hunk, line, places)
        starts = found if len(found) <= beam else _near(found, seeds)
        grown = {at: _start(weight, line, at, file.widths[at] - hunk.widths[line]) for at in starts}
        for link in links:
            nearest = bisect_right(found, link.place)
            for at in found[nearest : nearest + (6 if syntax.is_closer(hunk.keys[line]) else 2)]:
                score = link.score + weight - _gap(hunk, file, link, line, at)
                if at not in grown or score > grown[at].score:
                    grown[at] = _Link(score, line, at, link.shift, link)
        links += grown.values()
        links.sort(key=lambda link: (-round(link.score, 6), link.place < after, link.place))
        del links[beam:]
    for link in links:
        if link.score >= links[0].score - _MARGIN:
            yield link.score, _pairs(link)


def _find(hunk: Hunk, line: int, file: Lines) -> list[int]:
    """The file's lines that equal a hunk's line, or else that define the same name."""
    return file.places.get(hunk.keys[line]) or file.definitions.get(hunk.names[line] or "", [])


def _drop_new_closers(hunk: Hunk, places: dict[int, list[int]]) -> None:
    """Leave unmatched each bracket that closes a wholly new block."""
    known = -1
    for line in list(places):
        if hunk.opener(line) > known:
            del places[line]
        else:
            known = line


def _new_definitions(hunk: Hunk, file: Lines) -> set[int]:
    """The lines of definitions that the file lacks. They can match its lines only by chance."""
    new: set[int] = set()
    for at in hunk.filled:
        name = hunk.names[at]
        if name and name not in file.definitions and at not in new and not _renames(hunk, at, file):
            new.update(range(at, hunk.block_end(at)))
            while at > 0 and hunk.keys[at - 1].startswith("@"):
                at -= 1
                new.add(at)
    return new


def _renames(hunk: Hunk, header: int, file: Lines) -> bool:
    """Whether the body under a new name is that of a definition which the hunk leaves out."""
    body = [hunk.keys[at] for at in hunk.between(header + 1, hunk.ends[header], 40)]
    for at in file.places.get(body[0], [])[:40] if body else []:
        old = file.parents[at]
        if old >= 0 and file.names[old] and file.names[old] not in hunk.definitions:
            known = {file.keys[line] for line in file.between(old + 1, file.ends[old], 60)}
            if sum(key in known for key in body) > 0.8 * len(body):
                return True
    return False


def _weight(hunk: Hunk, line: int, places: dict[int, list[int]]) -> float:
    key = hunk.keys[line]
    if syntax.is_closer(key):
        # A bracket that closes a block of the file has to be one of the file's.
        opener = hunk.opener(line)
        return 1.0 if opener >= 0 and opener not in places else 2.0
    if hunk.names[line]:
        return 3.0
    is_one_word = key.rstrip(":;") == syntax.first_word(key)
    common = is_one_word or (len(key) < 4 and syntax.is_preamble(key))
    return (1.0 if common else 1.5) + 0.5 / len(places[line])


def _start(weight: float, line: int, place: int, shift: int) -> _Link:
    """Start a chain. Too little indentation costs less than too much, since it is commoner."""
    cost = 0.0 if shift == 0 else 0.2 if shift > 0 else 0.3
    return _Link(weight - cost, line, place, shift, None)


def _gap(hunk: Hunk, file: Lines, link: _Link, line: int, place: int) -> float:
    """The cost of what must have changed for this match to follow the last."""
    removed = file.rank[place] - file.rank[link.place] - 1
    added = hunk.rank[line] - hunk.rank[link.line] - 1
    shift = file.widths[place] - hunk.widths[line]
    cost = 0.0 if shift in (link.shift, file.widths[link.place] - hunk.widths[link.line]) else 0.6
    if removed and shift != link.shift and syntax.is_closer(hunk.keys[line]):
        cost += 1  # it would take the bracket of an outer block
    if not removed:
        return cost + (0.2 if added else 0.1 * (place - link.place != line - link.line))
    cost += 0.2 + 0.25 * log2(1 + max(0, removed - added)) + 0.002 * min(removed, 500)
    if file.owners[place] > link.place and hunk.owners[line] <= link.line and removed > 1:
        return cost + 6  # it would join the top of one definition to the bottom of another
    if file.parents[place] > link.place and hunk.parents[line] <= link.line and removed > 1:
        return cost + 0.4
    return cost


def _from(places: list[int], after: int, most: int) -> list[int]:
    at = bisect_left(places, after)
    return (places[at : at + most] + places[max(0, at - most) : at][::-1])[:most]


def _near(places: list[int], seeds: list[int]) -> list[int]:
    return [places[max(0, bisect_right(places, seed) - 1)] for seed in seeds]


def _pairs(last: _Link) -> list[Pair]:
    pairs = []
    link: _Link | None = last
    while link:
        pairs.append((link.line, link.place))
        link = link.previous
    return pairs[::-1]


def with_changed_ends(hunk: Hunk, file: Lines, pairs: list[Pair]) -> list[Pair]:
    """Adds the pairs of changed lines above and below the context."""
    line, place = pairs[0]
    head = _edited(hunk, file, pairs[0], hunk.before(line, _REACH), file.before(place, _REACH))
    line, place = pairs[-1]
    lines = hunk.between(line + 1, len(hunk), _REACH)
    places = file.between(place + 1, len(file), _REACH)
    return head[::-1] + pairs + _edited(hunk, file, pairs[-1], lines, places)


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
