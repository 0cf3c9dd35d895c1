"""Write a model's bundle, and print its path."""

import argparse
import logging
from pathlib import Path

from remask.cli import flags
from remask.loading.fp8.gate import fp8_shortfall, prepare_calibrated
from remask.loading.models import mention_adapt

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FOLDER", help="default: the cache in REMASK_HOME"
    )
    flags.add_bundle_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    bundle = prepare_calibrated(
        arguments.model, output=arguments.output, **flags.loading_options(arguments)
    )
    mention_adapt(bundle)
    if shortfall := fp8_shortfall(bundle):
        log.warning("%s: use --precision bf16 for better answers", shortfall)
    print(bundle.path)
