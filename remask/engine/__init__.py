"""The scheduler, the paged KV cache, and the loop that runs them."""

from remask.engine.limits import Limits
from remask.engine.mailbox import Mailbox
from remask.engine.sequence import Sequence

__all__ = ["Limits", "Mailbox", "Sequence"]
