"""The gateway, with the `stream` of `remask_client.Client`."""

import json
from collections.abc import Generator
from typing import Any

import urllib3

from remask_client import InternalError, Overloaded, Unavailable, Update


class GatewayClient:
    def __init__(self, url: str, key: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._pool = urllib3.PoolManager(retries=False, headers=headers)

    def stream(self, timeout: float, **options: Any) -> Generator[Update, None, None]:
        route = "fim" if options.pop("task", None) else "chat"
        if schema := options.pop("json_schema", None):
            options["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        body = options | {"stream": True, "stream_options": {"include_usage": True}}
        url = f"{self._url}/v1/{route}/completions"
        try:
            with self._pool.request(
                "POST", url, json=body, timeout=timeout, preload_content=False
            ) as response:
                if response.status != 200:
                    kind = Overloaded if response.status == 429 else InternalError
                    raise kind(f"HTTP {response.status}: {response.data[:200]!r}")
                yield from _updates(response)
        except urllib3.exceptions.HTTPError as error:
            raise Unavailable(f"can't reach {url}: {type(error).__name__}") from None

    def close(self) -> None:
        self._pool.clear()


def _updates(response: urllib3.BaseHTTPResponse) -> Generator[Update, None, None]:
    reason = None
    for line in response:
        if not line.startswith(b"data: {"):
            continue
        chunk = json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            raise InternalError(chunk["error"]["message"])
        for choice in chunk["choices"]:
            reason = choice["finish_reason"]
            yield Update(choice["text"] if "text" in choice else choice["delta"].get("content", ""))
        if usage := chunk.get("usage"):
            yield Update(finish_reason=reason, completion_tokens=usage["completion_tokens"])
