"""Fine-tune a model on your own chats, with LoRA. Run it again to resume."""

import argparse
import shlex
from itertools import chain
from pathlib import Path

from remask.bundle.files import slug
from remask.cli import display, flags
from remask.cli.adapt import add_training_flags, budget_progress, open_for_training
from remask.errors import ModelError
from remask.loading.models import OWN_ADAPTER, find_adapter
from remask.text.tokenizer import Tokenizer
from remask_export.checkpoint.checkpoint import Checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_flags(parser)
    add, count = parser.add_argument, flags.number(int, 1)
    add(
        "data",
        type=Path,
        metavar="DATA",
        help="JSON Lines: `messages`, or `prompt` and `completion`",
    )
    add("-o", "--output", type=Path, metavar="FOLDER", help="default: ./MODEL-DATA")
    add("--validation", type=Path, metavar="FILE", help="default: a tenth of DATA")
    add("--raw", action="store_true", help="put no chat template around a `prompt`")
    add("--epochs", type=count, default=3, metavar="N", help="passes over DATA")
    add("--batch-size", type=count, default=8, metavar="N", help="answers in each step")
    add("--learning-rate", type=flags.number(float, 1e-9, 1), help="default: 0.6 / hidden size")
    add("--max-length", type=count, default=2048, metavar="TOKENS", help="a longer row is an error")
    add(
        "--denoiser-minutes",
        type=flags.number(float, 0),
        default=10,
        metavar="MINUTES",
        help="for an adapted model: the budget for its adapter, afterwards",
    )
    flags.add_setting(parser, "family")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.data.exists():
        raise ModelError(f"there is no file {arguments.data}")
    checkpoint = open_for_training(arguments, family=arguments.family)
    from remask.training.adapt import adapt
    from remask.training.corpus import Example
    from remask.training.dataset import read_dataset
    from remask.training.finetune import Schedule, finetune, hold_out

    tokenizer = Tokenizer(checkpoint.vocabulary)
    longest = min(arguments.max_length, checkpoint.architecture.max_positions)

    def read(path: Path) -> list[list[Example]]:
        return read_dataset(path, tokenizer, longest, arguments.raw, arguments.encoding)

    rows = read(arguments.data)
    if arguments.validation:
        training, validation = list(chain(*rows)), list(chain(*read(arguments.validation)))
    else:
        training, validation = hold_out(rows)
    folder = arguments.output or Path(f"{slug(checkpoint.origin.model)}-{arguments.data.stem}")
    print(f"Training on {len(training)} answers, and validating on {len(validation)}, in {folder}")
    schedule = Schedule(
        arguments.epochs, arguments.batch_size, arguments.rank, arguments.learning_rate
    )
    with display.progress() as show:
        finetune(checkpoint, training, validation, folder, schedule, show)

    if start := find_adapter(checkpoint.origin):
        if arguments.denoiser_minutes:
            print("Fitting the adapter to the new weights", flush=True)
        seconds = 60 * arguments.denoiser_minutes
        with budget_progress(seconds) as progress:
            fitted = adapt(
                Checkpoint.open(folder),
                folder / OWN_ADAPTER,
                seconds=seconds,
                prompts=[example.prompt for example in training + validation],
                start=start,
                progress=progress,
            )
        if fitted.accuracy:
            print("Its masks are right:", ", ".join(f"{share:.0%}" for share in fitted.accuracy))
    own, base = shlex.quote(str(folder)), shlex.quote(checkpoint.origin.model)
    print(f"Serve it with: remask serve {own}")
    print(f"Or beside its base: remask serve {base} --lora-modules tuned={own}")
