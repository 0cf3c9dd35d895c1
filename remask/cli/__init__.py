"""The `remask` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from remask.cli.search_path import prefer_own_numpy

# Each command's module. They are imported late: `prefer_own_numpy` must run before NumPy loads.
_COMMANDS = {
    "serve": "serve",
    "gateway": "gateway",
    "generate": "generate",
    "chat": "chat",
    "batch": "batch",
    "models": "models",
    "export": "export",
    "build": "build",
    "adapt": "adapt",
    "finetune": "finetune",
    "eval": "evaluate",
    "doctor": "doctor",
}


def make_parser() -> argparse.ArgumentParser:
    from remask.cli.parser import HelpFormatter, Parser

    parser = argparse.ArgumentParser(
        prog="remask", description="A server for diffusion language models."
    )
    parser.add_argument("--version", action="version", version=f"remask {version('remask')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=Parser)
    for name, file in _COMMANDS.items():
        module = import_module(f"{__name__}.{file}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.formatter_class = HelpFormatter
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    prefer_own_numpy()
    from remask.cli.flags import use_download_dir
    from remask.cli.parser import unused_variables
    from remask.errors import ModelError
    from remask.logs import LogStyle, as_logged, show_our_log
    from remask.serving.installation import ServerError
    from remask_client import RemaskError

    arguments = make_parser().parse_args(argv)
    is_server = hasattr(arguments, "log_format")
    show_our_log(LogStyle(arguments.log_level, arguments.log_format) if is_server else None)
    for warning in arguments.warnings if is_server else unused_variables(None):
        logging.getLogger(__name__).warning("%s", warning)
    if folder := getattr(arguments, "download_dir", None):
        use_download_dir(folder)
    try:
        arguments.run(arguments)
    except BrokenPipeError:  # the reader has gone, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (RemaskError, ModelError, ServerError, OSError) as error:
        print(as_logged(f"remask: error: {error}", "remask", "ERROR"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
