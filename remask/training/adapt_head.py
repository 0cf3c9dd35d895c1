"""`remask adapt --drafter`: have the model write answers, train a DFlash head, and report."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from remask.bundle.bundle import Origin
from remask.bundle.files import read_json
from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask.models.dflash import QK_NORMS, DFlash, HeadConfig
from remask.text.input_files.prompt_file import Prompt
from remask.text.tokenizer import Tokenizer
from remask.training.adapt import Progress, encode_prompts, split, train, write_answers
from remask.training.corpus import Author
from remask.training.hardware import load_for_training
from remask.training.head_trainer import HeadTrainer
from remask.training.workspace import Tally, Workspace
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.draft_head import publish

_WRITING_SHARE = 0.4  # of the time budget: a head starts from nothing, so it needs much text
_MOST_TAPS = 5


@dataclass(frozen=True)
class HeadReport:
    base: Origin
    folder: Path
    answers: int
    held_out: int
    tally: Tally
    # On held-out answers, for each place after the anchor:
    untrained: list[float]
    accuracy: list[float]


def adapt_head(
    checkpoint: Checkpoint,
    folder: Path,
    *,
    seconds: float,
    prompts: Sequence[Prompt] | None = None,
    layers: int = 2,
    block_size: int = 8,
    progress: Progress = lambda spent, status: None,
) -> HeadReport:
    """Write a head to `folder`, going on from any earlier run there, within `seconds` in all."""
    head, tokenizer = _design(checkpoint, layers, block_size), Tokenizer(checkpoint.vocabulary)
    longest = checkpoint.architecture.max_positions
    given = encode_prompts(prompts, tokenizer, longest) if prompts else None
    if read_json(folder / "config.json", required=False) not in ({}, head.published()):
        raise ModelError(f"{folder} holds another model: choose another folder with --output")
    identity = {
        "weights": checkpoint.origin.fingerprint,
        "prompts": given and hashlib.sha256(repr(given).encode()).hexdigest(),
        "layers": layers,
        "block size": block_size,
    }
    with Workspace.claim(folder, identity) as work:
        network = load_for_training(checkpoint)
        author = Author(network, tokenizer, checkpoint.vocabulary.stop_ids)
        write_answers(author, work, given, seconds * _WRITING_SHARE, progress)
        training, held_out = split(work.examples)
        trainer = HeadTrainer(network, head, training[0])
        untrained = trainer.accuracy(held_out)
        tally = train(trainer, training, work, seconds, progress)
        publish(folder, head, trainer.arrays())
        progress(seconds, "measuring on held-out answers")
        counts, accuracy = (len(training), len(held_out)), trainer.accuracy(held_out)
        return HeadReport(checkpoint.origin, folder, *counts, tally, untrained, accuracy)


def _design(checkpoint: Checkpoint, layers: int, block_size: int) -> HeadConfig:
    """Layers of the target's shape, and taps spread evenly up to its last layer but one."""
    a, mask_id = checkpoint.architecture, checkpoint.decoding.mask_id
    if a.layers < 2:
        raise ModelError("a head needs a target of at least two layers")
    spread = np.linspace(min(1, a.layers - 2), a.layers - 2, _MOST_TAPS).round()
    rope = {"rope_type": "default", "rope_theta": a.rope["rope_theta"]}
    taps = sorted({int(tap) for tap in spread})
    own = {
        "layers": layers,
        "rope": rope,
        "windows": (),
        "optional": QK_NORMS,
        "tapped_layers": taps,
    }
    return HeadConfig(
        DFlash(**{each.name: getattr(a, each.name) for each in fields(Architecture)} | own),
        block_size,
        a.vocab - 1 if mask_id is None else mask_id,  # the last row is padding, or a rare token
        a.layers,
        checkpoint.origin.fingerprint,
    )
