"""The scheduler, the paged KV cache, and the loop that runs them."""

import importlib
from typing import Any

from remask.engine.limits import Limits
from remask.engine.mailbox import Mailbox
from remask.engine.sequence import Sequence

Job = Sequence  # the released name of what `Engine.submit` returns

__all__ = ["Engine", "Job", "Limits", "Mailbox", "Sequence"]


def __getattr__(name: str) -> Any:
    """`remask.Engine` was released under this package's name too. It is built on this package."""
    if name == "Engine":
        return importlib.import_module("remask").Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
