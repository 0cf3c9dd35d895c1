"""Filters on an answer's decoded text. Their output doesn't depend on how it is chunked."""

from collections.abc import Callable, Sequence


class Stage:
    held = ""  # taken in, and neither passed on nor dropped yet
    stopped = False  # the answer is to end here
    may_stop = False

    def push(self, text: str) -> str:
        """Take in more text, and return the text that can now be passed on."""
        return text

    def flush(self, was_cut: bool) -> str:
        """What is left when the answer ends. `was_cut` says that it ran out of tokens."""
        rest, self.held = self.held, ""
        return rest


class Stops(Stage):
    """Ends the answer before the first stop string."""

    may_stop = True

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops

    def push(self, text: str) -> str:
        text = self.held + text
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.held, self.stopped = "", True
            return text[: min(found)]
        safe = start_of_partial(text, self._stops)
        self.held = text[safe:]
        return text[:safe]


class Skip(Stage):
    """Drops the first characters, which the model writes again from the prompt."""

    def __init__(self, count: int) -> None:
        self._count = count

    def push(self, text: str) -> str:
        rest, self._count = text[self._count :], max(self._count - len(text), 0)
        return rest


class Whole(Stage):
    """Holds the whole answer back, and at the end releases `finish(answer, was_cut)`."""

    def __init__(self, finish: Callable[[str, bool], str]) -> None:
        self._finish = finish

    def push(self, text: str) -> str:
        self.held += text
        return ""

    def flush(self, was_cut: bool) -> str:
        return self._finish(super().flush(was_cut), was_cut)


def start_of_partial(text: str, marks: Sequence[str]) -> int:
    """Where the longest end of `text` starts that could still grow into one of `marks`."""
    first = max(len(text) - max(map(len, marks)), 0)
    starts = (at for at in range(first, len(text)) if any(m.startswith(text[at:]) for m in marks))
    return next(starts, len(text))
