"""Reads the items of the Responses API into a chat's messages."""

import json
import re
from contextlib import suppress

from remask.gateway.apis.calls import Call
from remask.gateway.apis.content import PartReader
from remask.gateway.apis.fields import member, objects
from remask.gateway.apis.history import History
from remask.gateway.apis.openai_requests import Object
from remask.gateway.apis.response_tools import SEARCH, Toolbox, full_name
from remask.gateway.errors import ApiError

_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{32})\d+")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, by which an `item_reference` is found in the store."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


class InputReader:
    def __init__(self, call: Call, history: History, parts: PartReader, tools: Toolbox) -> None:
        self._call, self._history, self._parts, self._tools = call, history, parts, tools
        self._stored: dict[str, dict[str, Object]] = {}  # items, by their response and their id
        self.is_open = False  # the last item is an assistant's message that isn't completed

    def add(self, items: str | list[Object] | None) -> None:
        if isinstance(items, str):
            return self._history.say("user", items)
        for at, item in objects("input", items or []):
            usual = "item_reference" if "id" in item and "role" not in item else "message"
            if (kind := member(item, f"{at}.type", str, usual)) == "item_reference":
                item = self._take_stored(member(item, f"{at}.id", str)) or item
                kind = item.get("type") or kind
            self._add_item(at, kind, item)
            is_answer = kind == "message" and item["role"] == "assistant"
            self.is_open = is_answer and item.get("status") != "completed"

    def _add_item(self, at: str, kind: str, item: Object) -> None:
        history, parts = self._history, self._parts
        match kind:
            case "message":
                role = member(item, f"{at}.role", str)
                text = parts.text(f"{at}.content", item.get("content"))
                history.say("system" if role == "developer" else role, text)
            case "reasoning":
                key = "content" if item.get("content") else "summary"
                history.think(parts.text(f"{at}.{key}", item.get(key)))
            case "function_call":
                id_ = member(item, f"{at}.call_id", str)
                history.call(id_, full_name(at, item), member(item, f"{at}.arguments", str))
            case "custom_tool_call":
                arguments = _dump({"input": member(item, f"{at}.input", str)})
                history.call(member(item, f"{at}.call_id", str), full_name(at, item), arguments)
            case "function_call_output" | "custom_tool_call_output":
                text = parts.text(f"{at}.output", item.get("output"))
                history.result(member(item, f"{at}.call_id", str, ""), text)
            case "tool_search_call":
                arguments = _dump(item.get("arguments") or {})
                history.call(member(item, f"{at}.call_id", str, ""), SEARCH, arguments)
            case "tool_search_output":
                names = self._tools.add(f"{at}.tools", item.get("tools") or [], is_history=True)
                text = f"You can now call {', '.join(names)}." if names else "No tool was found."
                history.result(member(item, f"{at}.call_id", str, ""), text)
            case "additional_tools":
                self._tools.add(f"{at}.tools", item.get("tools") or [], is_history=True)
            case _:  # such as a hosted tool's call, or a reference to an item that is gone
                is_own = kind.endswith(("_call", "_reference"))
                history.say("assistant" if is_own else "user", parts.note(at, kind))

    def _take_stored(self, id_: str) -> Object | None:
        """Each item is given once, so that many short references can't make a huge prompt."""
        if not (found := _ITEM_ID.fullmatch(id_)):
            return None
        response_id = f"resp_{found['response']}"
        if response_id not in self._stored:
            self._stored[response_id] = {}
            with suppress(ApiError):
                response, _ = self._call.store.get(self._call.api_key, response_id)
                self._stored[response_id] = {item["id"]: item for item in response["output"]}
        return self._stored[response_id].pop(id_, None)


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
