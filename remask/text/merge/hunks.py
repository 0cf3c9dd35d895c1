"""Cuts a snippet into hunks at the markers that stand for unchanged code."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from remask.text.merge.lines import Lines, indent_of
from remask.text.merge.syntax import defined_name

_LONGEST = 200  # characters: no marker is longer
_COMMENT = re.compile(r"\{ ?/\*+|/\*+|//+|#+|<!--|--|;+|%+|\(\*|\{#|\"\"\"|'''|rem\b|\* (?=\.)")
_COMMENT_END = re.compile(r"(?:\*+/ ?\}?|-->|\*\)|#\}|\"\"\"|''')$")
_INLINE = re.compile(r"(.*?\S) +(?:(/\*.*\*/) *(\}[;,)]*)?|((?:#|//) .*))")
_KEPT = re.compile(
    r"\b(?:existing|unchanged|unmodified|untouched|omitted|remaining|remainder|rest|previous|other"
    r"|original|as before|as is|no changes?|(?:stays?|remains?|is|are) (?:the )?same)\b"
)
_PLAIN = re.compile(
    r"(?:(?:the|of|all|any|and|is|are|as|for|in|to|this|your|keep|kept|leave|left|here|goes|above"
    r"|below|same|before|no|changes?|needed|brevity|stays?|remains?|continues?|code|file|body"
    r"|logic|implementation|class(?:es)?|(?:function|method|import|line|content|field|test|route"
    r"|style|handler|helper|definition|component|module|script|prop|rule|setting)s?|markup|config"
    r"|existing|unchanged|unmodified|untouched|omitted|remaining|remainder|rest|previous|other"
    r"|original) )+"
)


class Hunk(Lines):
    def __init__(self, texts: Sequence[str], tab: int, first: bool, last: bool) -> None:
        super().__init__(texts, tab)
        self.first, self.last = first, last  # no marker comes before it, or after it
        self.alone = first and last


def split_hunks(snippet: Sequence[str], file: Lines) -> list[Hunk]:
    runs = split_runs(snippet, file)
    return [
        Hunk(run, file.tab, at == 0, at == len(runs) - 1)
        for at, run in enumerate(runs)
        if any(line.strip() for line in run)
    ]


def split_runs(snippet: Sequence[str], file: Lines) -> list[list[str]]:
    """The lines before, between and after the markers."""
    lines = Lines([part for line in _unfenced(snippet, file) for part in _unfold(line, file)], 4)
    pairs = set(pairwise(["", *(file.keys[at] for at in file.filled), ""]))
    markers = {key for key in lines.places if _reads_as_marker(key)}
    runs: list[list[str]] = [[]]
    for at, text in enumerate(lines.texts):
        if lines.keys[at] in markers and not _is_code(lines, at, file, pairs):
            runs.append([])
        else:
            runs[-1].append(text)
    return runs


def _reads_as_marker(line: str) -> bool:
    if len(line) > _LONGEST:
        return False
    line = line.replace("…", "...").lower()
    opener = _COMMENT.match(line)
    body = _COMMENT_END.sub("", line[opener.end() :] if opener else line).strip(" ()[]<>-=*")
    words = "".join(word + " " for word in re.findall(r"\w+", body))
    kept = bool(_KEPT.search(words))
    if not opener:  # `...rest` and `...other,` are spreads
        spaced = body.startswith("... ") or (body.startswith("...") and body.endswith("..."))
        return line == "..." or (spaced and kept)
    if body.startswith("...") or (kept and body.endswith("...")):
        return True
    says_so = re.match(r"rest of .*(?:unchanged|same|before) $|.* (?:remains?|stays?) unch", words)
    return kept and bool(says_so or (_PLAIN.fullmatch(words) and _is_phrase(words)))


def _is_phrase(words: str) -> bool:
    """`# Other helpers` is a heading, and `# other helpers unchanged` a marker."""
    return bool(
        _KEPT.search(re.sub(r"\b(?:other|original|previous|remaining) (?!code)", "", words))
    )


def _is_code(lines: Lines, at: int, file: Lines, pairs: set[tuple[str, str]]) -> bool:
    """Whether the file has this line beside the same neighbour, or it is a new stub's body."""
    key = lines.keys[at]
    above = next((lines.keys[line] for line in lines.before(at, 1)), "")
    below = next((lines.keys[line] for line in lines.between(at + 1, len(lines), 1)), "")
    if (above and (above, key) in pairs) or (below and (key, below) in pairs):
        return True
    parent = lines.parents[at]
    if key != "..." or parent < 0 or not (name := lines.names[parent]):
        return False
    if name in file.definitions:
        return all(file.keys[file.ends[line] - 1] == key for line in file.definitions[name][:8])
    return lines.ends[parent] == at + 1 and (bool(defined_name(above)) or above.endswith('"""'))


def _unfold(line: str, file: Lines) -> Iterator[str]:
    """Gives a marker that shares a line with code, as in `f() { /* ... */ }`, its own line."""
    key = line.strip()
    suspect = "..." in key and len(key) <= _LONGEST and key not in file.places
    match = _INLINE.fullmatch(key) if suspect and not _reads_as_marker(key) else None
    marker = (match[2] or match[4]) if match else ""
    if match and _reads_as_marker(marker) and (match[3] or _KEPT.search(marker.lower())):
        yield from (indent_of(line) + part for part in (match[1], marker, match[3]) if part)
    else:
        yield line


def _unfenced(snippet: Sequence[str], file: Lines) -> Sequence[str]:
    fenced = len(snippet) > 2 and snippet[0].startswith("```") and snippet[-1].strip() == "```"
    return snippet[1:-1] if fenced and "```" not in file.places else snippet
