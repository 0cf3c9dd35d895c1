"""Which of an API key's users a request is from."""

import hashlib
from typing import Any


def queue_user(body_user: Any) -> str | None:
    """A digest, so that a name of any length fits. Only a string or an integer names a user."""
    name = str(body_user) if type(body_user) in (str, int) else ""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32] if name else None
