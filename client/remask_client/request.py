"""The options of a request. A `Request` validates them when it is constructed.

Each option is declared here and nowhere else. Validation, Triton's tensors, the command line's
flags and the gateway's fields derive from `OPTIONS`. After a change, run
`python scripts/sync_options.py` to update the `config.pbtxt` files and docs/api.md.
"""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import partial
from typing import Any

from remask_client import option_types
from remask_client.chat import Message, Tool
from remask_client.errors import InvalidRequest, blame
from remask_client.option_types import (
    FLAG,
    TEXT,
    Option,
    integer,
    number,
    one_of,
    option,
    short_text,
    texts,
)

EFFORTS = ("instant", "low", "medium", "high")
TASKS = ("fim", "edit", "apply")

_STRUCTURED = "[structured output](features.md#structured-output)"
_TOOLS = "[tools](features.md#tools)"
_EFFORT = "[its effects](features.md#reasoning_effort)"
_PREDICTIONS = "[predictions](features.md#predictions)"
_STRATEGIES = "[strategies](#strategies) and [families](models.md)"

# A plain `option` is a Python keyword and a Triton input. These are also exposed elsewhere.
cli_option = partial(option, cli=True)  # as a flag
gateway_option = partial(option, gateway=True)  # as a body field of the same name
shared_option = partial(option, cli=True, gateway=True)  # as both


@dataclass(frozen=True, kw_only=True)
class Request:
    """Give either `prompt` or `messages`."""

    prompt: str | Sequence[int] | None = option(
        None,
        option_types.TEXT_OR_IDS,
        "The text to continue, with no chat template. Special tokens in it are parsed.",
    )
    messages: Sequence[Message] | None = option(
        None,
        option_types.MESSAGES,
        "A chat, in place of a prompt. A special token's spelling in a message stays text.",
        see="[images](images.md)",
    )
    chat_template_kwargs: Mapping[str, Any] | None = gateway_option(
        None, option_types.VARIABLES, "More variables for the chat template."
    )
    add_generation_prompt: bool | None = gateway_option(
        None,
        FLAG,
        "Whether the chat ends by opening the assistant's turn.",
        unset="unless the last message is continued",
    )
    continue_final_message: bool | None = gateway_option(
        None,
        FLAG,
        "Whether the answer continues the last message.",
        unset="true if that is the assistant's",
    )
    suffix: str | Sequence[int] | None = option(
        None,
        option_types.TEXT_OR_IDS,
        "The text after the gap that the answer fills. Token ids need a full-attention model.",
    )
    task: str | None = option(
        None, one_of(*TASKS), "The code task to perform.", see="[code editors](editors.md)"
    )
    lora: str | None = cli_option(
        None,
        short_text(256),
        "The name of one of the server's LoRAs. At the gateway, give it as the `model`.",
        see="[LoRAs](loras.md)",
    )
    max_tokens: int = cli_option(
        256,
        integer(1),
        "The maximum number of tokens in the answer. A value that exceeds the context is lowered, "
        "with a `warning`.",
    )
    min_tokens: int = shared_option(
        0, integer(0), "No stop token is sampled before this many tokens."
    )
    ignore_eos: bool = gateway_option(
        False, FLAG, "The model's own stop tokens don't end the answer."
    )
    open_ended: bool = option(
        False,
        FLAG,
        "Replaces `max_tokens` with as many tokens as fit, or 256 under full attention.",
    )
    temperature: float = cli_option(0.0, number(0, 100), "The sampling temperature. 0 is greedy.")
    top_k: int = shared_option(
        0,
        integer(-1),
        "Samples among this many tokens, after the temperature. 0 and -1 turn it off.",
    )
    top_p: float = shared_option(
        1.0,
        number(0, 1),
        "Samples among the likeliest tokens that hold this much probability, after `top_k`.",
    )
    min_p: float = shared_option(
        0.0,
        number(0, 1),
        "Leaves out tokens under this share of the likeliest one's probability, before `top_k`.",
    )
    logit_bias: Mapping[int, float] | None = gateway_option(
        None, option_types.LOGIT_BIAS, "Numbers to add to the logits of some tokens."
    )
    presence_penalty: float = shared_option(
        0.0, number(-2, 2), "Penalizes tokens that are in the answer, as at OpenAI."
    )
    frequency_penalty: float = shared_option(
        0.0, number(-2, 2), "Penalizes tokens by their count in the answer, as at OpenAI."
    )
    repetition_penalty: float = shared_option(
        1.0,
        number(0.01, 100),
        "Above 1, penalizes tokens of the prompt and the answer, as in `transformers`.",
    )
    seed: int | None = cli_option(
        None, integer(0, 2**64 - 1), "The same seed gives the same text.", unset="random"
    )
    stop: Sequence[str] = cli_option(
        (),
        texts(32, 256, or_one=True),
        "Strings that end the answer, and are left out of its text.",
    )
    stop_ids: Sequence[int] = option(
        (), option_types.TOKEN_IDS, "Tokens that end the answer, besides the model's own."
    )
    logprobs: bool = option(
        False, FLAG, "Returns each token's log probability, before the temperature and penalties."
    )
    top_logprobs: int = option(
        0, integer(0, 20), "The number of alternatives to return for each token."
    )
    prompt_logprobs: bool = option(
        False,
        FLAG,
        "Returns the prompt's logprobs too, with `top_logprobs`. It needs causal attention.",
    )
    json_schema: Mapping[str, Any] | None = option(
        None, option_types.SCHEMA, "The answer is JSON that matches this schema.", see=_STRUCTURED
    )
    regex: str | None = gateway_option(None, TEXT, "The answer matches this regular expression.")
    choices: Sequence[str] = gateway_option(
        (), texts(1024, 4096), "The answer is one of these strings."
    )
    tools: Sequence[Tool] = option(
        (), option_types.TOOLS, "The tools that the model may call.", see=_TOOLS
    )
    tool_choice: str | Tool = option(
        "auto", option_types.TOOL_CHOICE, "Whether the model must call a tool, and which."
    )
    parallel_tool_calls: bool = option(True, FLAG, "Allows several tool calls in one answer.")
    reasoning_effort: str | None = cli_option(
        None,
        one_of(*EFFORTS),
        "How long the model thinks, and how confident an unverified token must be.",
        see=_EFFORT,
    )
    prediction: str | None = option(
        None,
        TEXT,
        "Text that the answer is expected to resemble, used as a draft.",
        see=_PREDICTIONS,
    )
    strategy: str | None = shared_option(
        None, TEXT, "The decoding strategy.", unset="the family's", see=_STRATEGIES
    )
    block_size: int | None = shared_option(
        None,
        integer(1, 1024),
        "The number of positions in a block, at most 64 for families that always fill whole "
        "blocks. With an adapter it is the number of masks, up to those it was trained for.",
        unset="the family's",
    )
    sub_block_size: int | None = shared_option(
        None,
        integer(1, 1024),
        "Finishes a block this many positions at a time, from the left.",
        unset="the family's",
    )
    steps_per_block: int | None = shared_option(
        None,
        integer(1, 4096),
        "The maximum number of denoising passes for a block.",
        unset="one per position",
    )
    steps: int | None = shared_option(
        None,
        integer(1, 4096),
        "The maximum number of denoising passes for the whole answer.",
        unset="one per position",
    )
    threshold: float | None = shared_option(
        None,
        number(0, 1),
        "The confidence at which the `threshold` strategy accepts a token.",
        unset="the family's",
    )
    edit_threshold: float | None = shared_option(
        None,
        number(0, 1),
        "The confidence above which `threshold_edit` overwrites a revealed token.",
        unset="0.5",
        see=_STRATEGIES,
    )
    max_post_steps: int = shared_option(
        16,
        integer(0, 4096),
        "The most passes of `threshold_edit` over a block that has no masks left.",
    )
    entropy_bound: float | None = shared_option(
        None,
        number(0, 1000),
        "The total entropy, in nats, of the tokens that a pass of `entropy_bound` keeps.",
        unset="the checkpoint's",
    )
    remask_threshold: float = shared_option(
        0.0,
        number(0, 1),
        "Tokens that were revealed with less confidence are remasked and tried again.",
        see="[strategies](#strategies)",
    )
    width: int | None = shared_option(
        None,
        integer(1, 32),
        "The maximum number of positions in a pass of `self_speculation`. For Nemotron it is at "
        "most the block size.",
        unset="chosen by the scheduler",
    )
    copy_guesses: bool = gateway_option(
        True, FLAG, "Allows drafts from n-gram lookup in the context."
    )
    diffusing: bool = gateway_option(False, FLAG, "Streams the whole canvas at each pass.")
    timeout: float | None = shared_option(
        None,
        number(0.001, 86400),
        "The deadline in seconds, queueing included.",
        unset="none, or 600 in the clients",
    )
    request_id: str | None = option(
        None,
        option_types.IDENTIFIER,
        "Names the request in the server's log.",
        unset="Triton's `id`, or random",
    )
    user: str | None = cli_option(
        None,
        short_text(256),
        "The user who sends the request. An API key's users get equal parts of its share.",
    )
    priority: int = shared_option(
        0,
        integer(-(2**31)),
        "Among one API key's requests, a lower value is scheduled first. It may be negative.",
    )
    cache_salt: str | None = gateway_option(
        None,
        short_text(1024),
        "Only requests with the same salt share cached prefixes and grammars, as in vLLM.",
    )
    tenant: str | None = option(
        None,
        short_text(256),
        "Tenants get equal shares of the model, and share no cache. A server with API keys sets "
        "it from the caller's key, whatever is sent.",
    )

    @classmethod
    def of(cls, **options: Any) -> "Request":
        """As the constructor, but `None` means the default and a misspelt option is named."""
        for name in options.keys() - OPTIONS.keys():
            hint = "".join(f" (did you mean {m}?)" for m in get_close_matches(name, OPTIONS, 1))
            raise InvalidRequest(f"unknown option {name[:40]!r}{hint}")
        return cls(**{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("give a prompt or messages: exactly one of the two")
        for name, declared in OPTIONS.items():
            value = getattr(self, name)
            if value is not None or declared.default is not None:
                with blame(name):
                    object.__setattr__(self, name, declared.kind.read(name, value))
        if self.messages and self.suffix is not None:
            raise InvalidRequest("a suffix goes with a prompt, not with messages", "suffix")
        if not (self.messages or self.prompt or self.suffix or self.task == "fim"):
            raise InvalidRequest("the prompt is empty")
        self._check_together()

    def with_seed(self, seed: int | None) -> "Request":
        """A copy with another valid seed. `dataclasses.replace` would validate the prompt again."""
        other = copy.copy(self)
        object.__setattr__(other, "seed", seed)
        return other

    @property
    def cache_scope(self) -> bytes:
        """A key for the tenant, the salt and the LoRA. Only requests with one key share a cache."""
        scope = [self.tenant, self.cache_salt or None, self.lora or None]
        return hashlib.sha256(json.dumps(scope).encode()).digest()

    @property
    def structured_options(self) -> list[str]:
        """Which of `json_schema`, `regex` and `choices` are set. A valid request has up to one."""
        return [
            n for n in ("json_schema", "regex", "choices") if getattr(self, n) not in (None, ())
        ]

    @property
    def is_structured(self) -> bool:
        return bool(self.structured_options)

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, str):
            allowed = [tool for tool in self.tools if tool.get("allowed", True)]
            return [] if self.tool_choice == "none" else allowed
        name = self.tool_choice["function"]["name"]
        return [tool for tool in self.tools if tool["function"]["name"] == name]

    def _check_together(self) -> None:
        if len(self.structured_options) > 1:
            raise InvalidRequest("give at most one of json_schema, regex and choices")
        if self.tools and not self.messages:
            raise InvalidRequest("tools go with messages, not with a prompt", "tools")
        if self.tools and self.tool_choice != "none" and not self.callable_tools:
            raise InvalidRequest("tool_choice names a function that is not in tools", "tool_choice")
        if self.prompt_logprobs and (self.task or self.is_structured or self.tools or self.suffix):
            raise InvalidRequest(
                "prompt_logprobs takes no task, suffix, tools or structured output",
                "prompt_logprobs",
            )
        if self.task and (self.is_structured or self.tools):
            raise InvalidRequest(f"the task {self.task} takes no tools, schema, regex or choices")
        if self.task == "fim":
            if not isinstance(self.prompt, str) or not isinstance(self.suffix or "", str):
                raise InvalidRequest("the task fim takes a prompt and a suffix of text")
        elif self.task and not self.messages:
            raise InvalidRequest(f"the task {self.task} takes messages")


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in fields(Request)}
