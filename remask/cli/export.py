"""Write a model's bundle, and print its path."""

import argparse
from pathlib import Path

from remask.cli import options
from remask.models import prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FOLDER", help="default: the cache in REMASK_HOME"
    )
    options.add_bundle_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    bundle = prepare(arguments.model, output=arguments.output, **options.bundle_options(arguments))
    print(bundle.path)
