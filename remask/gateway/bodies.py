"""The bodies that the routes take, and the engine's requests that they stand for.

Unknown fields are ignored, and null means the default. `Request` checks the values.
"""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, ConfigDict, Field, create_model, model_validator

from remask.gateway.errors import ApiError
from remask.gateway.users import queue_user
from remask_client import Request
from remask_client.chat import read_content
from remask_client.request import OPTIONS

MOST_CHOICES = 32  # `n`, times the prompts

_CHAT_TEMPERATURE = 0.75
_COMPLETION_TOKENS, _FIM_TOKENS = 16, 512
_EFFORTS = {"none": "instant", "minimal": "instant", "xhigh": "high"}
_VLLM_NAMES = {"regex": "guided_regex", "choices": "guided_choice"}
# To ignore these would give an answer to another question.
_REFUSED = ("logit_bias", "functions", "audio", "prompt_logprobs", "web_search_options")

Object = dict[str, Any]


def _passed_through(name: str) -> Any:
    """The type and the field of a request option that a body gives as it is."""
    option = OPTIONS[name]
    alias = AliasChoices(name, _VLLM_NAMES[name]) if name in _VLLM_NAMES else None
    return option.kind.type | None, Field(None, description=option.help, validation_alias=alias)


Options: Any = create_model(
    "Options",
    __config__=ConfigDict(strict=True),
    **{name: _passed_through(name) for name, option in OPTIONS.items() if option.gateway},
)


class Body(Options):
    model: str | None = None
    user: Any = None  # no value is refused
    max_tokens: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: Object | None = None
    response_format: Object | None = None
    prediction: Object | None = None
    reasoning_effort: (
        Literal["instant", "low", "medium", "high", "none", "minimal", "xhigh"] | None
    ) = None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        """Inception's SDK sends `extra_body` under that very key."""
        if not isinstance(given, dict):
            return given
        if isinstance(given.get("extra_body"), dict):
            given = given["extra_body"] | given
        for name in filter(given.get, _REFUSED):
            raise ApiError(400, f"{name} is not supported", "unsupported_parameter", name)
        return given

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
            "json_schema": self._schema(),
            "request_id": id_,
            "user": queue_user(api_key, self.user),
            "reasoning_effort": _EFFORTS.get(self.reasoning_effort or "", self.reasoning_effort),
        }
        if self.prediction:
            shared["prediction"] = read_content("prediction", self.prediction.get("content"))
        seeds = [None if self.seed is None else (self.seed + n) % 2**64 for n in range(count)]
        return [Request.of(**shared, **own, seed=seed) for own in prompts for seed in seeds]

    def _prompts(self, task: str | None) -> list[Object]:
        """For each prompt, the options that depend on the route."""
        return []

    def _temperature(self, task: str | None) -> float:
        return (0 if task else _CHAT_TEMPERATURE) if self.temperature is None else self.temperature

    def _schema(self) -> Any:
        form = self.response_format or {}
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
        options["temperature"] = self._temperature(task)
        return [options | {name: getattr(self, name) for name in own}]


class TextBody(Body):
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
        is_text = isinstance(self.each_prompt[0], str)
        if self.echo and (self.logprobs is not None or not is_text):
            raise ApiError(400, "echo takes a prompt of text, and no logprobs", None, "echo")
        task = "fim" if self.suffix else task
        usual = _FIM_TOKENS if task else _COMPLETION_TOKENS
        options = {
            "task": task,
            "suffix": self.suffix or None,
            "max_tokens": usual if self.max_tokens is None else self.max_tokens,
            "temperature": self._temperature(task),
            "logprobs": self.logprobs is not None,
            "top_logprobs": self.logprobs,
        }
        return [options | {"prompt": prompt} for prompt in self.each_prompt]
