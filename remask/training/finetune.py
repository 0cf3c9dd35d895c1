"""`remask finetune`: trains low-rank weights on a user's examples, and merges them in."""

import hashlib
import logging
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path

import torch

from remask.errors import ModelError
from remask.training import finetune_loss
from remask.training.corpus import Example
from remask.training.finetune_loss import TrainingRow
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

# Takes the steps taken, the steps in all, and the last one's loss.
Progress = Callable[[int, int, float], None]


@dataclass(frozen=True)
class Schedule:
    epochs: int = 3
    batch_size: int = 8
    rank: int = 16
    learning_rate: float | None = None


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
    progress: Progress = lambda step, steps, loss: None,
) -> None:
    """Write a checkpoint to `folder`, resuming any earlier run there."""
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
        rows = [finetune_loss.lay_out(example, self._decoding, chance) for example in examples]
        weight, mean = sum(target.weight for each in rows for target in each.targets), 0.0
        for group in _groups(rows):
            part = finetune_loss.loss(self._network, self.weights, group) / weight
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
        progress(tally.steps, steps, loss)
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
