"""The form in which `Request` declares an option."""

from dataclasses import dataclass, field
from typing import Any

from remask_client.option_types import Kind


@dataclass(frozen=True)
class Option:
    default: Any
    kind: Kind
    help: str
    unset: str = ""  # what a default of None stands for
    see: str = ""  # a Markdown link, for the table in docs/api.md
    cli: bool = False  # `remask generate`, `chat` and `batch` have a flag for it
    gateway: bool = False  # the gateway copies it from the body's field of the same name


def option(default: Any, kind: Kind, help: str, **more: Any) -> Any:
    """A dataclass field that carries an `Option`."""
    return field(default=default, metadata={"option": Option(default, kind, help, **more)})
