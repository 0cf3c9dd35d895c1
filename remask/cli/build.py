"""Compile a model for this machine's GPU with TensorRT, and check the engine against PyTorch."""

import argparse

from remask.cli import flags
from remask.loading.selection import choose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--rebuild", action="store_true", help="even if it was built or rejected")
    flags.add_loading_flags(parser, runtime=False)


def run(arguments: argparse.Namespace) -> None:
    options = flags.loading_options(arguments)
    setup = choose(arguments.model, runtime="tensorrt", rebuild=arguments.rebuild, **options)
    print(f"{setup.choice}, for {setup.limits.max_batch} x {setup.limits.max_context} tokens")
    print(setup.runtime)
