"""Gets an image's bytes from a data URL, or from a host that the operator has listed."""

import base64
import time
from collections.abc import Collection
from urllib.parse import unquote

from remask_client import InvalidRequest

MOST_BYTES = 20 * 2**20
_FETCH_SECONDS = 10
_PIECE = 2**16


def read_url(url: str, allowed_hosts: Collection[str]) -> bytes:
    """An error's message continues a sentence that starts with the image's name."""
    is_data = url[:5].lower() == "data:"
    data = _from_base64(url) if is_data else _fetch(url, allowed_hosts)
    if len(data) > MOST_BYTES:
        raise InvalidRequest(f"has more than {MOST_BYTES >> 20} MB")
    return data


def _from_base64(url: str) -> bytes:
    head, _, text = url.partition(",")
    if not head.lower().endswith("base64"):
        raise InvalidRequest("must be in base64, as in data:image/png;base64,iVBOR...")
    try:
        return base64.b64decode(f"{unquote(text)}==".replace("-", "+").replace("_", "/"))
    except ValueError as error:
        raise InvalidRequest(f"is not valid base64: {error}") from None


def _fetch(url: str, allowed_hosts: Collection[str]) -> bytes:
    """A caller could reach whatever the server can. So there are no redirects and no credentials,
    and no error quotes the host's answer."""
    import urllib3  # a GPU's benchmarks run without it

    try:
        parts = urllib3.util.parse_url(url)
        if parts.scheme not in ("http", "https") or parts.auth:
            raise InvalidRequest("must be a data URL, or an http or https URL with no credentials")
        if (host := (parts.host or "").strip("[]")) not in allowed_hosts:
            raise InvalidRequest(
                f"is at {host!a:.80}, which is not among the server's --allowed-media-domains: "
                "send it as a data URL"
            )
        data, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
        pool = urllib3.PoolManager(retries=False, timeout=_FETCH_SECONDS)
        with pool, pool.request("GET", url, redirect=False, preload_content=False) as response:
            if response.status != 200:
                raise InvalidRequest(f"can't be fetched: its host answered {response.status}")
            while len(data) <= MOST_BYTES and (piece := response.read1(_PIECE, False)):
                if time.monotonic() > deadline:
                    raise InvalidRequest(f"wasn't fetched within {_FETCH_SECONDS} s")
                data += piece
    except urllib3.exceptions.HTTPError as error:
        raise InvalidRequest(f"can't be fetched: {type(error).__name__}") from None
    return bytes(data)
