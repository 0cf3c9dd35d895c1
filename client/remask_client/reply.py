"""The updates that are streamed while an answer grows, and the reply that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

FinishReason = Literal["stop", "length", "tool_calls"]

MASK_GLYPH = "░"


class Span(NamedTuple):
    """A part of the canvas: accepted text ("settled"), a draft ("guess"), or a mask."""

    text: str
    state: Literal["settled", "guess", "mask"]


class ToolCall(NamedTuple):
    """A tool call. In a stream, `arguments` is a delta, and only the first piece has the `name`."""

    number: int
    name: str
    arguments: str


@dataclass(frozen=True)
class Update:
    """A part of an answer. Texts, calls, ids and logprobs are deltas, and counts are totals so far.

    With `diffusing`, `text` is the whole canvas instead, and `canvas` has it in spans.
    """

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    canvas: list[Span] | None = None
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, taken from an earlier request
    completion_tokens: int = 0
    passes: int = 0  # from the one that accepted the first token
    reasoning: str = ""
    reasoning_tokens: int = 0  # of the completion's
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_bytes: dict[int, bytes] = field(default_factory=dict)  # of the ids that have logprobs
    progress: float = 0.0  # the accepted share of the tokens allowed; 1 in the last update only
    warning: str | None = None  # in the last update
    # With `prompt_logprobs`, in the first update. The prompt's first token has no logprob.
    prompt_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    queue_seconds: float = field(default=0.0, compare=False)  # until the first pass; sent last
    # With logprobs of an infill: how much of the prompt's end the first tokens spell again.
    healed_characters: int = 0
    truncated: bool = False  # in the last update: a code task's input was cut to fit the context

    @classmethod
    def join(cls, updates: "Iterable[Update]") -> Self:
        """Merge consecutive updates into one."""
        parts = list(updates)
        last = parts[-1]
        joined: dict[str, Any] = {
            "text": last.text if last.canvas is not None else "".join(p.text for p in parts),
            "token_ids": [token for part in parts for token in part.token_ids],
            "logprobs": [logprob for part in parts for logprob in part.logprobs],
            "top_logprobs": [top for part in parts for top in part.top_logprobs],
            "reasoning": "".join(part.reasoning for part in parts),
            "tool_calls": _join_calls(call for part in parts for call in part.tool_calls),
            "token_bytes": {id_: b for part in parts for id_, b in part.token_bytes.items()},
        }
        for name in ("prompt_ids", "prompt_logprobs", "prompt_top_logprobs"):
            joined[name] = [each for part in parts for each in getattr(part, name)]
        return cls(**(vars(last) | joined))

    def with_warnings(self, *warnings: str | None) -> Self:
        return replace(self, warning="; ".join(filter(None, [self.warning, *warnings])) or None)

    @property
    def tokens_per_pass(self) -> float:
        return self.completion_tokens / max(self.passes, 1)


class Reply(Update):
    """A whole answer. `token_ids` leaves out the stop id, and `text` the stop string."""


def _join_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, ToolCall] = {}
    for piece in pieces:
        so_far = calls.get(piece.number, piece._replace(arguments=""))
        calls[piece.number] = so_far._replace(arguments=so_far.arguments + piece.arguments)
    return list(calls.values())
