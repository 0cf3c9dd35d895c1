"""Whose share of the queue a request takes."""

import hashlib
from typing import Any


def queue_user(api_key: bytes, body_user: Any) -> str | None:
    """The engine's `user`: the body's, scoped by the API key, or else the key's own.

    Both parts are digests, so the key stays in the gateway, a name of any length fits, and no
    client can take the share of another key's user. Only a string or an integer names a user.
    """
    name = str(body_user) if type(body_user) in (str, int) else ""
    if not api_key and not name:
        return None
    parts = (api_key, name.encode(errors="surrogatepass"))
    return ":".join(hashlib.sha256(part).hexdigest()[:32] for part in parts)
