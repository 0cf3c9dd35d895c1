"""The pool of recurrent states, and the snapshots among them that the prefix cache keeps.

A pass reads one state and writes another, and a state never changes once it is written. So taking a
snapshot, restoring one and sharing one all copy nothing. A state's log lets a text go on from any
of its last positions, and not only from its end.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from remask.engine.cache.pages import common_length
from remask.forward import ForwardPass, StateUpdate
from remask.program.caches import LOGGED_POSITIONS

# A prompt's passes leave this many of its tokens in the log. The next turn of a chat can differ
# from there on, since a template drops the thought that its generation prompt has opened.
PROMPT_TAIL = 32


@dataclass(eq=False, slots=True)
class State:
    index: int  # in the runtime's pool
    start: int  # the position before which its matrices stand
    references: int = 1  # of sequences, and of the prefix cache


NO_TEXT = State(0, 0, 1 << 62)  # all zeros, and never freed


@dataclass(slots=True)
class HeldStates:
    """One sequence's states."""

    current: State = NO_TEXT
    written: State | None = None  # by the pass that was last scheduled, until that is committed


class _Key(NamedTuple):
    scope: bytes
    folded: bytes  # the tokens that are in its matrices
    logged: tuple[int, ...]


class StatePool:
    """Each sequence can always have two states, since the pool has `most_cached` more."""

    def __init__(self, size: int, most_cached: int) -> None:
        self._free, self._most_cached = list(reversed(range(1, size))), most_cached
        self._snapshots = OrderedDict[_Key, State]()  # the next to be evicted first

    @property
    def num_cached(self) -> int:
        return len(self._snapshots)

    def match(self, scope: bytes, tokens: Sequence[int], length: int) -> tuple[int, State]:
        """The longest prefix of the first `length` tokens that a snapshot can go on from."""
        text, best = array("i", tokens[:length]).tobytes(), (0, NO_TEXT)
        for key, state in self._snapshots.items():
            if key.scope == scope and text.startswith(key.folded):
                ours = tokens[state.start : min(length, state.start + len(key.logged))]
                if (reach := state.start + common_length(key.logged, ours)) > best[0]:
                    best = reach, state
        return best

    def open(self, held: HeldStates, state: State) -> None:
        state.references += 1
        held.current = state
        for key in [key for key, each in self._snapshots.items() if each is state]:
            self._snapshots.move_to_end(key)

    def bind(self, held: HeldStates, step: ForwardPass, known: int, is_prompt: bool) -> None:
        """Give a pass its `state_update`. Only the `known` tokens of its text can't be rejected."""
        if step.is_ahead:  # it goes on from the pass that is still running
            self._advance(held)
        source, target = held.current, held.written or State(self._free.pop(), 0)
        last = min(step.end, known) - 1
        target.start = max(
            source.start, last - PROMPT_TAIL * is_prompt, step.end - LOGGED_POSITIONS
        )
        held.written = target
        step.state_update = StateUpdate(source.index, source.start, target.index, target.start)

    def commit(self, held: HeldStates, ran: ForwardPass) -> None:
        if held.written and ran.state_update and ran.state_update.target == held.written.index:
            self._advance(held)

    def keep(self, state: State, scope: bytes, tokens: Sequence[int], is_likely: bool) -> None:
        """Make a snapshot of a state that holds `tokens`. An unlikely one is evicted first."""
        if not self._most_cached or state is NO_TEXT:
            return
        key = _Key(scope, array("i", tokens[: state.start]).tobytes(), tuple(tokens[state.start :]))
        if key not in self._snapshots:
            state.references += 1
            if len(self._snapshots) == self._most_cached:
                self._drop(self._snapshots.popitem(last=False)[1])
            self._snapshots[key] = state
            self._snapshots.move_to_end(key, last=is_likely)

    def release(self, held: HeldStates) -> None:
        for state in filter(None, (held.written, held.current)):
            self._drop(state)
        held.current, held.written = NO_TEXT, None

    def _advance(self, held: HeldStates) -> None:
        assert held.written
        self._drop(held.current)
        held.current, held.written = held.written, None

    def _drop(self, state: State) -> None:
        state.references -= 1
        if not state.references:
            self._free.append(state.index)
