"""Builds a chat's messages from the items or blocks of another dialect."""

from remask.gateway.apis.openai_requests import Object
from remask_client.chat import LONGEST_NAME

_SEPARATORS = {"content": "\n\n", "reasoning_content": ""}


class History:
    """A turn's texts are kept as lists and joined at the end, so that the work stays linear."""

    def __init__(self, *earlier: Object) -> None:
        self._turns = [
            message | {key: [message[key]] for key in _SEPARATORS if key in message}
            for message in earlier
        ]
        calls = (call for message in earlier for call in message.get("tool_calls", ()))
        self._names = {call["id"]: call["function"]["name"] for call in calls}

    def messages(self) -> list[Object]:
        return list(map(_joined, self._turns))

    def say(self, role: str, text: str) -> None:
        if role in ("assistant", "system"):  # most templates take only one of these in a row
            self._turn_of(role)["content"].append(text)
        else:
            self._turns.append({"role": role, "content": [text]})

    def think(self, text: str) -> None:
        if text:
            self._turn_of("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, id_: str, name: str, arguments: str) -> None:
        self._names[id_] = name = name[:LONGEST_NAME]  # each of its results has a copy
        call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").setdefault("tool_calls", []).append(call)

    def result(self, id_: str, text: str) -> None:
        """Some templates write the function's name, which these dialects give only in the call."""
        name = self._names.get(id_)
        self._turns.append({"role": "tool", "tool_call_id": id_, "name": name, "content": [text]})

    def _turn_of(self, role: str) -> Object:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]


def _joined(turn: Object) -> Object:
    keys = turn.keys() & _SEPARATORS.keys()
    return turn | {key: _SEPARATORS[key].join(filter(None, turn[key])) for key in keys}
