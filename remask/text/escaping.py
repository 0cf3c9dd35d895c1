"""Carries a request's text through a chat template, so that none of it becomes a control token."""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class Escaper:
    """For one request. An escape is made of digits, which filters such as `upper` leave alone."""

    def __init__(self, control: re.Pattern[str]) -> None:
        self._control, self._secret = control, str(10**30 + secrets.randbelow(10**30))
        self._numbers: dict[str, int] = {}

    def hide(self, value: Any) -> Any:
        """A copy of any JSON value, with an escape for each control token's spelling."""
        if isinstance(value, str):
            return self._control.sub(self._escape, value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(each) for key, each in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list | tuple) else value

    def is_in(self, text: str) -> bool:
        return self._secret in text

    def restore(self, text: str) -> str:
        spellings = list(self._numbers)
        return re.sub(rf"{self._secret}(\d+)\.", lambda match: spellings[int(match[1])], text)

    def _escape(self, match: re.Match[str]) -> str:
        return f"{self._secret}{self._numbers.setdefault(match[0], len(self._numbers))}."
