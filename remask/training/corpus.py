"""Generates an adapter's or a head's training data: the model's own answers, in batches."""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from remask.runtimes.autograd import Network, PaddedBatch
from remask.text.tokenizer import Tokenizer

ANSWER_TOKENS = 160
_PROMPT_TOKENS = 96
_CACHE_BYTES = 2 << 30
_MOST_ROWS, _PREFILL_ROWS = 192, 8
_MOST_PAIRS = 120_000
# First words for the prompts that a model writes for itself. Left alone, a chat model asks few
# questions about code or arithmetic, so most prompts are steered.
_GENERAL = (
    "", "", "", "", "What", "How", "Why", "Can you", "Explain", "Describe", "Write a", "Write an",
    "Give me", "List", "Compare", "Suggest", "Imagine", "I need", "I'm", "Create a", "Discuss",
    "What are the", "How do I", "Tell me about", "Draft a", "Summarize", "Rewrite", "Who",
)  # fmt: skip
_CODE = (
    "Write a Python function that", "Write a Python function to", "Write a function",
    "Write a program that", "Implement a", "Write a Python class", "Write a JavaScript function",
    "Write a SQL query", "How do I write a", "Given a list of", "Given a string", "Given an array",
    "Fix the bug in this code:\n```python\ndef", "Finish this code:\n```python\ndef",
    "Fill in the body of this function.\n\n```python\ndef", "Write a C++ function",
    "What does this code do?\n```python\n", "Implement the function below.\n```python\ndef",
)  # fmt: skip
_ARITHMETIC = (
    "A store sells", "A train travels", "A farmer has", "A school has", "A baker", "A recipe",
    "A company", "A rectangle", "There are", "If a", "Solve", "Calculate", "Find the", "How many",
)  # fmt: skip
_PEOPLE = ("Tom", "Anna", "John", "Sarah", "Omar", "Lily", "Ben", "Maria", "Ken", "Emma")
_DEEDS = ("has", "buys", "bought", "earns", "spends", "is saving", "reads", "sold", "has 3", "runs")


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int]


def count_pairs(examples: Sequence[Example], earlier: Iterable[Sequence[int]] = ()) -> np.ndarray:
    """Rows of (token, next token, count), for the commonest pairs in the answers."""
    counts = Counter(pair for example in examples for pair in pairwise(example.answer))
    counts.update({(int(first), int(second)): int(count) for first, second, count in earlier})
    return np.array([(*pair, count) for pair, count in counts.most_common(_MOST_PAIRS)])


class AnswerWriter:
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
        heat = [0.9] * count
        endings = roll_out(self._network, starts, heat, _PROMPT_TOKENS, self._stop_ids, seed)
        chats = []
        for opening, ending in zip(openings, endings, strict=True):
            text = opening + self._tokenizer.decode(ending)
            if ending[-1] not in self._stop_ids and "?" in text:  # it ran on past its question
                text = text[: text.rindex("?") + 1]
            chats.append([{"role": "user", "content": text.strip()}])
        return [self._tokenizer.encode_chat(chat) for chat in chats]

    def answer(self, prompts: Sequence[list[int]], seed: int) -> list[Example]:
        """Most answers are greedy and some sampled, like those that a server gives."""
        chance = random.Random(seed)
        prompts = sorted(prompts, key=len)
        heat = [chance.choice([0.0, 0.0, 0.75]) for _ in prompts]
        answers = roll_out(self._network, prompts, heat, ANSWER_TOKENS, self._stop_ids, seed)
        examples = [Example(*pair) for pair in zip(prompts, answers, strict=True)]
        chance.shuffle(examples)
        return examples


@torch.inference_mode()
def roll_out(
    network: Network,
    prompts: Sequence[list[int]],
    temperatures: Sequence[float],
    max_tokens: int,
    stop_ids: Collection[int],
    seed: int,
) -> list[list[int]]:
    """Continue each prompt. A continuation that reaches a stop id includes it."""
    a, device = network.architecture, network.device
    generator = torch.Generator(device).manual_seed(seed)
    longest = max(map(len, prompts))
    max_tokens = min(max_tokens, a.max_positions - longest)
    # Prompts are padded on the left, so that every row writes to the same slot.
    padding = torch.tensor([longest - len(prompt) for prompt in prompts], device=device)
    ids = torch.tensor([[0] * (longest - len(p)) + p for p in prompts], device=device)
    shape = (a.layers, 2, len(prompts), a.kv_heads, longest + max_tokens, a.head_dim)
    cache = torch.zeros(shape, device=device, dtype=network.dtype)
    prefilled = []
    for row in range(0, len(prompts), _PREFILL_ROWS):
        own = slice(row, row + _PREFILL_ROWS)
        start = int(padding[own].min())
        prefilled.append(_forward(network, ids[own, start:], start, padding[own], cache[:, :, own]))
    logits = torch.cat(prefilled)
    heat = torch.tensor(temperatures, device=device)
    outputs: list[list[int]] = [[] for _ in prompts]
    live = list(range(len(prompts)))
    for slot in range(longest, longest + max_tokens):
        tokens = _sample(logits, heat[live], generator)
        for row, token in zip(live, tokens.tolist(), strict=True):
            outputs[row].append(token)
        for index in reversed(range(len(live))):
            if outputs[live[index]][-1] in stop_ids:  # the last live row takes its place
                last = len(live) - 1
                cache[:, :, index] = cache[:, :, last]
                for column in (tokens, padding):
                    column[index] = column[last]
                live[index] = live[last]
                live.pop()
        if not live:
            break
        rows = len(live)
        logits = _forward(network, tokens[:rows, None], slot, padding[:rows], cache[:, :, :rows])
    return outputs


def _forward(network: Network, ids: Tensor, start: int, padding: Tensor, cache: Tensor) -> Tensor:
    """Write `ids` to the slots from `start`, and return each row's last logits."""
    first, end = int(padding.min()), start + ids.shape[1]
    slots = torch.arange(first, end, device=ids.device)
    new = slots[start - first :]
    visible = (slots <= new[:, None]) & (slots >= padding[:, None, None])
    positions = (slots - padding[:, None]).clamp(min=0)

    def memory(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = cache[layer, ..., first:end, :]
        keys[:, :, -len(new) :], values[:, :, -len(new) :] = k, v
        return keys, values

    batch = PaddedBatch(ids, positions[:, -len(new) :], visible, positions, memory, np.s_[:, -1])
    return network.logits(batch)


def _sample(logits: Tensor, temperatures: Tensor, generator: torch.Generator) -> Tensor:
    """Sample from the top 40 tokens, since the tail would only add noise to the data."""
    top = logits.topk(min(40, logits.shape[-1]))
    weights = (top.values / temperatures[:, None].clamp(min=1e-4)).softmax(-1)
    return top.indices.gather(1, torch.multinomial(weights, 1, generator=generator))[:, 0]


def choose_opening(chance: random.Random) -> str:
    story = f"{chance.choice(_PEOPLE)} {chance.choice(_DEEDS)}"
    kinds = [chance.choice(_GENERAL), chance.choice(_CODE), chance.choice(_ARITHMETIC), story]
    return chance.choices(kinds, weights=[42, 30, 13, 15])[0]
