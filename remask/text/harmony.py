"""gpt-oss's Harmony format, in which an answer is a series of messages, each on a channel."""

import re
from collections.abc import Mapping, Sequence

from remask.text.output_parser import Decode, OutputParser
from remask.text.stages import Stage
from remask.text.tools.formats import HARMONY

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
STOPS = ("<|return|>", "<|call|>")  # these end the answer, where `END` ends only a message
TOKENS = (START, CHANNEL, "<|constrain|>", MESSAGE, END, *STOPS)
ASSISTANT = f"{START}assistant"
ANALYSIS, FINAL = f"{CHANNEL}analysis{MESSAGE}", f"{CHANNEL}final{MESSAGE}"


class HarmonyParser(OutputParser):
    """Reads each message's header, which says whether its body is thinking, text or a call.

    Headers are found by their tokens, so text that spells one stays text.
    """

    def __init__(
        self,
        decode: Decode,
        stages: Sequence[Stage],
        before: Sequence[int],
        spell: Decode,
        ids: Mapping[str, int],
    ) -> None:
        """`before` is the prompt if the answer continues a message. `spell` shows all tokens."""
        super().__init__(decode, stages, before)
        self._spell, self._ids, self._is_thought = spell, ids, False
        # A call's header can start with plain text: its recipient.
        self._header: list[int] | None = [] if self._calls and not before else None

    def add_thinking(self, tokens: Sequence[int], trims_answer: bool) -> None:
        self.add_answer(tokens)

    def add_answer(self, tokens: Sequence[int]) -> None:
        ids = self._ids
        for token in tokens:
            if self._header is not None:
                self._header.append(token)
                if token == ids[MESSAGE]:
                    self._open(self._spell(self._header))
            elif self._is_thought and token != ids[END]:
                super().add_thinking([token], trims_answer=False)
            elif token in (ids[END], ids[START], ids[CHANNEL]):
                self._header = [token]
            else:
                super().add_answer([token])

    def _open(self, header: str) -> None:
        recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
        self._header, self._is_thought = None, False
        if recipient and self._calls:
            self._add_text(HARMONY.tag + HARMONY.opening + recipient[1] + HARMONY.middle)
        elif recipient or "analysis" in header:  # a call to a tool that nobody offered is no answer
            self._is_thought, self._unsure = True, "\n\n"
        elif self.text:
            self._add_text("\n\n")
