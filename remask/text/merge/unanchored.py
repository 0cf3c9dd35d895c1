"""Places a hunk that has no context lines: a new import, definition or statement."""

from bisect import bisect_left

from remask.text.merge.edits import Edit, Placement, fitted
from remask.text.merge.hunks import Hunk
from remask.text.merge.lines import Lines
from remask.text.merge.syntax import is_closer, is_import

_HEADER = 400  # lines at the top of a file in which imports are looked for


def unanchored_placements(
    hunk: Hunk, file: Lines, after: int | None, before: int | None
) -> list[Placement]:
    """Candidate places for the hunk. `after` and `before` are where its neighbours were placed."""
    top = hunk.filled[0]
    if (is_import(hunk.keys[top]) and not hunk.alone) or _only_imports(hunk):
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
    return is_import(hunk.keys[hunk.filled[0]]) and not hunk.definitions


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
        if not file.widths[at] and (is_import(file.keys[at]) or file.keys[at][:8] == "package "):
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
        above = gap if at and file.keys[at - 1] and not is_import(hunk.keys[top]) else ()
        crowded = at < len(file) and file.keys[at] and not is_closer(file.keys[at])
        lines = above + lines + (gap if crowded else ())
    elif at == len(file):
        lines = ("",) * top + lines
    elif at == 0 and file.keys[0] and not is_import(file.keys[0]):
        lines += ("",) * (len(hunk) - 1 - hunk.filled[-1])
    return Placement(0, at, at, (Edit(at, at, lines),))
