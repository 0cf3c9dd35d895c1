"""Train the adapter that turns a causal model into a denoiser, or train a drafter."""

import argparse
import importlib.util
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from remask.bundle.bundle import Bundle
from remask.cli import display, flags
from remask.cli.flags import number
from remask.errors import ModelError
from remask.loading.models import adapter_home, head_home, pinned
from remask.models.families import CAUSAL
from remask.text.input_files.prompt_file import read_prompts
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.detect import Recognised


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, or a checkpoint's folder")
    flags.add_setting(parser, "revision")
    add("--rank", type=number(int, 1, 256), default=16, help="of the trained weights")
    add("--threads", type=number(int, 1), metavar="N", help="use 1 beside other busy work")
    flags.add_encoding_flag(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_flags(parser)
    add = parser.add_argument
    add("--minutes", type=number(float, 0.01), default=30, help="for all runs into one folder")
    add(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="a prompt a line, or JSON Lines with `prompt` or `messages` "
        "(default: the model writes its own)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help="default: in REMASK_HOME, where `remask serve MODEL` finds it",
    )
    add("--masks", type=number(int, 1, 16), default=4, help="the most masks in a block")
    add = parser.add_argument_group("a drafter instead of an adapter").add_argument
    add("--drafter", action="store_true", help="train a DFlash head")
    add("--layers", type=number(int, 1, 16), default=2, help="of the head")
    add("--block-size", type=number(int, 2, 32), default=8, help="the last token and the drafts")


def open_for_training(arguments: argparse.Namespace, **how: Any) -> Checkpoint:
    if importlib.util.find_spec("torch") is None:
        raise ModelError("training needs PyTorch: install the `train` extra, or run `make install`")
    if Bundle.is_at(arguments.model):
        raise ModelError(f"{arguments.model} is a bundle: name the checkpoint that it came from")
    if arguments.threads:
        import torch

        torch.set_num_threads(arguments.threads)
    return Checkpoint.open(arguments.model, pinned(arguments.model, arguments.revision), **how)


def run(arguments: argparse.Namespace) -> None:
    given = read_prompts(arguments.prompts, arguments.encoding) if arguments.prompts else None
    is_head, seconds = arguments.drafter, 60 * arguments.minutes
    checkpoint = open_for_training(arguments, vet=_require_verifier if is_head else _require_causal)
    from remask.training.adapt import adapt, adapt_head, encode_prompts

    prompts = encode_prompts(given, checkpoint) if given else ()
    names = ("layers", "block_size") if is_head else ("rank", "masks")
    shape = {name: getattr(arguments, name) for name in names}
    folder = arguments.output or (head_home if is_head else adapter_home)(checkpoint.origin)
    print(f"Working in {folder}. If this is stopped, the same command resumes.", flush=True)
    with budget_progress(seconds) as progress:
        train = adapt_head if is_head else adapt
        report = train(
            checkpoint, folder, seconds=seconds, prompts=prompts, progress=progress, **shape
        )
    card = report.card(checkpoint, _command(arguments, names))
    (folder / "CARD.md").write_text(card, encoding="utf-8")
    serve = ["remask", "serve", arguments.model]
    if is_head or arguments.output:
        serve += ["--drafter" if is_head else "--adapter", str(folder)]
    print(f"{card}\nServe it with: {shlex.join(serve)}")


def _require_causal(recognised: Recognised) -> None:
    if recognised.family.name != CAUSAL.name:
        raise ModelError(
            f"a {recognised.family.name} model is a denoiser already: serve it as it is"
        )


def _require_verifier(recognised: Recognised) -> None:
    if "self_speculation" not in recognised.family.decoding.strategies:
        raise ModelError(
            f"a {recognised.family.name} model can't verify drafts, "
            "since its attention is not causal"
        )


def _command(arguments: argparse.Namespace, shape: Sequence[str]) -> str:
    """The command that makes this adapter or head again."""
    words = ["remask", "adapt", arguments.model, "--minutes", f"{arguments.minutes:g}"]
    words += ["--drafter"] * arguments.drafter
    for name in ("revision", "prompts", "encoding", *shape):
        if value := getattr(arguments, name):
            words += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join(words)


@contextmanager
def budget_progress(total: float) -> Iterator[Callable[[float, str], None]]:
    with display.progress() as show:
        yield lambda spent, status: show(
            spent, total, f"{status} ({max(total - spent, 0) / 60:.1f} min left)"
        )
