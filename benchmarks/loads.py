"""The default strategy against `autoregressive`, at each number of streams.

Two engines write the same answers, and whichever is behind takes the next pass while the other's
clock stands still. So both meet the same machine, however quickly its speed drifts.
"""

import argparse
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.client import OWN_PROMPTS
from remask import Engine
from remask.engine import sequence
from remask.forward import ForwardBatch
from remask.text.input_files.prompt_file import read_prompts
from remask_client import Request


class Runner:
    rival: "Runner"

    def __init__(self, turn: threading.Condition, **options: Any) -> None:
        """It reuses no prefix, so that every prompt is computed whole."""
        self.engine = Engine.load(prefix_cache_mb=0, max_wait=3600, **options)
        runtime, self._turn = self.engine._runtime, turn
        self._run, runtime.run = runtime.run, self._run_in_turn  # type: ignore[method-assign]
        self.sequences: list[sequence.Sequence] = []
        self.seconds = 0.0
        self._resumed: float | None = None  # while its clock runs

    @property
    def is_done(self) -> bool:
        return self._resumed is None and all(each.ended for each in self.sequences)

    @property
    def answers(self) -> list[list[int]]:
        return [each.tokens[each.state.prompt_length :] for each in self.sequences]

    def enter(self, prompts: Sequence[list[int]], **options: Any) -> None:
        requests = [Request.of(prompt=prompt, **options) for prompt in prompts]
        self.sequences, self.seconds = [self.engine.submit(r, self._on_post) for r in requests], 0.0

    def _run_in_turn(self, batch: ForwardBatch) -> Any:
        self._pause()
        with self._turn:
            self._turn.wait_for(self._may_go)
            self._resumed = time.perf_counter()
        return self._run(batch)

    def _may_go(self) -> bool:
        rival = self.rival
        return rival.is_done or (rival._resumed is None and self._progress() <= rival._progress())

    def _progress(self) -> int:
        return sum(len(s.tokens) if s.ended else s.table.computed for s in self.sequences)

    def _on_post(self) -> None:
        if all(each.ended for each in self.sequences):
            self._pause()

    def _pause(self) -> None:
        with self._turn:
            if self._resumed is not None:
                self.seconds += time.perf_counter() - self._resumed
            self._resumed = None
            self._turn.notify_all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, default=OWN_PROMPTS, help="text or JSON Lines")
    parser.add_argument("--model", help="a hub id, a folder or a bundle")
    parser.add_argument("--precision")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--rounds", type=int, default=3, help="at 4 streams; fewer get more")
    parser.add_argument("--temperature", type=float, default=0)
    arguments = parser.parse_args()
    turn, chance = threading.Condition(), np.random.default_rng(0)
    loading = {"model": arguments.model, "precision": arguments.precision}
    ours, plain = (
        Runner(turn, max_batch=max(arguments.streams), drafter=drafter, **loading)
        for drafter in (True, False)
    )
    ours.rival, plain.rival = plain, ours
    prompts = [
        ours.engine.tokenizer.encode_chat(p.messages) for p in read_prompts(arguments.prompts)
    ]
    print("| Streams | Tokens/s | `autoregressive` | Ratio | Its lowest |\n|---|---|---|---|---|")
    for streams in arguments.streams:
        rounds = []
        for seed in range(arguments.rounds * max(4 // streams, 1)):
            group = [prompts[n] for n in chance.choice(len(prompts), streams)]
            options = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
            with turn:
                ours.enter(group, seed=seed, **options)
                plain.enter(group, strategy="autoregressive", seed=seed, **options)
                turn.wait_for(lambda: ours.is_done and plain.is_done)
            if ours.answers != plain.answers:
                print(f"The texts differ, at {streams} streams with the seed {seed}")
            rounds.append([sum(map(len, ours.answers)), ours.seconds, plain.seconds])
        tokens, own, other = np.transpose(rounds)
        cells = [f"{tokens.sum() / each.sum():.0f}" for each in (own, other)]
        cells += [f"{ratio:.2f}" for ratio in (other.sum() / own.sum(), min(other / own))]
        print(f"| {streams} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
