"""What all tasks share: fitting a prompt and an answer into the model's context."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from remask.decoding.canvas import Brief
from remask.decoding.guide import Guide
from remask.decoding.loops import Exits
from remask.text.codec import Codec
from remask.text.stages import Stage, Stops
from remask.text.transcript import Transcript
from remask_client import ContextLengthExceeded, InvalidRequest, Request
from remask_export import Bundle

# Under full attention every pass carries every mask, and can read logits at all of them.
LONGEST_FULL_CANVAS = 1024
USUAL_FULL_CANVAS = 256


@dataclass
class Model:
    bundle: Bundle
    codec: Codec
    context: int

    @cached_property
    def exits(self) -> Exits:
        return Exits.among(list(map(self.codec.bytes_of, range(self.codec.size))))

    @property
    def sees_ahead(self) -> bool:
        return self.bundle.decoding.attention == "full"

    @property
    def longest_answer(self) -> int:
        return min(self.context - 1, LONGEST_FULL_CANVAS if self.sees_ahead else self.context)

    def refuse_far_too_long(self, characters: int) -> None:
        """A text that can't fit, however it is tokenised, is refused without that work."""
        if characters > self.context * self.codec.longest_token:
            raise ContextLengthExceeded(
                f"the prompt is far longer than the context of {self.context} tokens "
                "(see --max-context)"
            )

    def brief(
        self,
        request: Request,
        prompt: Sequence[int],
        transcript: Transcript,
        suffix: Sequence[int] = (),
    ) -> Brief:
        """Checked against the model, with as much of `max_tokens` as there is room for."""
        if not prompt and not suffix:
            raise InvalidRequest("the prompt is empty")
        if (length := len(prompt) + len(suffix)) >= self.context:
            raise ContextLengthExceeded(
                f"the prompt has {length} tokens, and the context of {self.context} "
                "must hold the answer too (see --max-context)"
            )
        vocab = self.bundle.architecture.vocab
        if (largest := max([*prompt, *suffix, *request.stop_ids])) >= vocab:
            raise InvalidRequest(f"token id {largest} is outside the vocabulary of {vocab}")
        room, warning = min(self.context - length, self.longest_answer), None
        if request.open_ended:
            room = min(room, USUAL_FULL_CANVAS) if self.sees_ahead else room
        elif request.max_tokens > room:
            warning = f"max_tokens was lowered from {request.max_tokens} to the {room} that fit"
        else:
            room = request.max_tokens
        stop_ids = {*self.bundle.stop_ids, *request.stop_ids}
        brief = Brief(prompt, room, stop_ids, transcript, suffix, warning=warning)
        if request.prediction:
            longest = self.context * self.codec.longest_token
            brief.prediction = self.codec.encode_literal(request.prediction[:longest])
        return brief

    def heal(self, prompt: list[int], most: int) -> tuple[list[int], str, Guide | None]:
        """Take back a last token of at most `most` characters, for the model to write again.

        Text that breaks off anywhere ends on a token that the model would seldom have chosen:
        a newline, say, that it writes together with the next line's indentation.
        """
        codec = self.codec
        if len(prompt) < 2 or prompt[-1] in codec.added_ids.values() or not codec.follows_grammars:
            return prompt, "", None
        lead = codec.bytes_of(prompt[-1]).decode(errors="replace")
        if "\ufffd" in lead or not 0 < len(lead) <= most:
            return prompt, "", None
        matcher = codec.grammars.starting_with(lead)
        return prompt[:-1], lead, Guide(codec.size, self.bundle.stop_ids, matcher, lets_go=True)


def stops_of(request: Request) -> list[Stage]:
    """A stop string inside a schema would leave an invalid answer that looks finished."""
    return [Stops(request.stop)] if request.stop and not request.is_structured else []
