"""Remask: a server for diffusion language models. `Engine` runs one in this process."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from remask.api import Engine

__all__ = ["Engine"]


def __getattr__(name: str) -> Any:
    """Import on first use: a client's command, or Triton's unary model, needs no runtime."""
    if name == "Engine":
        from remask.api import Engine

        return Engine
    raise AttributeError(f"module 'remask' has no attribute {name!r}")
