"""Places every hunk of a snippet, and writes the file that results."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from remask.text.merge.edits import Edit, Placement
from remask.text.merge.hunks import Hunk, split_hunks, split_runs
from remask.text.merge.lines import BOM, Lines, split_lines, tab_width
from remask.text.merge.place import best_places, placements, unanchored_placements

_DOUBTS, _OPTIONS = 8, 5
_WORK = 12_000  # partial alignments to keep, shared between the snippet's lines


class Doubt(NamedTuple):
    hunk: str
    options: list[str]  # likeliest first: for each, an excerpt of the file as it would read


class Merge:
    def __init__(
        self,
        file: Lines,
        endings: Sequence[str],
        bom: str,
        placed: Sequence[tuple[Hunk, list[Placement]]],
    ) -> None:
        self._file, self._endings, self._bom = file, endings, bom
        self._options = [places[:_OPTIONS] for _, places in placed]
        outcomes = ({place.edits for place in places} for places in self._options)
        self._open = [at for at, edits in enumerate(outcomes) if len(edits) > 1][:_DOUBTS]
        self.doubts = [
            Doubt("\n".join(placed[at][0].texts), [_excerpt(file, p) for p in self._options[at]])
            for at in self._open
        ]

    def render(self, picks: Sequence[int] = ()) -> str:
        """`picks[i]` indexes `doubts[i].options`. One that is missing or out of range means 0."""
        picked = dict(zip(self._open, picks, strict=False))
        edits: list[Edit] = []
        for at, places in enumerate(self._options):
            pick = picked.get(at, 0)
            edits += places[pick if 0 <= pick < len(places) else 0].edits
        return self._bom + self._write(sorted(dict.fromkeys(edits), key=lambda edit: edit[:2]))

    def _write(self, edits: list[Edit]) -> str:
        counts = Counter(filter(None, self._endings))
        ending = max(counts, key=counts.__getitem__, default="\n")
        old = list(zip(self._file.texts, (one or ending for one in self._endings), strict=True))
        lines: list[tuple[str, str]] = []
        done = 0
        for edit in edits:
            lines += old[done : edit.start]
            lines += ((text, ending) for text in edit.lines)
            done = max(done, edit.end)
        lines += old[done:]
        if lines and self._endings and not self._endings[-1]:
            lines[-1] = (lines[-1][0], "")
        return "".join(text + end for text, end in lines)


def plan_merge(original: str, snippet: str) -> Merge:
    bom = BOM if original.startswith(BOM) else ""
    texts, endings = split_lines(original.removeprefix(BOM))
    update, update_endings = split_lines(snippet.removeprefix(BOM))
    file = Lines(texts, tab_width(texts, update))
    if not file.filled and any(line.strip() for line in update):
        kept = [line for run in split_runs(update, file) for line in run]
        endings = [update_endings[0] or "\n"] * (len(kept) - 1) + update_endings[-1:]
        return Merge(Lines(kept, file.tab), endings[: len(kept)], bom, [])
    hunks = split_hunks(update, file)
    return Merge(file, endings, bom, list(zip(hunks, _settle(hunks, file), strict=True)))


def _settle(hunks: list[Hunk], file: Lines) -> list[list[Placement]]:
    beam = max(2, min(256, _WORK // max(1, sum(len(hunk.filled) for hunk in hunks))))
    anchored: dict[int, list[Placement]] = {}
    end = 0
    for at, hunk in enumerate(hunks):
        if found := placements(hunk, file, end, beam):
            anchored[at], end = found, found[0].end
    anchored = dict(zip(anchored, best_places(list(anchored.values()), file), strict=True))
    starts = [places[0].start for places in reversed(anchored.values())]
    settled = []
    after = None
    for at, hunk in enumerate(hunks):
        if at in anchored:
            starts.pop()
            after = anchored[at][0].end
        before = starts[-1] if starts else None
        settled.append(anchored.get(at) or unanchored_placements(hunk, file, after, before))
    return settled


def _excerpt(file: Lines, place: Placement) -> str:
    """The first change with the lines around it, under the definitions that it is in."""
    start, end, new = place.edits[0] if place.edits else Edit(place.start, place.start, ())
    top = max(0, start - 4)
    headers: list[str] = []
    owner = next((file.owners[at] for at in file.between(top, len(file), 1)), -1)
    while owner >= 0 and len(headers) < 2:
        headers.insert(0, file.texts[owner])
        owner = file.owners[owner]
    shown = new if len(new) <= 5 else (*new[:2], "...", *new[-2:])
    lines = [*headers, *["..."][: len(headers)], *file.texts[top:start], *shown]
    return "\n".join(line[:200] for line in [*lines, *file.texts[end : end + 3]])
