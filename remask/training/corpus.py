"""The model's own answers, to its own prompts or the user's, written a batch at a time."""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from remask.runtimes.autograd import Network
from remask.text.tokenizer import Tokenizer
from remask.training.rollout import roll_out
from remask.training.seed_prompts import choose_opening

ANSWER_TOKENS = 160
_PROMPT_TOKENS = 96
_CACHE_BYTES = 2 << 30
_MOST_ROWS = 192
_MOST_PAIRS = 120_000


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int]


def count_pairs(examples: Sequence[Example], earlier: Iterable[Sequence[int]] = ()) -> np.ndarray:
    """Rows of (token, next token, count), for the commonest pairs in the answers."""
    counts = Counter(pair for example in examples for pair in pairwise(example.answer))
    counts.update({(int(first), int(second)): int(count) for first, second, count in earlier})
    return np.array([(*pair, count) for pair, count in counts.most_common(_MOST_PAIRS)])


class Author:
    def __init__(self, network: Network, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self._network, self._tokenizer, self._stop_ids = network, tokenizer, stop_ids

    def batch_size(self, prompt_tokens: int = 2 * _PROMPT_TOKENS) -> int:
        network = self._network
        token_bytes = network.architecture.cache_values_per_token * network.dtype.itemsize
        rows = _CACHE_BYTES // (token_bytes * (prompt_tokens + ANSWER_TOKENS))
        return max(1, min(_MOST_ROWS, rows))

    def invent_prompts(self, count: int, seed: int) -> list[list[int]]:
        chance = random.Random(seed)
        openings = [choose_opening(chance) for _ in range(count)]
        if not self._tokenizer.can_chat:
            return [self._tokenizer.encode(opening or "The") for opening in openings]
        starts = [self._tokenizer.open_user_turn(opening) for opening in openings]
        endings = self._continue(starts, [0.9] * count, _PROMPT_TOKENS, seed)
        chats = []
        for opening, ending in zip(openings, endings, strict=True):
            text = opening + self._tokenizer.decode(ending)
            if ending[-1] not in self._stop_ids and "?" in text:  # it ran on past its question
                text = text[: text.rindex("?") + 1]
            chats.append([{"role": "user", "content": text.strip()}])
        return [self._tokenizer.encode_chat(chat) for chat in chats]

    def answer(self, prompts: Sequence[list[int]], seed: int) -> list[Example]:
        """Most answers are greedy and some sampled, as they are in service."""
        chance = random.Random(seed)
        prompts = sorted(prompts, key=len)
        temperatures = [chance.choice([0.0, 0.0, 0.75]) for _ in prompts]
        answers = self._continue(prompts, temperatures, ANSWER_TOKENS, seed)
        examples = [Example(*pair) for pair in zip(prompts, answers, strict=True)]
        chance.shuffle(examples)
        return examples

    def _continue(
        self,
        prompts: Sequence[list[int]],
        temperatures: Sequence[float],
        max_tokens: int,
        seed: int,
    ) -> list[list[int]]:
        room = self._network.architecture.max_positions - max(map(len, prompts))
        return roll_out(
            self._network, prompts, temperatures, min(max_tokens, room), self._stop_ids, seed
        )
