"""What all tasks share: fitting a prompt and its answer into the model's context."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

from remask.bundle.bundle import Bundle
from remask.images.pictures import Picture
from remask.tasks.images import ChatImages
from remask.text.cache import ResultCache
from remask.text.grammar.constraint import Constraint, ExitTokens
from remask.text.output_parser import OutputParser
from remask.text.stages import Stage, Stops
from remask.text.tokenizer import Tokenizer
from remask_client import ContextLengthExceeded, InvalidRequest, Request

# Under full attention every pass carries every mask, and can need logits at all of them.
LONGEST_FULL_CANVAS = 1024
USUAL_FULL_CANVAS = 256
CHARACTERS_A_TOKEN = 16  # far above the mean of any ordinary text
_USUAL_CHARACTERS_A_TOKEN = 4
_ALWAYS_COUNTED = 2**18  # tokens
_PIECE = 2**15  # characters

_STEPS = 16  # `last_tokens` moves its cut by this fraction of the limit at a time


@dataclass
class PreparedPrompt:
    """What the model is given for a request, and how its answer is constrained and parsed."""

    prompt: Sequence[int]
    max_tokens: int
    stop_ids: Collection[int]
    make_parser: Callable[[], OutputParser]
    suffix: Sequence[int] = ()
    constraint: Constraint | None = None
    prediction: Sequence[int] = ()
    warning: str | None = None
    healed: int = 0  # characters at the prompt's end that the answer's tokens spell again
    truncated: bool = False
    pictures: Sequence[Picture] = ()

    @cached_property
    def parser(self) -> OutputParser:
        return self.make_parser()

    def for_another_choice(self) -> "PreparedPrompt":
        """A copy that shares the token ids, and has its own parser and constraint."""
        return replace(self, constraint=self.constraint.fork() if self.constraint else None)

    def warn(self, warning: str | None) -> None:
        self.warning = "; ".join(filter(None, (self.warning, warning))) or None


@dataclass
class PromptBuilder:
    """A model's tokenizer and context size, with the steps that all tasks use to build prompts."""

    bundle: Bundle
    tokenizer: Tokenizer
    context: int
    context_advice: str = "see --max-context"  # for an error about a prompt's length
    images: ChatImages | None = None  # if the model reads any
    recent: ResultCache[PreparedPrompt] = field(default_factory=ResultCache, init=False)

    @cached_property
    def exits(self) -> ExitTokens:
        return ExitTokens.among(list(map(self.tokenizer.bytes_of, range(self.tokenizer.size))))

    @property
    def has_full_attention(self) -> bool:
        return self.bundle.decoding.attention == "full"

    @property
    def longest_answer(self) -> int:
        longest = self.context - 1
        return min(longest, LONGEST_FULL_CANVAS) if self.has_full_attention else longest

    @property
    def most_counted(self) -> int:
        """The most tokens to encode or decode at once. Each takes some 200 bytes meanwhile."""
        return max(_ALWAYS_COUNTED, 2 * self.context)

    def refuse_uncountable(self, text: str) -> None:
        """Refuse text too long to tokenize whole. Counting it in pieces takes little memory."""
        most = self.most_counted
        if len(text.encode(errors="replace")) <= most:  # a token has at least a byte
            return
        pieces = (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
        counts = accumulate(len(self.tokenizer.encode_suffix(piece)) for piece in pieces)
        longest = most * CHARACTERS_A_TOKEN // 2
        if len(text) > longest or any(count > most for count in counts):
            message = (
                f"the prompt is far longer than the context of {self.context} tokens "
                f"({self.context_advice}), and too long to count: the limit is {most} tokens "
                f"and {longest} characters"
            )
            raise ContextLengthExceeded(message, limit=self.context, prompt_tokens=most)

    def refuse_far_too_long(self, characters: int) -> None:
        """Refuse, without tokenizing it, a text that can't fit even in the longest tokens."""
        if characters > self.context * self.tokenizer.longest_token:
            raise ContextLengthExceeded(
                f"the prompt has {characters} characters, and is far longer than the context of "
                f"{self.context} tokens ({self.context_advice})",
                limit=self.context,
                prompt_tokens=max(characters // _USUAL_CHARACTERS_A_TOKEN, self.context),
            )

    def fit(
        self,
        request: Request,
        prompt: Sequence[int],
        make_parser: Callable[[], OutputParser],
        suffix: Sequence[int] = (),
    ) -> PreparedPrompt:
        """Check a prompt against the context and the vocabulary, and lower `max_tokens` to fit."""
        if not prompt and not suffix:
            raise InvalidRequest("the prompt is empty")
        if (length := len(prompt) + len(suffix)) >= self.context:
            raise ContextLengthExceeded(
                f"the prompt has {length} tokens, and the context of {self.context} "
                f"must hold the answer too ({self.context_advice})",
                limit=self.context,
                prompt_tokens=length,
            )
        vocab = self.bundle.architecture.vocab
        largest = max([*prompt, *suffix, *request.stop_ids, *(request.logit_bias or ())])
        if largest >= vocab:
            raise InvalidRequest(f"token id {largest} is outside the vocabulary of {vocab}")
        room, warning = min(self.context - length, self.longest_answer), None
        if request.open_ended:
            room = min(room, USUAL_FULL_CANVAS) if self.has_full_attention else room
        elif request.max_tokens > room:
            warning = f"max_tokens was lowered from {request.max_tokens} to the {room} that fit"
        else:
            room = request.max_tokens
        stop_ids = {*(() if request.ignore_eos else self.tokenizer.stop_ids), *request.stop_ids}
        prepared = PreparedPrompt(prompt, room, stop_ids, make_parser, suffix, warning=warning)
        if request.prediction:
            longest = self.context * CHARACTERS_A_TOKEN
            prepared.prediction = self.tokenizer.encode_literal(request.prediction[:longest])
        return prepared

    def heal(self, prompt: list[int], most: int) -> tuple[list[int], str, Constraint | None]:
        """Token healing: remove a last token of up to `most` characters, for the model to rewrite.

        Text that breaks off anywhere ends on a token that the model would seldom have chosen:
        a newline, say, that it writes together with the next line's indentation.
        """
        tokenizer = self.tokenizer
        can_heal = len(prompt) > 1 and prompt[-1] not in tokenizer.added_ids.values()
        if not (can_heal and tokenizer.follows_grammars):
            return prompt, "", None
        lead = tokenizer.bytes_of(prompt[-1]).decode(errors="replace")
        if "\ufffd" in lead or not 0 < len(lead) <= most:
            return prompt, "", None
        matcher = tokenizer.grammars.starting_with(lead)
        constraint = Constraint(tokenizer.size, self.tokenizer.stop_ids, matcher, prefix_only=True)
        return prompt[:-1], lead, constraint


def stop_stages(request: Request) -> list[Stage]:
    """The stage for stop strings. Structured output has none, since a cut would break it."""
    return [Stops(request.stop)] if request.stop and not request.is_structured else []


def first_tokens(tokenizer: Tokenizer, text: str, most: int) -> str:
    """The start of `text` that fits in `most` tokens, cut at a line's end if possible."""
    kept = text[: most * CHARACTERS_A_TOKEN]
    starts = tokenizer.token_starts(kept)
    kept = kept[: starts[most]] if len(starts) > most else kept
    return text if kept == text else kept[: kept.rfind("\n") + 1] or kept


def last_tokens(tokenizer: Tokenizer, text: str, most: int) -> str:
    """The end of `text` that fits in `most` tokens. The cut moves in steps, for prefix caching."""
    if most <= 0:
        return ""
    longest = most * CHARACTERS_A_TOKEN
    kept = text[_round_up(len(text) - longest, longest // 4) :]
    starts = tokenizer.token_starts(kept)
    if cut := _round_up(len(starts) - most, max(most // _STEPS, 1)):
        kept = kept[starts[cut] :]
    line, _, rest = kept.partition("\n")
    return rest if kept != text and len(line) < len(rest) else kept


def _round_up(count: int, step: int) -> int:
    return max(count + -count % step, 0)
