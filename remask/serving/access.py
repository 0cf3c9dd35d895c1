"""Who may call a server: which API keys, and which web pages. Every port asks these."""

import hashlib
import hmac
import json
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from remask.serving.settings import SERVER_KEYS_FILE
from remask_client import Unauthenticated

_PRIVATE_DOMAINS = (".localhost", ".local", ".internal")  # no one can register a name in these


def check_key(keys: Sequence[str], headers: Mapping[str, str]) -> str:
    """The caller's key, which is empty if none was sent and none is needed.

    OpenAI's clients send a bearer token, and Anthropic's that, `x-api-key`, or both.
    """
    scheme, _, token = headers.get("authorization", "").partition(" ")
    both = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    sent = [key.strip() for key in both if key.strip()]
    for given in sent or [""]:
        if not keys or (given.isascii() and sum(hmac.compare_digest(given, key) for key in keys)):
            return given
    advice = "send a key: Authorization: Bearer KEY, or x-api-key: KEY"
    raise Unauthenticated("the API key is wrong" if sent else advice)


def proof_of_all(keys: Sequence[str]) -> str:
    """A digest of all keys. A gateway can compute it, and the holder of only one key can't."""
    return hashlib.sha256(json.dumps(sorted(set(keys))).encode()).hexdigest()


def model_keys() -> list[str]:
    """The keys that a Triton model asks for: from `remask serve`, or else from the variables."""
    if path := os.environ.get(SERVER_KEYS_FILE):
        return list(json.loads(Path(path).read_text("utf-8")))
    return listed("REMASK_API_KEYS") + listed("REMASK_API_KEY")


def listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


@dataclass(frozen=True)
class Sites:
    """The web pages that may call. A browser lets any page POST anywhere, so the server checks."""

    origins: Sequence[str] = ()
    checks_every_host: bool = False  # and not only on a connection to a loopback address

    def allows(self, origin: str) -> bool:
        return "*" in self.origins or origin in self.origins

    def refusal(self, headers: Mapping[str, str], own_address: str) -> str | None:
        """Why a request that came to `own_address` is refused, if it is."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if (self.checks_every_host or is_loopback(own_address)) and self._is_foreign(host):
            return (
                f"the Host {host!a:.80} is not a name of this machine. If a proxy or a DNS name "
                "of yours leads here, give its URL to --cors-origin"
            )
        if origin is None or self.allows(origin) or origin.lower().partition("://")[2] == host:
            return None
        if headers.get("sec-fetch-site") == "same-origin":  # behind a proxy that rewrites Host
            return None
        return f"pages of {origin!a:.80} may not call this server: see --cors-origin"

    def _is_foreign(self, host: str) -> bool:
        """Whether a page's owner could have pointed this name at us (DNS rebinding)."""
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        except ValueError:
            return True
        if "." not in name or name.endswith(_PRIVATE_DOMAINS) or _is_address(name):
            return False
        known = {socket.gethostname().lower(), *(urlsplit(each).hostname for each in self.origins)}
        return name not in known and "*" not in self.origins


def is_loopback(host: str) -> bool:
    return host == "localhost" or (_is_address(host) and ip_address(host).is_loopback)


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def tenant_of(api_key: bytes) -> str | None:
    """The engine's name for a key: a digest that only its holder can compute, on any replica."""
    return hmac.digest(api_key, b"remask tenant", "sha256").hex()[:32] if api_key else None
