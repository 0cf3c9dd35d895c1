"""The device's copy of each running sequence's tokens, which passes with a `Carry` use."""

from collections import OrderedDict
from dataclasses import dataclass

from remask.forward import MAX_DRAFT_WIDTH
from remask.runtimes.base import RuntimeLimits
from remask.sampling import DeviceText

_SEPARATOR = -2  # matches no token, so that no n-gram runs from the prediction into the prompt


@dataclass(slots=True)
class Seat:
    """One sequence's words: the position of its last token, its prediction, and then its text."""

    start: int
    text: int  # the word of position 0. The prediction is at negative positions
    lookup_start: int
    uploaded: int  # up to this position

    def take_upload(self, text: DeviceText) -> tuple[int, list[int]]:
        """The tokens that the host has not yet sent, and the position of the first."""
        start, self.uploaded = self.uploaded, len(text.tokens)
        if start < 0:
            return start, [*text.prediction[: -start - 1], _SEPARATOR, *text.tokens]
        return start, text.tokens[start:]


class Seats:
    """Decides which words of the device's buffer belong to which sequence.

    The seat that was used longest ago is taken over. There are seats for two whole batches, so a
    sequence keeps its own from one step to the next. Otherwise its text is just uploaded again.
    """

    def __init__(self, limits: RuntimeLimits) -> None:
        self._count, self._slots = 2 * limits.sequences, limits.slots
        self._width = 2 * limits.slots + 2 * MAX_DRAFT_WIDTH
        self._seats: OrderedDict[DeviceText, Seat] = OrderedDict()
        self.words = self._count * self._width

    def of(self, text: DeviceText) -> Seat:
        if seat := self._seats.get(text):
            self._seats.move_to_end(text)
            return seat
        start = len(self._seats) * self._width
        if len(self._seats) == self._count:
            start = self._seats.popitem(last=False)[1].start
        lookup_start = -min(len(text.prediction) + 1, self._slots - 1)
        seat = self._seats[text] = Seat(start, start + self._slots, lookup_start, lookup_start)
        return seat
