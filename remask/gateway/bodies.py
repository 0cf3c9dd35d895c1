"""The bodies that the routes take, and the engine's requests that they stand for.

Unknown fields are ignored, unless `refusals` lists them, and null means the default.
`Request` checks the values.
"""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, ConfigDict, Field, create_model, model_validator

from remask.gateway.errors import ApiError
from remask.gateway.refusals import EVERYWHERE, Harmless, refuse_fields, unsupported
from remask.gateway.users import queue_user
from remask_client import Request
from remask_client.chat import read_content
from remask_client.request import OPTIONS

MOST_CHOICES = 32  # `n`, times the prompts

_CHAT_TEMPERATURE = 0.75
_COMPLETION_TOKENS, _FIM_TOKENS = 16, 512
_EFFORTS = {"none": "instant", "minimal": "instant", "xhigh": "high", "max": "high"}
_OTHER_NAMES = {
    "regex": "guided_regex",
    "choices": "guided_choice",
    "repetition_penalty": "repeat_penalty",
}
# What vLLM's `structured_outputs` can hold, and the field that each stands for.
_STRUCTURED = {"json": "guided_json", "regex": "regex", "choice": "choices"}

Object = dict[str, Any]


def _passed_through(name: str) -> Any:
    """The type and the field of a request option that a body gives as it is."""
    option = OPTIONS[name]
    alias = AliasChoices(name, _OTHER_NAMES[name]) if name in _OTHER_NAMES else None
    return option.kind.type | None, Field(None, description=option.help, validation_alias=alias)


Options: Any = create_model(
    "Options",
    __config__=ConfigDict(strict=True),
    **{name: _passed_through(name) for name, option in OPTIONS.items() if option.gateway},
)


class Body(Options):
    refused: ClassVar[Harmless] = {}  # besides those that every route refuses

    model: str | None = None
    user: Any = None  # no value is refused
    max_tokens: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = Field(
        None, validation_alias=AliasChoices("stop_token_ids", "stop_ids")
    )
    guided_json: Object | str | None = Field(
        None, validation_alias=AliasChoices("guided_json", "json_schema")
    )
    stream: bool | None = None
    stream_options: Object | None = None
    response_format: Object | None = None
    prediction: Object | None = None
    reasoning_effort: (
        Literal["instant", "low", "medium", "high", "none", "minimal", "xhigh", "max"] | None
    ) = None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        """Inception's SDK sends `extra_body` under that very key."""
        if not isinstance(given, dict):
            return given
        if isinstance(given.get("extra_body"), dict):
            given = given["extra_body"] | given
        refuse_fields(given, {**EVERYWHERE, **cls.refused})
        return given | _structured_outputs(given.get("structured_outputs"))

    def shared_fields(self) -> Object:
        """Those that every route takes."""
        return {name: getattr(self, name) for name in Body.model_fields}

    def as_chat(self, **translated: Any) -> "ChatBody":
        """For another dialect's body: its shared fields, with what its own fields translate to."""
        given = {name: value for name, value in translated.items() if value is not None}
        return ChatBody.model_validate(self.shared_fields() | given)

    @property
    def wants_usage(self) -> bool:
        return bool((self.stream_options or {}).get("include_usage"))

    def requests(self, task: str | None, id_: str, api_key: bytes = b"") -> list[Request]:
        """One for each choice. Those of one prompt take successive seeds."""
        if self.diffusing and not self.stream:
            raise ApiError(400, "diffusing needs stream", "diffusing_not_supported", "diffusing")
        prompts, count = self._prompts(task), self.n or 1
        if len(prompts) * count > MOST_CHOICES:
            raise ApiError(400, f"at most {MOST_CHOICES} choices: n times the prompts", None, "n")
        shared = {name: getattr(self, name) for name in Options.model_fields} | {
            "stop": [s for s in self.stop if s]
            if isinstance(self.stop, list)
            else self.stop or None,
            "stop_ids": self.stop_token_ids,
            "json_schema": self._schema(),
            "request_id": id_,
            "user": queue_user(api_key, self.user),
            "reasoning_effort": _EFFORTS.get(self.reasoning_effort or "", self.reasoning_effort),
        }
        if self.prediction:
            shared["prediction"] = read_content("prediction", self.prediction.get("content"))
        seeds = [None if self.seed is None else (self.seed + n) % 2**64 for n in range(count)]
        return [Request.of(**shared | own, seed=seed) for own in prompts for seed in seeds]

    def _prompts(self, task: str | None) -> list[Object]:
        """For each prompt, the options that depend on the route."""
        return []

    def _temperature(self, task: str | None) -> float:
        return (0 if task else _CHAT_TEMPERATURE) if self.temperature is None else self.temperature

    def _schema(self) -> Any:
        form = self.response_format or {}
        if self.guided_json is not None:
            if form.get("type", "text") != "text":
                raise ApiError(400, "give one schema, not two", None, "response_format")
            return _parsed_schema(self.guided_json)
        match form.get("type", "text"), form.get("json_schema"):
            case "text", _:
                return None
            case "json_object", _:
                return {"type": "object"}
            case "json_schema", dict(named):
                return {"type": "object"} if named.get("schema") is None else named["schema"]
        raise ApiError(
            400,
            "response_format must have the type text, json_object, or json_schema with a "
            "json_schema object",
            param="response_format",
        )


class ChatBody(Body):
    refused: ClassVar[Harmless] = {
        **dict.fromkeys(["echo", "add_special_tokens"], (False,)),
        "suffix": ("",),
    }

    messages: list[Object] = Field(examples=[[{"role": "user", "content": "Hello!"}]])
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[Object] | None = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None

    def _prompts(self, task: str | None) -> list[Object]:
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        own = (
            "messages",
            "logprobs",
            "top_logprobs",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
        )
        options: Object = {"task": task, "max_tokens": limit, "open_ended": limit is None}
        if not self.tools and self.tool_choice not in (None, "auto", "none"):
            raise ApiError(400, "tool_choice asks for a call, without tools", None, "tool_choice")
        options["temperature"] = self._temperature(task)
        return [options | {name: getattr(self, name) for name in own}]


class TextBody(Body):
    refused: ClassVar[Harmless] = {"tools": (), "add_special_tokens": (True,), "n_predict": ()}

    prompt: str | list[int] | list[str] | list[list[int]]
    suffix: str | None = None
    logprobs: int | None = None
    echo: bool | None = None

    @property
    def each_prompt(self) -> list[Any]:
        is_many = (
            isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        )
        return list(self.prompt) if is_many else [self.prompt]

    def _prompts(self, task: str | None) -> list[Object]:
        task = "fim" if self.suffix else task
        scores = bool(self.echo) and self.logprobs is not None
        if scores and task:
            raise unsupported("echo", "echo with logprobs is not supported when filling in")
        usual = _FIM_TOKENS if task else _COMPLETION_TOKENS
        options = {
            "task": task,
            "suffix": self.suffix or None,
            "max_tokens": usual if self.max_tokens is None else self.max_tokens,
            "temperature": self._temperature(task),
            "logprobs": self.logprobs is not None,
            "top_logprobs": self.logprobs,
        }
        if scores:
            options["prompt_logprobs"] = True
        if self.only_echoes:
            options["max_tokens"] = 1  # the least that the engine writes; it is then dropped
        elif scores and self.max_tokens == 1:
            # lm-eval discards the last logprob as the answer's, so a stop token must have one too.
            options["ignore_eos"] = True
        return [options | {"prompt": prompt} for prompt in self.each_prompt]

    @property
    def only_echoes(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0


def _structured_outputs(given: Any) -> Object:
    if not isinstance(given, dict | None):
        raise ApiError(400, "structured_outputs must be an object", None, "structured_outputs")
    fields = {}
    for key, value in (given or {}).items():
        if key in _STRUCTURED and value is not None:
            fields[_STRUCTURED[key]] = value
        elif key == "json_object" and value:
            fields["guided_json"] = {"type": "object"}
        elif value:
            raise unsupported(
                "structured_outputs", f"structured_outputs.{key:.40} is not supported"
            )
    return fields


def _parsed_schema(given: Object | str) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        raise ApiError(400, "guided_json is not valid JSON", None, "guided_json") from None
