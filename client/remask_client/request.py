"""What a caller can ask for. A `Request` that exists is well formed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from remask_client import chat, values
from remask_client.chat import Message, Tool
from remask_client.errors import InvalidRequest
from remask_client.values import INT32

EFFORTS = ("instant", "low", "medium", "high")
TASKS = ("fim", "edit", "apply")
MOST_STOPS, LONGEST_STOP = 32, 256
MOST_CHOICES, LONGEST_CHOICE = 1024, 4096

# Each numeric option's type, and its least and greatest value.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, INT32),
    "temperature": (float, 0, 100),
    "top_k": (int, -1, INT32),
    "top_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 100),
    "seed": (int, 0, 2**64 - 1),
    "top_logprobs": (int, 0, 20),
    "block_size": (int, 1, 1024),
    "sub_block_size": (int, 1, 1024),
    "steps_per_block": (int, 1, 4096),
    "steps": (int, 1, 4096),
    "threshold": (float, 0, 1),
    "remask_threshold": (float, 0, 1),
    "width": (int, 1, 32),
    "timeout": (float, 0.001, 86400),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    """Give either `prompt` or `messages`. docs/api.md describes every option."""

    prompt: str | Sequence[int] | None = None
    messages: Sequence[Message] | None = None
    suffix: str | Sequence[int] | None = None
    task: str | None = None
    max_tokens: int = 256
    open_ended: bool = False
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()
    logprobs: bool = False
    top_logprobs: int = 0
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] = ()
    tools: Sequence[Tool] = ()
    tool_choice: str | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    prediction: str | None = None
    strategy: str | None = None
    block_size: int | None = None
    sub_block_size: int | None = None
    steps_per_block: int | None = None
    steps: int | None = None
    threshold: float | None = None
    remask_threshold: float = 0.0
    width: int | None = None
    copy_guesses: bool = True
    diffusing: bool = False
    timeout: float | None = None
    request_id: str | None = None

    @classmethod
    def of(cls, **options: Any) -> "Request":
        """As the constructor, but `None` means the default and a misspelt option is named."""
        known = [field.name for field in fields(cls)]
        for name in options.keys() - known:
            hint = "".join(f" (did you mean {m}?)" for m in get_close_matches(name, known, 1))
            raise InvalidRequest(f"unknown option {name[:40]!r}{hint}")
        return cls(**{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("give a prompt or messages: exactly one of the two")
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _read(field.name, value))
        if self.messages and self.suffix is not None:
            raise InvalidRequest("a suffix goes with a prompt, not with messages")
        if not (self.messages or self.prompt or self.suffix or self.task == "fim"):
            raise InvalidRequest("the prompt is empty")
        self._check_together()

    @property
    def is_structured(self) -> bool:
        return self.json_schema is not None or self.regex is not None or bool(self.choices)

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, str):
            return [] if self.tool_choice == "none" else list(self.tools)
        name = self.tool_choice["function"]["name"]
        return [tool for tool in self.tools if tool["function"]["name"] == name]

    def _check_together(self) -> None:
        if (self.json_schema is not None) + (self.regex is not None) + bool(self.choices) > 1:
            raise InvalidRequest("give at most one of json_schema, regex and choices")
        if self.tools and not self.messages:
            raise InvalidRequest("tools go with messages, not with a prompt")
        if self.tools and self.tool_choice != "none" and not self.callable_tools:
            raise InvalidRequest("tool_choice names a function that is not in tools")
        if self.task and (self.is_structured or self.tools):
            raise InvalidRequest(f"the task {self.task} takes no tools, schema, regex or choices")
        if self.task == "fim":
            if not isinstance(self.prompt, str) or not isinstance(self.suffix or "", str):
                raise InvalidRequest("the task fim takes a prompt and a suffix of text")
        elif self.task and not self.messages:
            raise InvalidRequest(f"the task {self.task} takes messages")


def _read(name: str, value: Any) -> Any:
    if name in _RANGES:
        return values.read_number(name, value, *_RANGES[name])
    match name:
        case "messages":
            return chat.read_messages(value)
        case "tools":
            return chat.read_tools(value)
        case "tool_choice":
            return chat.read_tool_choice(value)
        case "prompt" | "suffix":
            return (values.read_text if isinstance(value, str) else values.read_ids)(name, value)
        case "stop":
            stops = [value] if isinstance(value, str) else value
            return values.read_texts(name, stops, MOST_STOPS, LONGEST_STOP)
        case "choices":
            return values.read_texts(name, value, MOST_CHOICES, LONGEST_CHOICE)
        case "stop_ids":
            return values.read_ids(name, value)
        case "json_schema":
            return values.read_schema(name, value)
        case "strategy" | "regex" | "prediction":
            return values.read_text(name, value)
        case "reasoning_effort":
            return values.read_word(name, value, EFFORTS)
        case "request_id":
            return values.read_id(name, value)
        case "task":
            return values.read_word(name, value, TASKS)
    return values.read_flag(name, value)
