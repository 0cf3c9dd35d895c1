"""Fills `--template`, such as "Classify: {review}", from a row's columns."""

import json
import re
from collections.abc import Sequence
from typing import Any

from remask.text.input_files.rows import Row, column_name
from remask_client import InvalidRequest

# Braces around anything with a double quote are text, so a template can show JSON as it is.
_FIELD = r'\{(?P<title>[^{}"\n]*\w[^{}"\n]*)\}'


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        escapes = r"\{\{|\}\}|" if "{{" in text else ""  # else `}}` closes nested JSON
        self._marks = re.compile(escapes + _FIELD)
        titles = (mark["title"] for mark in self._marks.finditer(text))
        self.columns = [column_name(title) for title in titles if title]
        if not self.columns:
            raise InvalidRequest('--template must name a column, as in "Classify: {review}"')

    def check(self, rows: Sequence[Row]) -> None:
        """Refuses a column that the file doesn't have."""
        if header := rows[0].header:
            known = [column_name(title) for title in header.titles if title]
        else:
            known = list({name: 0 for row in rows if not row.fault for name in _fields(row)})
        if unknown := [name for name in self.columns if name not in known]:
            raise InvalidRequest(
                f"--template names {{{unknown[0]}}}, but the file's columns are "
                f"{', '.join(known):.300}. For braces as text, write {{{{ and }}}}"
            )

    def fill(self, row: Row) -> str:
        if row.fault:
            raise InvalidRequest(row.fault)
        fields = _fields(row)
        texts = {name: as_text(fields.get(name)) for name in self.columns}
        if not "".join(texts.values()).strip():
            raise InvalidRequest(f"the row has nothing in a column named {' or '.join(texts)}")
        return self._marks.sub(
            lambda mark: texts[column_name(mark["title"])] if mark["title"] else mark[0][0],
            self.text,
        )


def as_text(value: Any) -> str:
    """A value from a JSON row, as a prompt or a cell shows it."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _fields(row: Row) -> dict[str, Any]:
    fields = row.value if isinstance(row.value, dict) else {"prompt": row.value}
    return {column_name(key): value for key, value in fields.items()}
