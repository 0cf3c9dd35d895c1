"""Train the adapter that turns a Llama, Qwen2 or Qwen3 model into a denoiser."""

import argparse
import importlib.util
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from remask.cli import options
from remask.models import adapter_home, pinned
from remask.text.prompt_file import read_prompts
from remask_export import Bundle, Checkpoint, ModelError
from remask_export.families import CAUSAL
from remask_export.recognition import Recognised

_LOG_EVERY_SECONDS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, or a checkpoint's folder")
    parser.add_argument("--revision", help=options.REVISION_HELP)
    parser.add_argument(
        "--minutes",
        type=options.number(float, 0.01),
        default=30,
        help="the time budget, over all runs into one folder (default: %(default)s)",
    )
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="a prompt a line, or JSON Lines with `prompt` or `messages` "
        "(default: the model writes its own)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help="default: in REMASK_HOME, where `remask serve MODEL` finds it",
    )
    parser.add_argument(
        "--rank", type=options.number(int, 1, 256), default=16, help="default: %(default)s"
    )
    parser.add_argument(
        "--masks",
        type=options.number(int, 1, 16),
        default=4,
        help="the most masks in a block (default: %(default)s)",
    )
    parser.add_argument(
        "--threads", type=options.number(int, 1), metavar="N", help="use 1 beside other busy work"
    )


def run(arguments: argparse.Namespace) -> None:
    prompts = read_prompts(arguments.prompts) if arguments.prompts else None
    if importlib.util.find_spec("torch") is None:
        raise ModelError("training needs PyTorch: install the `train` extra, or run `make install`")
    if Bundle.is_at(arguments.model):
        raise ModelError(f"{arguments.model} is a bundle: name the checkpoint that it came from")
    import torch

    from remask.training.adapt import adapt
    from remask.training.card import write_card

    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    checkpoint = Checkpoint.open(
        arguments.model, pinned(arguments.model, arguments.revision), vet=_require_causal
    )
    folder = arguments.output or adapter_home(checkpoint.origin)
    seconds = 60 * arguments.minutes
    print(f"Working in {folder}. If this is stopped, the same command resumes.", flush=True)
    with _progress(seconds) as progress:
        report = adapt(
            checkpoint,
            folder,
            seconds=seconds,
            prompts=prompts,
            rank=arguments.rank,
            masks=arguments.masks,
            progress=progress,
        )
    print(write_card(report, _command(arguments)))
    flag = ["--adapter", str(folder)] if arguments.output else []
    print(f"Serve it with: {shlex.join(['remask', 'serve', arguments.model, *flag])}")


def _require_causal(recognised: Recognised) -> None:
    if recognised.family is not CAUSAL:
        raise ModelError(
            f"a {recognised.family.name} model is a denoiser already: serve it as it is"
        )


def _command(arguments: argparse.Namespace) -> str:
    """The command that makes this adapter again."""
    words = ["remask", "adapt", arguments.model, "--minutes", f"{arguments.minutes:g}"]
    for name in ("revision", "prompts", "rank", "masks"):
        if value := getattr(arguments, name):
            words += [f"--{name}", str(value)]
    return shlex.join(words)


@contextmanager
def _progress(total: float) -> Iterator[Callable[[float, str], None]]:
    """A bar in a terminal, and a line now and then in a log."""
    console = Console(stderr=True)
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("loading the model", total=total)
    logged = -float("inf")

    def show(spent: float, status: str) -> None:
        nonlocal logged
        line = f"{status} ({max(total - spent, 0) / 60:.1f} min left)"
        bar.update(task, completed=spent, description=line)
        if not console.is_terminal and time.monotonic() - logged > _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    with bar:
        yield show
