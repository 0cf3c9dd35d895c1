"""The bodies of OpenAI's routes, and their translation into the engine's requests.

An unknown field gets a warning, unless `refusals` lists it, and null means the default.
`Request` validates the values.
"""

import hashlib
import json
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, ConfigDict, Field, create_model, model_validator

from remask.gateway.apis.content import PartReader
from remask.gateway.apis.fields import FAIL_FAST, ListOf, Object, member, objects
from remask.gateway.apis.refusals import (
    EVERYWHERE,
    NO_WARNING,
    Harmless,
    refuse_fields,
    unsupported,
)
from remask.gateway.errors import ApiError
from remask.serving.access import tenant_of
from remask_client import Request, Update
from remask_client.chat import read_content
from remask_client.errors import blame
from remask_client.request import OPTIONS

MOST_CHOICES = 32  # `n`, times the prompts

_PREDICTED = 2**21  # characters for all choices together. A prediction is only a draft.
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

_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_RANDOM_SEED = -1  # as in vLLM and llama-server
_NO_LIMIT = -1  # llama-server's `max_tokens`
_MOST_NAMED = 8  # fields, in a warning
_WRAPPER_KEYS = {"name", "description", "strict", "type"}  # those beside a `schema`


def _passed_through(name: str) -> Any:
    """The Pydantic type and field for a body field that is copied to the option of its name."""
    option = OPTIONS[name]
    alias = AliasChoices(name, _OTHER_NAMES[name]) if name in _OTHER_NAMES else None
    kind: Any = Annotated[option.kind.type, FAIL_FAST] if option.kind.is_list else option.kind.type
    return kind | None, Field(None, description=option.help, validation_alias=alias)


Options: Any = create_model(
    "Options",
    __config__=ConfigDict(strict=True, extra="allow"),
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
    stop: str | ListOf[str] | None = None
    stop_token_ids: ListOf[int] | None = Field(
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
        whole = {name: int(value) for name, value in given.items() if _is_whole_float(value)}
        given = given | whole | _structured_outputs(given.get("structured_outputs"))
        if given.get("n_predict") is not None:  # as in llama-server, it overrides `max_tokens`
            given["max_tokens"] = given["n_predict"]
        return given

    @cached_property
    def parts(self) -> PartReader:
        return PartReader()

    @cached_property
    def warnings(self) -> list[str]:
        """The gateway's warnings about this body. Callers may append to the list."""
        known = {*NO_WARNING, *EVERYWHERE, *self.refused}
        extra = self.model_extra.items()
        ignored = [name[:40] for name, value in extra if value is not None and name not in known]
        return [f"ignored fields: {', '.join(ignored[:_MOST_NAMED])}"] if ignored else []

    def with_warnings(self, update: Update) -> Update:
        """An answer's last update gets the gateway's warnings after the engine's."""
        if not update.finish_reason:
            return update
        return update.with_warnings(*self.warnings, self.parts.warning)

    def shared_fields(self) -> Object:
        """The fields that every route takes."""
        return {name: getattr(self, name) for name in Body.model_fields}

    def as_chat(self, **translated: Any) -> "ChatBody":
        """Make a chat body from another API's body: the shared fields, and `translated`."""
        given = {name: value for name, value in translated.items() if value is not None}
        given["messages"] = list(map(self.parts.with_images, given["messages"]))
        self.parts.refuse_lone_question(given["messages"], bool(given["tools"]))
        chat: ChatBody = ChatBody.model_validate(self.shared_fields() | given)
        chat.parts.reads_images = self.parts.reads_images
        return chat

    @property
    def wants_usage(self) -> bool:
        return bool((self.stream_options or {}).get("include_usage"))

    def requests(self, task: str | None, id_: str, api_key: bytes = b"") -> list[Request]:
        """An engine request for each choice. The choices of one prompt take successive seeds."""
        if self.diffusing and not self.stream:
            raise ApiError(400, "diffusing needs stream", "diffusing_not_supported", "diffusing")
        prompts, count = self._prompts(task), self.n or 1
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        shared = {name: getattr(self, name) for name in Options.model_fields} | {
            "stop": [stop for stop in stops if stop],
            "stop_ids": self.stop_token_ids,
            "json_schema": self._schema(),
            "request_id": id_,
            "tenant": tenant_of(api_key),
            "user": queue_user(self.user),
            "reasoning_effort": _EFFORTS.get(self.reasoning_effort or "", self.reasoning_effort),
        }
        if self.prediction:
            with blame("prediction"):
                prediction = read_content("prediction", self.prediction.get("content"))
            shared["prediction"] = prediction[: _PREDICTED // (len(prompts) * count)]
        first = None if self.seed == _RANDOM_SEED else self.seed
        seeds = [None if first is None else (first + n) % 2**64 for n in range(count)]
        requests = [Request.of(**shared | own) for own in prompts]
        return [request.with_seed(seed) for request in requests for seed in seeds]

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
                return form.get("schema") or {"type": "object"}
            case "json_schema", dict(named):
                return _unwrapped(named)
        types = "text, json_object, or json_schema with a json_schema object"
        raise ApiError(400, f"response_format must have the type {types}", None, "response_format")


class ChatBody(Body):
    refused: ClassVar[Harmless] = {
        **dict.fromkeys(["echo", "add_special_tokens"], (False,)),
        "suffix": ("",),
    }

    messages: ListOf[Object] = Field(examples=[[{"role": "user", "content": "Hello!"}]])
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: ListOf[Object] | None = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None

    def _prompts(self, task: str | None) -> list[Object]:
        if (limit := self.max_completion_tokens) is None:
            limit = self.max_tokens
        limit = None if limit == _NO_LIMIT else limit
        flat = (self.parts.chat_message(*each) for each in objects("messages", self.messages))
        messages = list(map(self.parts.with_images, flat))
        self.parts.refuse_lone_question(messages, bool(self.tools))
        own = ("logprobs", "top_logprobs", "parallel_tool_calls")
        options: Object = {"task": task, "max_tokens": limit, "open_ended": limit is None}
        if not self.tools and self.tool_choice not in (None, "auto", "none"):
            raise ApiError(400, "tool_choice asks for a call, without tools", None, "tool_choice")
        options |= {"messages": messages, "temperature": self._temperature(task)}
        return [options | {name: getattr(self, name) for name in own} | self._allowed_tools()]

    def _allowed_tools(self) -> Object:
        choice = self.tool_choice
        if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
            return {"tools": self.tools, "tool_choice": choice}
        place = "tool_choice.allowed_tools"
        allowed = member(choice, place, dict)
        names = {_name_of(*each) for each in objects(f"{place}.tools", allowed.get("tools"))}
        given = objects("tools", self.tools)
        tools = [tool | {"allowed": _name_of(at, tool) in names} for at, tool in given]
        if not names or sum(tool["allowed"] for tool in tools) < len(names):
            raise ApiError(400, f"{place} must name functions in tools", None, "tool_choice")
        return {"tools": tools, "tool_choice": member(allowed, f"{place}.mode", str, "auto")}


class TextBody(Body):
    refused: ClassVar[Harmless] = {"tools": (), "add_special_tokens": (True,)}

    prompt: str | ListOf[int] | ListOf[str] | ListOf[ListOf[int]]
    suffix: str | None = None
    logprobs: int | None = None
    echo: bool | None = None

    @property
    def each_prompt(self) -> list[Any]:
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            return list(self.prompt)
        return [self.prompt]

    def _prompts(self, task: str | None) -> list[Object]:
        if len(self.each_prompt) * (self.n or 1) > MOST_CHOICES:
            raise ApiError(400, f"at most {MOST_CHOICES} choices: n times the prompts", None, "n")
        is_text = isinstance(self.each_prompt[0], str)
        task = "fim" if self.suffix or (self.suffix == "" and is_text) else task
        scores = bool(self.echo) and self.logprobs is not None
        if scores and task:
            raise unsupported("echo", "echo with logprobs is not supported when filling in")
        usual = _FIM_TOKENS if task else _COMPLETION_TOKENS
        options = {
            "task": task,
            "suffix": self.suffix or None,
            "max_tokens": usual if self.max_tokens in (None, _NO_LIMIT) else self.max_tokens,
            "open_ended": self.max_tokens == _NO_LIMIT and not task,
            "temperature": self._temperature(task),
            "logprobs": self.logprobs is not None,
            "top_logprobs": self.logprobs,
            "prompt_logprobs": scores,
        }
        if self.only_echoes:
            options["max_tokens"] = 1  # the least that the engine writes; it is then dropped
        elif scores and self.max_tokens == 1:
            # lm-eval discards the last logprob as the answer's, so a stop token must have one too.
            options["ignore_eos"] = True
        return [options | {"prompt": prompt} for prompt in self.each_prompt]

    @property
    def only_echoes(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0


def _is_whole_float(value: Any) -> bool:
    """JSON Schema counts 3.0 as an integer."""
    return isinstance(value, float) and value.is_integer() and abs(value) <= 2**53


def _name_of(place: str, tool: Object) -> str:
    return str(member(member(tool, f"{place}.function", dict), f"{place}.function.name", str))


def _unwrapped(named: Object) -> Any:
    """The schema in a `json_schema` object, with its description. Some clients send it bare."""
    schema = named.get("schema")
    if schema is None:
        is_bare = named.keys() - _WRAPPER_KEYS - {"schema"} or named.get("type") in _JSON_TYPES
        return named if is_bare else {"type": "object"}
    if isinstance(schema, dict) and isinstance(about := named.get("description"), str) and about:
        own = schema.get("description")
        return schema | {"description": about if own in (None, about) else f"{about} {own}"}
    return schema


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


def queue_user(body_user: Any) -> str | None:
    """Hash the body's `user` for the scheduler, so that any length fits. Ignore other types."""
    name = str(body_user) if type(body_user) in (str, int) else ""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32] if name else None
