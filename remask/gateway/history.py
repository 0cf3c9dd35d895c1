"""Builds a chat's messages from the items or blocks of another dialect."""

from remask.gateway.bodies import Object


class History:
    def __init__(self, *earlier: Object) -> None:
        self.messages = list(earlier)

    def say(self, role: str, text: str) -> None:
        last = self.messages[-1] if self.messages else {}
        if role == "assistant":
            turn = self._assistants_turn()
            turn["content"] += f"\n\n{text}" if turn["content"] and text else text
        elif role == "system" == last.get("role"):  # most templates take only one
            last["content"] += f"\n\n{text}"
        else:
            self.messages.append({"role": role, "content": text})

    def think(self, text: str) -> None:
        if text:
            turn = self._assistants_turn()
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text

    def call(self, id_: str, name: str, arguments: str | Object) -> None:
        call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistants_turn().setdefault("tool_calls", []).append(call)

    def result(self, id_: str, text: str) -> None:
        """Some templates write the function's name, which these dialects give only in the call."""
        calls = (call for each in reversed(self.messages) for call in each.get("tool_calls", ()))
        name = next((call["function"]["name"] for call in calls if call["id"] == id_), None)
        self.messages.append({"role": "tool", "tool_call_id": id_, "name": name, "content": text})

    def _assistants_turn(self) -> Object:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]
