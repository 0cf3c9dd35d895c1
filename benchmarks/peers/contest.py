"""Starts the peers, finds their best speculation, and has all players take turns."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

from benchmarks.peers import client
from benchmarks.peers.client import Answer, Body, ask, ask_together, decoding_rate

OURS, PLAIN, PREDICTED = "Remask", "Remask, autoregressive", "Remask, with prediction"

_FIRST_PORT, _CONTEXT = 18091, 1024
_NO_CACHE = {"cache_prompt": False}

Turns = dict[int, list[Answer]]  # a player's answers in each turn that it took
Results = dict[str, Turns]


class Peer(NamedTuple):
    command: Callable[[int, int], list[str]]  # for a number of slots, and each one's context
    speculations: Mapping[str, list[str]]  # the flags of each setting

    def running(
        self, setting: str | None, port: int, slots: int = 1, context: int = _CONTEXT
    ) -> AbstractContextManager[str]:
        flags = self.speculations[setting] if setting else []
        return client.running([*self.command(slots, context), *flags], port)


class Contest(NamedTuple):
    peers: Mapping[str, Peer]
    count_tokens: Callable[[str], int]
    strides: Mapping[str, int]  # A player that is named here takes only every n-th turn.

    def sweep(self, name: str, groups: Sequence[Sequence[Body]]) -> list[str]:
        """For each group of requests, the name of the peer's fastest speculation."""
        rates = {}
        for setting in self.peers[name].speculations:
            with self.peers[name].running(setting, _FIRST_PORT) as url:
                self._warm_up(url, _NO_CACHE)
                rates[setting] = [
                    decoding_rate([ask(url, {**b, **_NO_CACHE}, self.count_tokens) for b in group])
                    for group in groups
                ]
            found = (f"{rate:.1f}" for rate in rates[setting])
            print(f"sweep, {name}={setting}:", *found, file=sys.stderr)
        return [max(rates, key=lambda setting: rates[setting][n]) for n in range(len(groups))]

    def run(
        self,
        remasks: Mapping[str, tuple[str, Body]],
        turns: Sequence[Sequence[Body]],
        settings: Mapping[str, str] | None,
        predictions: Sequence[str] = (),
        context: int = _CONTEXT,
    ) -> Results:
        """A turn's requests are sent together. Peers start afresh, since some learn n-grams.

        `remasks` has a URL and extra fields for each. Without `settings`, no peer plays.
        """
        with ExitStack() as stack:
            players = dict(remasks)
            if settings is not None:
                for at, (name, peer) in enumerate(self.peers.items()):
                    for way in (None, settings[name]) if name in settings else (None,):
                        port = _FIRST_PORT + 2 * at + bool(way)
                        url = stack.enter_context(peer.running(way, port, len(turns[0]), context))
                        players[f"{name}, speculative" if way else name] = url, _NO_CACHE
            for url, extra in players.values():
                self._warm_up(url, extra)
            results: Results = {}
            for turn, bodies in enumerate(turns):
                if predictions:
                    given = {"type": "content", "content": predictions[turn]}
                    players[PREDICTED] = players[OURS][0], {"prediction": given}
                for name, (url, extra) in list(players.items())[:: -1 if turn % 2 else 1]:
                    if turn % self.strides.get(name, 1) == 0:
                        sent = [{**body, **extra} for body in bodies]
                        answers = ask_together(url, sent, self.count_tokens)
                        results.setdefault(name, {})[turn] = answers
        return results

    def _warm_up(self, url: str, extra: Body) -> None:
        ask(url, {**client.chat("Count to ten.", 8), **extra}, self.count_tokens)
