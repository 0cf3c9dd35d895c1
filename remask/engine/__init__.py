"""The remasking loop, continuously batched, and the `Engine` that users call."""

from remask.engine.engine import Engine
from remask.engine.job import Job
from remask.engine.limits import Limits
from remask.engine.mailbox import Mailbox

__all__ = ["Engine", "Job", "Limits", "Mailbox"]
