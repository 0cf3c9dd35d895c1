"""`remask adapt`: have the model write answers, train the adapter on them, and report."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from remask.errors import ModelError
from remask.text.input_files.prompt_file import Prompt
from remask.text.tokenizer import Tokenizer
from remask.training.corpus import ANSWER_TOKENS, Author, Example, count_pairs
from remask.training.hardware import load_for_training
from remask.training.trainer import Trainer
from remask.training.workspace import SAVE_EVERY_SECONDS, Tally, Workspace
from remask_client.errors import InvalidRequest
from remask_export.adapter import ADAPTER_FILE, Adapter
from remask_export.checkpoint.checkpoint import Checkpoint

_WRITING_SHARE = 0.2  # of the time budget
_FIRST_BATCH = 8
_HOLD_OUT_EVERY, _MOST_HELD_OUT = 16, 48
_LONGEST_PROMPT = 2048

# Takes the seconds of the budget that are spent, and a line on the work in hand.
Progress = Callable[[float, str], None]


class Resumable(Protocol):
    """A trainer of an adapter or of a head."""

    def step(self, examples: Sequence[Example], step: int, done: float) -> tuple[float, int]: ...

    def state(self) -> dict[str, Tensor]: ...

    def restore(self, state: dict[str, Tensor]) -> None: ...


@dataclass(frozen=True)
class Report:
    adapter: Adapter
    answers: int
    held_out: int
    tally: Tally
    accuracy: list[float]  # on held-out answers, for each mask of a block


def adapt(
    checkpoint: Checkpoint,
    folder: Path,
    *,
    seconds: float,
    prompts: Sequence[Prompt] | None = None,
    encoded: Sequence[list[int]] = (),
    rank: int = 16,
    masks: int = 4,
    start: Adapter | None = None,
    progress: Progress = lambda spent, status: None,
) -> Report:
    """Write an adapter to `folder`, going on from any earlier run there.

    `seconds` is the budget of all runs together. Prompts may be `encoded` already. With `start`,
    training goes on from that adapter, at its rank and masks; with no budget, it is only copied.
    """
    tokenizer, architecture = Tokenizer(checkpoint.vocabulary), checkpoint.architecture
    given = encode_prompts(prompts, tokenizer, architecture.max_positions) if prompts else None
    if len(distinct := dict.fromkeys(map(tuple, encoded))) > 1:
        given = list(map(list, distinct))
    known = start.read(architecture) if start else {}
    if start:
        rank, masks = len(known["layers.0.qkv.a"]), start.masks
    identity = {
        "weights": checkpoint.origin.fingerprint,
        "prompts": given and hashlib.sha256(repr(given).encode()).hexdigest(),
        "rank": rank,
        "masks": masks,
    }
    adapter = Adapter(folder / ADAPTER_FILE, checkpoint.origin, masks)
    with Workspace.claim(folder, identity) as work:
        if start and not seconds:
            if not adapter.path.exists():
                adapter.write(known, start.pairs())
            return Report(adapter, 0, 0, Tally(), [])
        network = load_for_training(checkpoint)
        author = Author(network, tokenizer, checkpoint.vocabulary.stop_ids)
        write_answers(author, work, given, seconds * _WRITING_SHARE, progress)
        training, held_out = split(work.examples)
        trainer = Trainer(network, rank, masks)
        if start:
            trainer.start_from(known)
        tally = train(trainer, training, work, seconds, progress)
        # Only now, so that a server never picks up a half-trained adapter.
        adapter.write(trainer.lora.arrays(), count_pairs(training, start.pairs() if start else ()))
        progress(seconds, "measuring on held-out answers")
        return Report(adapter, len(training), len(held_out), tally, trainer.accuracy(held_out))


def encode_prompts(
    prompts: Sequence[Prompt], tokenizer: Tokenizer, max_positions: int
) -> list[list[int]]:
    """Each prompt once, since a repeat could be both trained on and held out."""
    longest = min(_LONGEST_PROMPT, max(max_positions - ANSWER_TOKENS, max_positions // 2))
    encoded: dict[tuple[int, ...], None] = {}
    for line, chat in prompts:
        ids = (
            tokenizer.encode_chat(chat)
            if tokenizer.can_chat
            else tokenizer.encode(chat[-1]["content"])
        )
        if len(ids) > longest:
            raise InvalidRequest(f"the prompt on line {line} has {len(ids)} tokens, over {longest}")
        encoded[tuple(ids)] = None
    if len(encoded) < 2:
        raise InvalidRequest("give at least two different prompts: one is held out for the report")
    return [list(ids) for ids in encoded]


def write_answers(
    author: Author,
    work: Workspace,
    given: list[list[int]] | None,
    seconds: float,
    progress: Progress,
) -> None:
    """Batches start small and grow while the budget has room for them."""
    largest = author.batch_size(max(map(len, given))) if given else author.batch_size()
    while True:
        count = len(work.examples)
        size = _FIRST_BATCH
        if count:
            affordable = int((seconds - work.writing_seconds) * count / work.writing_seconds)
            size = min(4 * count, affordable)
        if size < _FIRST_BATCH or (given and count == len(given)):
            return
        progress(work.writing_seconds, f"writing answers: {count} so far")
        began, size = time.monotonic(), min(size, largest)
        prompts = given[count : count + size] if given else author.invent_prompts(size, seed=count)
        work.add_examples(author.answer(prompts, seed=count), time.monotonic() - began)


def split(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    usable = [example for example in examples if len(example.answer) > 1]
    if len(usable) < 2:
        raise ModelError("the model's answers are empty, so there is nothing to learn from")
    held_out = usable[::_HOLD_OUT_EVERY][:_MOST_HELD_OUT]
    asked = {tuple(example.prompt) for example in held_out}
    training = [example for example in usable if tuple(example.prompt) not in asked]
    if not training:
        raise ModelError("the model writes just one prompt for itself: give some with --prompts")
    return training, held_out


def train(
    trainer: Resumable,
    examples: Sequence[Example],
    work: Workspace,
    budget: float,
    progress: Progress,
) -> Tally:
    state, tally = work.load_state()
    trainer.restore(state)
    seconds = max(budget - work.writing_seconds, budget / 2)
    saved = tally.seconds
    while tally.seconds < seconds:
        began = time.monotonic()
        loss, masks = trainer.step(examples, tally.steps, tally.seconds / seconds)
        tally.steps += 1
        tally.masks += masks
        tally.seconds += time.monotonic() - began
        progress(budget - seconds + tally.seconds, f"training: step {tally.steps}, loss {loss:.2f}")
        if tally.seconds >= min(saved + SAVE_EVERY_SECONDS, seconds):
            work.save_state(trainer.state(), tally)
            saved = tally.seconds
    return tally
