"""`remask adapt`: has the model write answers, trains an adapter or a head on them, and reports."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from remask.bundle.files import read_json
from remask.errors import ModelError
from remask.runtimes.autograd import Network
from remask.text.input_files.prompt_file import Prompt
from remask.text.tokenizer import Tokenizer
from remask.training.adapter_trainer import AdapterTrainer
from remask.training.corpus import ANSWER_TOKENS, AnswerWriter, Example, count_pairs
from remask.training.head_trainer import HeadTrainer, design_head
from remask.training.trainer import DraftTrainer, load_for_training
from remask.training.workspace import SAVE_EVERY_SECONDS, Tally, Workspace
from remask_client.errors import InvalidRequest
from remask_export.adapter import ADAPTER_FILE, Adapter
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.draft_head import publish

# The share of the time budget for writing answers. A head starts at random, so it needs more text.
_ADAPTER_WRITING_SHARE, _HEAD_WRITING_SHARE = 0.2, 0.4
_FIRST_BATCH = 8
_HOLD_OUT_EVERY, _MOST_HELD_OUT = 16, 48
_LONGEST_PROMPT = 2048

# Takes the seconds of the budget that are spent, and a status line.
Progress = Callable[[float, str], None]


@dataclass(frozen=True)
class Report:
    answers: int
    held_out: int
    tally: Tally
    accuracy: Sequence[float]  # on held-out answers, for each place in a block
    untrained: Sequence[float] = ()  # the same before training, for a head

    def card(self, checkpoint: Checkpoint, command: str) -> str:
        """The text of `CARD.md`: how it was made, and how well it drafts."""
        kind = "DFlash head" if self.untrained else "Denoising adapter"
        columns = {"Right before training": self.untrained} if self.untrained else {}
        columns["Right"] = self.accuracy
        rows = ""
        for place, shares in enumerate(zip(*columns.values(), strict=True), 1):
            rows += f"| {place} | {' | '.join(f'{share:.1%}' for share in shares)} |\n"
        tally = self.tally
        return f"""\
# {kind} for {checkpoint.origin.model}

- Base revision: `{checkpoint.origin.revision}`
- Command: `{command}`
- Data: {self.answers} answers that the base model wrote itself
- Training: {tally.steps} steps over {tally.masks} masks, in {tally.seconds / 60:.1f} minutes

On {self.held_out} held-out answers, how often a mask's top token is the base model's:

| Mask of the block | {" | ".join(columns)} |
|---|{"---|" * len(columns)}
{rows}"""


def adapt(
    checkpoint: Checkpoint,
    folder: Path,
    *,
    seconds: float,
    prompts: Sequence[list[int]] = (),
    rank: int = 16,
    masks: int = 4,
    start: Adapter | None = None,
    progress: Progress = lambda spent, status: None,
) -> Report:
    """Write an adapter to `folder`, resuming any earlier run there.

    `seconds` is the budget of all runs together. With `start`, training continues from that
    adapter, at its rank and masks; with no budget, it is only copied.
    """
    known = start.read(checkpoint.architecture) if start else {}
    if start:
        rank, masks = len(known["layers.0.qkv.a"]), start.masks
    adapter, given = Adapter(folder / ADAPTER_FILE, checkpoint.origin, masks), _distinct(prompts)
    identity = _identity(checkpoint, given) | {"rank": rank, "masks": masks}
    with Workspace.claim(folder, identity) as work:
        if start and not seconds:
            if not adapter.path.exists():
                adapter.write(known, start.pairs())
            return Report(0, 0, Tally(), [])
        network = load_for_training(checkpoint)
        _write_answers(checkpoint, network, work, given, seconds * _ADAPTER_WRITING_SHARE, progress)
        training, held_out = _split(work.examples)
        trainer = AdapterTrainer(network, rank, masks)
        if start:
            trainer.restore({f"{name}/weight": torch.from_numpy(w) for name, w in known.items()})
            trainer.peak_rate /= 4  # smaller steps keep more of what it has learnt
        tally = _train(trainer, training, work, seconds, progress)
        # It is written only at the end, so that a server never loads a half-trained adapter.
        adapter.write(trainer.arrays(), count_pairs(training, start.pairs() if start else ()))
        return Report(len(training), len(held_out), tally, trainer.accuracy(held_out))


def adapt_head(
    checkpoint: Checkpoint,
    folder: Path,
    *,
    seconds: float,
    prompts: Sequence[list[int]] = (),
    layers: int = 2,
    block_size: int = 8,
    progress: Progress = lambda spent, status: None,
) -> Report:
    """As `adapt`, for a DFlash head."""
    head, given = design_head(checkpoint, layers, block_size), _distinct(prompts)
    if read_json(folder / "config.json", required=False) not in ({}, head.published()):
        raise ModelError(f"{folder} holds another model: choose another folder with --output")
    identity = _identity(checkpoint, given) | {"layers": layers, "block size": block_size}
    with Workspace.claim(folder, identity) as work:
        network = load_for_training(checkpoint)
        _write_answers(checkpoint, network, work, given, seconds * _HEAD_WRITING_SHARE, progress)
        training, held_out = _split(work.examples)
        trainer = HeadTrainer(network, head, training[0])
        untrained = trainer.accuracy(held_out)
        tally = _train(trainer, training, work, seconds, progress)
        publish(folder, head, trainer.arrays())
        return Report(len(training), len(held_out), tally, trainer.accuracy(held_out), untrained)


def encode_prompts(prompts: Sequence[Prompt], checkpoint: Checkpoint) -> list[list[int]]:
    tokenizer, context = Tokenizer(checkpoint.vocabulary), checkpoint.architecture.max_positions
    longest, encoded = min(_LONGEST_PROMPT, max(context - ANSWER_TOKENS, context // 2)), []
    for line, chat in prompts:
        text = chat[-1]["content"]
        ids = tokenizer.encode_chat(chat) if tokenizer.can_chat else tokenizer.encode(text)
        if len(ids) > longest:
            raise InvalidRequest(f"the prompt on line {line} has {len(ids)} tokens, over {longest}")
        encoded.append(ids)
    if not _distinct(encoded):
        raise InvalidRequest("give at least two different prompts: one is held out for the report")
    return encoded


def _distinct(prompts: Sequence[list[int]]) -> list[list[int]] | None:
    """Drop repeats, which could be both trained on and held out. None if under two are left."""
    distinct = dict.fromkeys(map(tuple, prompts))
    return list(map(list, distinct)) if len(distinct) > 1 else None


def _identity(checkpoint: Checkpoint, prompts: list[list[int]] | None) -> dict[str, object]:
    digest = prompts and hashlib.sha256(repr(prompts).encode()).hexdigest()
    return {"weights": checkpoint.origin.fingerprint, "prompts": digest}


def _write_answers(
    checkpoint: Checkpoint,
    network: Network,
    work: Workspace,
    given: list[list[int]] | None,
    seconds: float,
    progress: Progress,
) -> None:
    """Batches start small and grow while the budget has room for them."""
    writer = AnswerWriter(network, Tokenizer(checkpoint.vocabulary), checkpoint.vocabulary.stop_ids)
    largest = writer.batch_size(max(map(len, given))) if given else writer.batch_size()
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
        prompts = given[count : count + size] if given else writer.invent_prompts(size, seed=count)
        work.add_examples(writer.answer(prompts, seed=count), time.monotonic() - began)


def _split(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    usable = [example for example in examples if len(example.answer) > 1]
    if len(usable) < 2:
        raise ModelError("the model's answers are empty, so there is nothing to learn from")
    held_out = usable[::_HOLD_OUT_EVERY][:_MOST_HELD_OUT]
    asked = {tuple(example.prompt) for example in held_out}
    training = [example for example in usable if tuple(example.prompt) not in asked]
    if not training:
        raise ModelError("the model writes just one prompt for itself: give some with --prompts")
    return training, held_out


def _train(
    trainer: DraftTrainer,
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
    progress(budget, "measuring on held-out answers")
    return tally
