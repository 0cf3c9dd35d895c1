"""What all tasks share: fitting a prompt and an answer into the model's context."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from remask.bundle.bundle import Bundle
from remask.text.grammar.constraint import Constraint
from remask.text.grammar.repetition import ExitTokens
from remask.text.output_parser import OutputParser
from remask.text.stages import Stage, Stops
from remask.text.tokenizer import Tokenizer
from remask_client import ContextLengthExceeded, InvalidRequest, Request

# Under full attention every pass carries every mask, and can need logits at all of them.
LONGEST_FULL_CANVAS = 1024
USUAL_FULL_CANVAS = 256
CHARACTERS_A_TOKEN = 16  # far above the mean of any ordinary text
_ALWAYS_COUNTED = 2**18  # tokens
_PIECE = 2**15  # characters


@dataclass
class PreparedPrompt:
    """What the model is given for a request, and how its answer is constrained and parsed."""

    prompt: Sequence[int]
    max_tokens: int
    stop_ids: Collection[int]
    parser: OutputParser
    suffix: Sequence[int] = ()
    constraint: Constraint | None = None
    prediction: Sequence[int] = ()
    warning: str | None = None
    healed: int = 0  # characters at the prompt's end that the answer's tokens spell again


@dataclass
class Model:
    bundle: Bundle
    tokenizer: Tokenizer
    context: int
    context_advice: str = "see --max-context"  # for an error about a prompt's length

    @cached_property
    def exits(self) -> ExitTokens:
        return ExitTokens.among(list(map(self.tokenizer.bytes_of, range(self.tokenizer.size))))

    @property
    def has_full_attention(self) -> bool:
        return self.bundle.decoding.attention == "full"

    @property
    def longest_answer(self) -> int:
        return min(
            self.context - 1, LONGEST_FULL_CANVAS if self.has_full_attention else self.context
        )

    @property
    def most_counted(self) -> int:
        """The most tokens to encode or decode at once. Each takes some 200 bytes meanwhile."""
        return max(_ALWAYS_COUNTED, 2 * self.context)

    def refuse_uncountable(self, text: str) -> None:
        """Counts in pieces, which takes little memory and is nearly exact."""
        most = self.most_counted
        if len(text.encode(errors="replace")) <= most:  # a token has at least a byte
            return
        pieces = (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
        counts = accumulate(len(self.tokenizer.encode_suffix(piece)) for piece in pieces)
        longest = most * CHARACTERS_A_TOKEN // 2
        if len(text) > longest or any(count > most for count in counts):
            raise ContextLengthExceeded(
                f"the prompt is far longer than the context of {self.context} tokens "
                f"({self.context_advice}), and too long to count: the limit is {most} tokens "
                f"and {longest} characters"
            )

    def refuse_far_too_long(self, characters: int) -> None:
        """A text that can't fit, however it is tokenised, is refused without that work."""
        if characters > self.context * self.tokenizer.longest_token:
            raise ContextLengthExceeded(
                f"the prompt has {characters} characters, and is far longer than the context of "
                f"{self.context} tokens ({self.context_advice})"
            )

    def fit(
        self,
        request: Request,
        prompt: Sequence[int],
        parser: OutputParser,
        suffix: Sequence[int] = (),
    ) -> PreparedPrompt:
        """Checked against the model, with as much of `max_tokens` as there is room for."""
        if not prompt and not suffix:
            raise InvalidRequest("the prompt is empty")
        if (length := len(prompt) + len(suffix)) >= self.context:
            raise ContextLengthExceeded(
                f"the prompt has {length} tokens, and the context of {self.context} "
                f"must hold the answer too ({self.context_advice})"
            )
        vocab = self.bundle.architecture.vocab
        if (
            largest := max([*prompt, *suffix, *request.stop_ids, *(request.logit_bias or ())])
        ) >= vocab:
            raise InvalidRequest(f"token id {largest} is outside the vocabulary of {vocab}")
        room, warning = min(self.context - length, self.longest_answer), None
        if request.open_ended:
            room = min(room, USUAL_FULL_CANVAS) if self.has_full_attention else room
        elif request.max_tokens > room:
            warning = f"max_tokens was lowered from {request.max_tokens} to the {room} that fit"
        else:
            room = request.max_tokens
        stop_ids = {*(() if request.ignore_eos else self.bundle.stop_ids), *request.stop_ids}
        prepared = PreparedPrompt(prompt, room, stop_ids, parser, suffix, warning=warning)
        if request.prediction:
            longest = self.context * CHARACTERS_A_TOKEN
            prepared.prediction = self.tokenizer.encode_literal(request.prediction[:longest])
        return prepared

    def heal(self, prompt: list[int], most: int) -> tuple[list[int], str, Constraint | None]:
        """Take back a last token of at most `most` characters, for the model to write again.

        Text that breaks off anywhere ends on a token that the model would seldom have chosen:
        a newline, say, that it writes together with the next line's indentation.
        """
        tokenizer = self.tokenizer
        if (
            len(prompt) < 2
            or prompt[-1] in tokenizer.added_ids.values()
            or not tokenizer.follows_grammars
        ):
            return prompt, "", None
        lead = tokenizer.bytes_of(prompt[-1]).decode(errors="replace")
        if "\ufffd" in lead or not 0 < len(lead) <= most:
            return prompt, "", None
        matcher = tokenizer.grammars.starting_with(lead)
        return (
            prompt[:-1],
            lead,
            Constraint(tokenizer.size, self.bundle.stop_ids, matcher, prefix_only=True),
        )


def stops_of(request: Request) -> list[Stage]:
    """A stop string inside a schema would leave an invalid answer that looks finished."""
    return [Stops(request.stop)] if request.stop and not request.is_structured else []
