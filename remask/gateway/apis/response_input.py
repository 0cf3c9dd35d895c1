"""Reads the Responses API's tools and input items. Each tool becomes a function for the model."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import from_json

from remask.gateway.apis.content import History, PartReader
from remask.gateway.apis.fields import Object, member, objects, wrong_type
from remask.gateway.apis.handler import Call
from remask.gateway.apis.lark_regex import lark_to_regex
from remask.gateway.errors import ApiError
from remask_client.chat import LONGEST_NAME, MOST_TOOLS

SEARCH = "tool_search"  # a type of tool, and the function that stands for it

# Codex sends these beside its own tools, whatever the provider.
_SKIPPED = ("web_search", "image_generation", SEARCH)
_GRAMMAR_CHARACTERS = 2**17  # of a request's grammars and their regexes together

_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{32})\d+")


class Tool(NamedTuple):
    kind: str  # "function", "custom" or SEARCH
    name: str
    namespace: str
    function: Object  # as the model sees it


class Toolbox:
    def __init__(self, warnings: list[str]) -> None:
        self._tools: dict[str, Tool] = {}  # by the name that the model sees
        self._warnings, self._grammar_room = warnings, _GRAMMAR_CHARACTERS
        self._skipped: ApiError | None = None

    def add(self, place: str, tools: Any, is_history: bool = False) -> list[str]:
        """Add tools, and return their names. In a history, skip repeated and hosted tools."""
        names = []
        for at, given in objects(place, tools):
            space, about, members = "", "", [(at, given)]
            if given.get("type") == "namespace":
                space = member(given, f"{at}.name", str)
                about = member(given, f"{at}.description", str, "")
                members = list(objects(f"{at}.tools", given.get("tools")))
            for where, each in members:
                if tool := self._read(where, each, space, is_history):
                    if about:  # shown once, with the namespace's first tool
                        own = tool.function.get("description") or ""
                        tool.function["description"] = f"{own}\n\nAbout {space}: {about}".strip()
                        about = ""
                    names.append(self._keep(tool, is_history))
        return names

    def fields(self, choice: str | Object | None) -> Object:
        """The chat body's `tools` and `tool_choice`."""
        if self._skipped and not self._tools:
            raise self._skipped
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            listed = [_chosen(*each) for each in objects("tool_choice.tools", choice.get("tools"))]
            allowed = {"mode": choice.get("mode"), "tools": listed}
            choice = {"type": "allowed_tools", "allowed_tools": allowed}
        elif isinstance(choice, dict):
            choice = _chosen("tool_choice", choice)
        tools = [{"type": "function", "function": tool.function} for tool in self._tools.values()]
        return {"tools": tools, "tool_choice": choice}

    def kind_of(self, name: str) -> str:
        return self._tools[name].kind if name in self._tools else "function"

    def call_item(self, name: str, arguments: str) -> Object:
        """The output item's own fields, for a call that may be unfinished."""
        tool = self._tools.get(name) or Tool("function", name, "", {})
        if tool.kind == SEARCH:
            given = _so_far(arguments)
            return {"type": "tool_search_call", "execution": "client", "arguments": given}
        named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.kind == "custom":
            return named | {"type": "custom_tool_call", "input": custom_input(arguments)}
        return named | {"type": "function_call", "arguments": arguments}

    def _read(self, at: str, given: Object, space: str, is_history: bool) -> Tool | None:
        kind = member(given, f"{at}.type", str)
        if kind == SEARCH and given.get("execution") == "client":
            given = given | {"name": SEARCH}
        elif kind not in ("function", "custom"):
            if not is_history:
                advice = "Remask hosts no tools, and calls only function and custom tools"
                self._skipped = wrong_type(at, given, advice)
                if not kind.startswith(_SKIPPED):
                    raise self._skipped
            return None
        name = member(given, f"{at}.name", str)
        if len(space) + len(name) >= LONGEST_NAME:
            message = f"{at}.name and its namespace must have under {LONGEST_NAME} characters"
            raise ApiError(400, message, None, "tools")
        function = self._as_function(at, given) if kind == "custom" else given
        return Tool(kind, name, space, function | {"name": f"{space}.{name}" if space else name})

    def _keep(self, tool: Tool, may_repeat: bool) -> str:
        name: str = tool.function["name"]
        if name in self._tools and not may_repeat:
            raise ApiError(400, "two tools have the same name", None, "tools")
        self._tools.setdefault(name, tool)
        if len(self._tools) > MOST_TOOLS:
            raise ApiError(400, f"a request can have at most {MOST_TOOLS} tools", None, "tools")
        return name

    def _as_function(self, at: str, custom: Object) -> Object:
        """A custom tool takes one text, which becomes the argument `input`."""
        about = member(custom, f"{at}.description", str, "")
        about += "\nGive its whole input as the string `input`."
        text: Object = {"type": "string"}
        form = member(custom, f"{at}.format", dict, {"type": "text"})
        if form.get("type") == "grammar":
            grammar = member(form, f"{at}.format.definition", str)
            if form.get("syntax") == "lark":
                about += f" It must follow this grammar:\n{grammar}"
            try:
                text["pattern"] = f"^(?:{self._regex(at, form.get('syntax'), grammar)})$"
            except ValueError as error:
                self._warnings.append(f"not enforced: the grammar of {custom['name']}: {error}")
        elif form.get("type") != "text":
            raise wrong_type(f"{at}.format", form, "use text or grammar")
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {"description": about.strip(), "parameters": parameters}

    def _regex(self, at: str, syntax: Any, grammar: str) -> str:
        if syntax not in ("lark", "regex"):
            raise ApiError(400, f"{at}.format.syntax must be lark or regex", None, "tools")
        self._grammar_room -= len(grammar)
        if self._grammar_room < 0:
            message = f"the tools' grammars can have {_GRAMMAR_CHARACTERS} characters together"
            raise ApiError(400, message, None, "tools")
        if syntax == "regex":
            return re.sub(r"\A\^|(?<!\\)\$\Z", "", grammar)
        regex = lark_to_regex(grammar)
        self._grammar_room -= len(regex)
        return regex


def full_name(at: str, given: Object) -> str:
    space, name = member(given, f"{at}.namespace", str, ""), member(given, f"{at}.name", str)
    return f"{space}.{name}" if space else name


def custom_input(arguments: str) -> str:
    """As much of a custom tool's input as the model has written."""
    return str(_so_far(arguments).get("input", ""))


def _so_far(arguments: str) -> Object:
    with suppress(ValueError):
        return dict(from_json(arguments, allow_partial="trailing-strings"))
    return {}


def _chosen(at: str, choice: Object) -> Object:
    if choice.get("type") not in ("function", "custom"):
        raise wrong_type(at, choice, "name a function or a custom tool")
    return {"type": "function", "function": {"name": full_name(at, choice)}}


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id. It contains the response's id, so the store can find the item."""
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
        """Resolve an `item_reference`, once only, so that repeats can't make a huge prompt."""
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
