"""The rows that every kind of input file is read into, and how a table becomes rows."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

_SAMPLE_ROWS = 100


class Cell(NamedTuple):
    text: str
    value: Any = None  # of a workbook's cell that holds a number, a date or a boolean
    number_format: str = "General"


Record = tuple[int, Sequence[Cell]]  # with the number of its first line


class Header(NamedTuple):
    titles: Sequence[str]  # as the file spells them
    separator: str


class Row(NamedTuple):
    line: int
    value: Any  # in a table: the text of each cell that has any, by `column_name`
    fault: str | None = None  # why it can't be read; `value` is then its text
    header: Header | None = None
    cells: Sequence[Cell] = ()

    @property
    def is_from_table(self) -> bool:
        return self.header is not None


class LineError(Exception):
    """Its arguments are a line's number, and what is wrong there."""


def column_name(title: str) -> str:
    """`Max Tokens` and `max-tokens` both name `max_tokens`."""
    return "_".join(title.lower().replace("-", " ").split())


def table_rows(records: Iterable[Record], wanted: Collection[str], separator: str) -> list[Row]:
    """The first row that isn't empty is the header. It must name one of the `wanted` columns."""
    filled = (record for record in records if any(cell.text.strip() for cell in record[1]))
    if (first := next(filled, None)) is None:
        return []
    header = Header([cell.text for cell in first[1]], separator)
    names = list(map(column_name, header.titles))
    if not names_any(header.titles, wanted):
        found = ", ".join(filter(None, header.titles))
        raise LineError(
            first[0],
            f"a table's first row must be its header, with a column named {next(iter(wanted))}, "
            f"but it has {found!r:.200}. Delete any rows above the header, rename a column, "
            "or name one in `remask batch --template`",
        )
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise LineError(first[0], f"two columns are named {twice}")
    rows = []
    for line, cells in filled:
        texts, fault = [cell.text for cell in cells], None
        if "".join(texts[len(names) :]).strip():
            fault = "more cells than columns: put quotes around a text that has the separator"
        elif list(map(column_name, texts)) == names:
            fault = "the header is repeated here: delete this row"
        fields = {name: text for name, text in zip(names, texts, strict=False) if text}
        rows.append(Row(line, separator.join(texts) if fault else fields, fault, header, cells))
    return rows


def names_any(titles: Iterable[str], wanted: Collection[str]) -> bool:
    return any(column_name(title) in wanted for title in titles)


def delimited_rows(text: str, suffix: str, wanted: Collection[str]) -> list[Row] | None:
    """The rows of CSV or TSV. None for plain text, which a .csv or .tsv file never is."""
    csv.field_size_limit(2**31 - 1)
    lines = list(io.StringIO(text))
    samples = {each: _sample(lines, each) for each in (",;\t|" if suffix == ".csv" else "\t,;|")}
    separators = list(samples)
    if suffix not in (".csv", ".tsv"):
        separators = [each for each in samples if _is_table(samples[each], each, wanted)]
    if not separators:
        return None
    headers = {each: samples[each][0] if samples[each] else [] for each in separators}
    best = max(headers, key=lambda each: (names_any(headers[each], wanted), len(headers[each])))
    is_padded = any(f"{best} " in line for line in islice(filter(str.strip, lines), 1))
    return table_rows(_records(lines, best, is_padded), wanted, best)


def _sample(lines: list[str], separator: str) -> list[list[str]]:
    reader = csv.reader(lines, delimiter=separator)
    return list(islice((cells for cells in reader if "".join(cells).strip()), _SAMPLE_ROWS))


def _is_table(sample: list[list[str]], separator: str, wanted: Collection[str]) -> bool:
    """Tells a table in a .txt file, such as Excel's "Unicode Text", from a prompt on each line."""
    if not sample:
        return False
    has_columns = sum(len(cells) > 1 for cells in sample) > max(len(sample) / 2, 1)
    if separator == "\t":
        return has_columns or names_any(sample[0], wanted)
    # Prose has commas too, so the header must be single words with no spaces between them.
    are_words = all(re.fullmatch(r"\w*", title, re.ASCII) for title in sample[0])
    return has_columns and len(sample[0]) > 1 and (are_words or names_any(sample[0], wanted))


def _records(lines: list[str], separator: str, is_padded: bool) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=True)
    line = 1
    try:
        for texts in reader:
            yield line, [Cell(text) for text in texts]
            line = reader.line_num + 1
    except csv.Error as error:
        hint = 'a cell that starts with " must end with one, and double each " inside it'
        raise LineError(line, f"not valid CSV ({error}): {hint}") from None
