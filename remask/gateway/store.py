"""Keeps responses for `previous_response_id`, in a bounded amount of the gateway's memory."""

import json
from collections import OrderedDict

from remask.gateway.bodies import Object
from remask.gateway.errors import ApiError


class ResponseStore:
    """The least recently used go first. A response is found only with the key that made it."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._entries: OrderedDict[tuple[bytes, str], str] = OrderedDict()

    def put(self, api_key: bytes, response: Object, messages: list[Object]) -> None:
        """`messages` is the whole conversation, so an entry doesn't need those before it."""
        entry = json.dumps([response, messages])
        if len(entry) <= self._most_bytes:
            self._entries[api_key, response["id"]] = entry
            self._bytes += len(entry)
        while self._bytes > self._most_bytes:
            self._bytes -= len(self._entries.popitem(last=False)[1])

    def get(
        self, api_key: bytes, id_: str, param: str | None = None
    ) -> tuple[Object, list[Object]]:
        if (api_key, id_) not in self._entries:
            message = (
                f"the response {id_!a:.80} is not in this gateway's store: send the whole "
                "conversation as input, or raise --response-store-mb"
            )
            code = "previous_response_not_found" if param else "not_found"
            raise ApiError(400 if param else 404, message, code, param)
        self._entries.move_to_end((api_key, id_))
        response, messages = json.loads(self._entries[api_key, id_])
        return response, messages

    def delete(self, api_key: bytes, id_: str) -> None:
        self.get(api_key, id_)
        self._bytes -= len(self._entries.pop((api_key, id_)))
