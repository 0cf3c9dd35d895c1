"""`remask finetune`: trains low-rank weights on a user's examples, and merges them in.

For the loss, an example is masked and laid out as its family's decoder would see it.
"""

import hashlib
import logging
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from remask.decoding.masked import grids
from remask.errors import ModelError
from remask.models.families import Decoding
from remask.runtimes.autograd import Network, PaddedBatch
from remask.training.corpus import Example
from remask.training.trainer import Trainer, initial_lora, load_for_training
from remask.training.workspace import SAVE_EVERY_SECONDS, WORK_FOLDER, Workspace
from remask_client import InvalidRequest
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.merging import CONFIG_FILE, write_merged

log = logging.getLogger(__name__)

_HOLD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 200
_WARM_UP_SHARE = 0.05
_INPUTS_AT_ONCE = 2048  # positions in a pass, with padding. A larger batch takes several passes
_RATE_TIMES_WIDTH = 0.6  # the default learning rate, times the hidden size

# Takes the steps taken, the steps in all, and a status line.
Progress = Callable[[int, int, str], None]


@dataclass(frozen=True)
class Schedule:
    epochs: int = 3
    batch_size: int = 8
    rank: int = 16
    learning_rate: float | None = None


class Target(NamedTuple):
    read: int  # the index of the input whose logits predict it
    token: int
    weight: float


class TrainingRow(NamedTuple):
    ids: list[int]
    positions: list[int]
    visible: np.ndarray  # [inputs, inputs]
    targets: list[Target]


def hold_out(rows: Sequence[list[Example]]) -> tuple[list[Example], list[Example]]:
    """Training and validation examples. The turns of one chat stay together."""
    if len(rows) < 2:
        raise InvalidRequest("give at least two rows: one is held out for the validation loss")
    shuffled = random.Random(0).sample(rows, len(rows))
    count = min(math.ceil(_HOLD_OUT_SHARE * len(rows)), _MOST_HELD_OUT)
    return list(chain(*shuffled[count:])), list(chain(*shuffled[:count]))


def finetune(
    checkpoint: Checkpoint,
    training: Sequence[Example],
    validation: Sequence[Example],
    folder: Path,
    schedule: Schedule,
    progress: Progress = lambda step, steps, status: None,
) -> None:
    """Write a checkpoint to `folder`, resuming any earlier run there."""
    if checkpoint.weights.is_gguf:
        raise ModelError("a GGUF file can't be fine-tuned: name the checkpoint that it came from")
    if folder.exists() and any(folder.iterdir()) and not (folder / WORK_FOLDER).is_dir():
        raise ModelError(f"{folder} holds other files: choose another folder with --output")
    data = hashlib.sha256(repr(training).encode()).hexdigest()
    identity = {"weights": checkpoint.origin.fingerprint, "data": data, **asdict(schedule)}
    with Workspace.claim(folder, identity) as work:
        if (folder / CONFIG_FILE).exists():
            log.info("The backbone has been trained already")
            return
        trainer = LoraTrainer(checkpoint, schedule)
        _train(trainer, training, validation, work, schedule, progress)
        write_merged(checkpoint, trainer.arrays(), folder)


class LoraTrainer(Trainer):
    def __init__(self, checkpoint: Checkpoint, schedule: Schedule) -> None:
        self._network = load_for_training(checkpoint)
        self._decoding = checkpoint.decoding
        super().__init__(initial_lora(self._network, schedule.rank, has_mask=False))
        self.rate = schedule.learning_rate or _RATE_TIMES_WIDTH / checkpoint.architecture.hidden

    @torch.no_grad()
    def validation_loss(self, examples: Sequence[Example], at_once: int) -> float:
        """In batches, because a row's attention mask grows with the square of its length."""
        chance = random.Random(-1)
        starts = range(0, len(examples), at_once)
        parts = [self.loss(examples[start : start + at_once], chance) for start in starts]
        return statistics.fmean(*zip(*parts, strict=True))

    def loss(self, examples: Sequence[Example], chance: random.Random) -> tuple[float, float]:
        """The mean loss per token, and the tokens' total weight. It accumulates the gradient."""
        rows = [_lay_out(example, self._decoding, chance) for example in examples]
        weight, mean = sum(target.weight for each in rows for target in each.targets), 0.0
        for group in _groups(rows):
            part = _summed_loss(self._network, self.weights, group) / weight
            if part.requires_grad:
                part.backward()
            mean += part.item()
        return mean, weight


def _train(
    trainer: LoraTrainer,
    training: Sequence[Example],
    validation: Sequence[Example],
    work: Workspace,
    schedule: Schedule,
    progress: Progress,
) -> None:
    state, tally = work.load_state()
    trainer.restore(state)
    an_epoch = math.ceil(len(training) / schedule.batch_size)
    steps, saved, order = an_epoch * schedule.epochs, time.monotonic(), list[Example]()

    def validate() -> None:
        loss = trainer.validation_loss(validation, schedule.batch_size)
        log.info("Validation loss at step %d of %d: %.3f", tally.steps, steps, loss)

    validate()
    while tally.steps < steps:
        epoch, index = divmod(tally.steps, an_epoch)
        if not (index and order):
            order = random.Random(epoch).sample(training, len(training))
        batch = order[index * schedule.batch_size :][: schedule.batch_size]
        loss, _ = trainer.loss(batch, random.Random(tally.steps))
        if not math.isfinite(loss):
            raise ModelError("the loss is no longer finite: try a lower --learning-rate")
        warm_up = (tally.steps + 1) / (_WARM_UP_SHARE * steps)
        trainer.update(trainer.rate * min(warm_up, 1 - tally.steps / steps))
        tally.steps += 1
        ends_epoch = index + 1 == an_epoch
        if ends_epoch or time.monotonic() - saved > SAVE_EVERY_SECONDS:
            work.save_state(trainer.state(), tally)
            saved = time.monotonic()
        progress(tally.steps, steps, f"step {tally.steps} of {steps}, loss {loss:.3f}")
        if ends_epoch:
            validate()


def _groups(rows: Sequence[TrainingRow]) -> Iterator[list[TrainingRow]]:
    """Group rows of similar lengths, to keep padding small."""
    group: list[TrainingRow] = []
    for row in sorted(rows, key=lambda row: len(row.ids)):
        width = len(row.ids)
        if group and (width * (len(group) + 1) > _INPUTS_AT_ONCE or width > 32 + len(group[0].ids)):
            yield group
            group = []
        group.append(row)
    yield group


def _lay_out(example: Example, decoding: Decoding, chance: random.Random) -> TrainingRow:
    if decoding.mask_id is None:
        return _next_tokens(example)
    objective = _whole_canvas if decoding.attention == "full" else _by_blocks
    return objective(example, decoding, decoding.mask_id, chance)


def _summed_loss(
    network: Network, lora: Mapping[str, Tensor], rows: Sequence[TrainingRow]
) -> Tensor:
    """The weighted sum of cross-entropies. Padding sees itself, and nothing sees it."""
    width = max(len(row.ids) for row in rows)
    ids, positions = np.zeros((2, len(rows), width), np.int64)
    visible = np.tile(np.eye(width, dtype=bool), (len(rows), 1, 1))
    for index, row in enumerate(rows):
        own = slice(len(row.ids))
        ids[index, own], positions[index, own] = row.ids, row.positions
        visible[index, own, own] = row.visible
    targets = [(index, *each) for index, row in enumerate(rows) for each in row.targets]
    put = partial(torch.as_tensor, device=network.device)
    indices, reads, tokens, weights = map(put, zip(*targets, strict=True))
    at = put(positions)
    batch = PaddedBatch(put(ids), at, put(visible), at, logit_rows=(indices, reads), adapter=lora)
    losses = torch.nn.functional.cross_entropy(network.logits(batch), tokens, reduction="none")
    return (losses * weights).sum()


def _next_tokens(example: Example) -> TrainingRow:
    text = example.prompt + example.answer
    targets = [Target(at - 1, text[at], 1.0) for at in range(len(example.prompt), len(text))]
    return TrainingRow(text, list(range(len(text))), np.tri(len(text), dtype=bool), targets)


def _whole_canvas(
    example: Example, decoding: Decoding, mask_id: int, chance: random.Random
) -> TrainingRow:
    """Pad the answer with a random number of stop tokens, as a canvas is longer than its text."""
    text = example.prompt + example.answer
    text += text[-1:] * chance.randint(0, decoding.block_size)
    noisy, targets = text.copy(), []
    for at, weight in _choose_masks(range(len(example.prompt), len(text)), chance):
        noisy[at] = mask_id
        targets.append(Target(at - decoding.shifted, text[at], weight))
    return TrainingRow(noisy, list(range(len(text))), np.ones((len(text),) * 2, bool), targets)


def _by_blocks(
    example: Example, decoding: Decoding, mask_id: int, chance: random.Random
) -> TrainingRow:
    """The clean text, then a masked copy of each block, which sees the text before and itself."""
    text, begin = example.prompt + example.answer, len(example.prompt)
    blocks, committed = grids(decoding, decoding.block_size, begin)
    text += text[-1:] * (blocks.ceil(len(text)) - len(text))
    first = blocks.floor(begin)
    copy = len(text) - first  # the offset from a position to its index in the masked copy
    ids, targets = text + text[first:], []
    for start in range(first, len(text), blocks.size):
        places = range(max(start + decoding.seeded, begin), start + blocks.size)
        for at, weight in _choose_masks(places, chance):
            ids[copy + at] = mask_id
            targets.append(Target(copy + at - decoding.shifted, text[at], weight))
    # The clean text predicts each block's first token, and in a causal backbone every token.
    for at in range(begin, len(text)) if decoding.seeded else ():
        if decoding.attention == "causal" or at == blocks.floor(at):
            targets.append(Target(at - 1, text[at], 1.0))

    positions = np.r_[: len(text), first : len(text)]
    is_clean = np.arange(len(ids)) < len(text)
    block, step = blocks.index_of(positions), committed.index_of(positions)
    from_clean = is_clean & (step[:, None] >= step)
    from_copy = np.where(is_clean, block[:, None] > block, block[:, None] == block)
    visible = np.where(is_clean[:, None], from_clean, from_copy)
    return TrainingRow(ids, positions.tolist(), visible, targets)


def _choose_masks(places: range, chance: random.Random) -> list[tuple[int, float]]:
    """Mask a uniformly drawn number of places, with loss weights that sum to `len(places)`."""
    count = chance.randint(1, len(places)) if places else 0
    return [(at, len(places) / count) for at in chance.sample(places, count)]
