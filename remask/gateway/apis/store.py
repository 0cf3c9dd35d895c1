"""Keeps responses for `previous_response_id`, in a bounded amount of the gateway's memory."""

import json
from collections import Counter, OrderedDict

from remask.gateway.apis.fields import Object
from remask.gateway.errors import ApiError


class ResponseStore:
    """A response is found only with the key that made it.

    When the store is full, the key that holds the most loses its least recently used response.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, Counter[bytes]()
        self._entries: dict[bytes, OrderedDict[str, str]] = {}

    def put(self, api_key: bytes, response: Object, messages: list[Object]) -> None:
        """`messages` is the whole conversation, so an entry doesn't need those before it."""
        entry = json.dumps([response, messages])
        if len(entry) <= self._most_bytes:
            self._entries.setdefault(api_key, OrderedDict())[response["id"]] = entry
            self._bytes[api_key] += len(entry)
        while self._bytes.total() > self._most_bytes:
            largest = max(self._bytes, key=self._bytes.__getitem__)
            self._remove(largest, next(iter(self._entries[largest])))

    def get(
        self, api_key: bytes, id_: str, param: str | None = None
    ) -> tuple[Object, list[Object]]:
        if id_ not in self._entries.get(api_key, ()):
            message = (
                f"the response {id_!a:.80} is not in this gateway's store: send the whole "
                "conversation as input, or raise --response-store-mb"
            )
            code = "previous_response_not_found" if param else "not_found"
            raise ApiError(400 if param else 404, message, code, param)
        self._entries[api_key].move_to_end(id_)
        response, messages = json.loads(self._entries[api_key][id_])
        return response, messages

    def delete(self, api_key: bytes, id_: str) -> None:
        self.get(api_key, id_)
        self._remove(api_key, id_)

    def _remove(self, api_key: bytes, id_: str) -> None:
        self._bytes[api_key] -= len(self._entries[api_key].pop(id_))
        if not self._entries[api_key]:
            del self._entries[api_key], self._bytes[api_key]
