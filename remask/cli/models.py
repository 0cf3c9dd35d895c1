"""List, fetch or remove cached models."""

import argparse
import shutil
from pathlib import Path

from remask.bundle.files import home
from remask.cli import flags
from remask.errors import ModelError
from remask.loading.cached_models import cached_models, size_of
from remask.loading.selection import choose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION")
    actions.add_parser("list", aliases=["ls"], help="with their sizes (the default)")
    fetch = actions.add_parser("fetch", aliases=["pull"], help="all that serving needs offline")
    fetch.add_argument("model", nargs="?", metavar="MODEL", help=flags.MODEL_HELP)
    flags.add_loading_flags(fetch)
    fetch.set_defaults(run=_fetch)
    remove = actions.add_parser("remove", aliases=["rm"], help="its bundles and engines")
    remove.add_argument("model", metavar="MODEL", help="as it is listed")
    remove.add_argument(
        "--download", action="store_true", help="also from the hub's cache, which others may use"
    )
    remove.set_defaults(run=_remove)


def run(arguments: argparse.Namespace) -> None:
    """List the models. The other actions have a `run` of their own."""
    if not (models := cached_models()):
        print(f"No model is cached in {home()}: `remask models fetch MODEL` gets one")
        return
    rows = [("MODEL", "PRECISIONS", "SIZE", "DOWNLOAD")]
    for name, model in models.items():
        download = _readable(size_of(model.download)) if model.download else "-"
        rows.append((name, ", ".join(sorted(model.precisions)), _readable(model.size), download))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _fetch(arguments: argparse.Namespace) -> None:
    setup = choose(arguments.model, **flags.loading_options(arguments))
    print(f"{setup.bundle.recipe.origin.model} is ready for {setup.choice}")


def _remove(arguments: argparse.Namespace) -> None:
    models, given = cached_models(), arguments.model
    # A hub id may be in any case. A folder may not, since another folder can differ only in that.
    on_hub = [n for n in models if n.lower() == given.lower() and not Path(n).is_absolute()]
    folder = str(Path(given).resolve())
    if not (names := on_hub or [name for name in models if name in (given, folder)]):
        raise ModelError(f"{given} is not cached: `remask models` lists what is")
    for model in (models[name] for name in names):
        freed, download = model.size, model.download
        model.remove()
        if download and arguments.download:
            freed += size_of(download)
            shutil.rmtree(download)
        print(f"Removed {model.name}, and freed {_readable(freed)}")
        if download and not arguments.download:
            print(f"Its download stays in {download}")


def _readable(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
