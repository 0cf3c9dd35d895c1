"""The remasking loop, continuously batched, and the `Engine` that users call."""

from remask.engine.engine import Engine
from remask.engine.job import Job
from remask.engine.limits import Limits

__all__ = ["Engine", "Job", "Limits"]
