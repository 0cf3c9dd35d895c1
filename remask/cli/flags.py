"""Flags that several commands share. Those of the model and the engine derive from `SETTINGS`."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from remask import config
from remask.cli import foreign_flags
from remask.config import BOOLEAN, BUNDLE_SETTINGS, JSON_OBJECT, SETTINGS, ValueType
from remask.loading.models import DEFAULT_MODEL
from remask.runtimes.registry import RUNTIMES
from remask_client import InvalidRequest

MODEL_HELP = f"{SETTINGS['model'].help} (default: {DEFAULT_MODEL})"
REVISION_HELP = SETTINGS["revision"].help


def _argument_type(kind: ValueType) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return kind.parse(text)
        except ValueError as error:  # argparse would replace its message
            raise argparse.ArgumentTypeError(error) from None

    return parse


def number(kind: type, *bounds: float) -> Callable[[str], Any]:
    return _argument_type(config.number(kind, *bounds))


PORT = number(int, 1, 65535)
json_object = _argument_type(JSON_OBJECT)


def add_setting(group: argparse._ActionsContainer, name: str) -> None:
    setting, flag = SETTINGS[name], f"--{name.replace('_', '-')}"
    form: dict[str, Any] = {"metavar": setting.metavar}
    if setting.type is BOOLEAN:
        form = {"action": argparse.BooleanOptionalAction}
    elif choices := ("auto", *RUNTIMES) if name == "runtime" else setting.type.choices:
        form["choices"] = choices
    else:
        form["type"] = _argument_type(setting.type)
    if name in ("adapter", "drafter"):
        group = group.add_mutually_exclusive_group()
        group.add_argument(
            f"--no-{name}", action="store_const", const=False, dest=name, help=f"use no {name}"
        )
    group.add_argument(flag, *setting.aliases, help=setting.help, **form)


def add_family_flag(parser: argparse.ArgumentParser) -> None:
    add_setting(parser, "family")


def add_bundle_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    for name in BUNDLE_SETTINGS:
        add_setting(group, name)
    foreign_flags.add_precision_aliases(group)
    group.add_argument(
        "--download-dir",
        type=Path,
        metavar="FOLDER",
        help="where hub models are kept (default: HF_HUB_CACHE, or Hugging Face's usual cache)",
    )


def add_engine_flags(parser: argparse.ArgumentParser, runtime: bool = True) -> None:
    group = parser.add_argument_group("engine")
    for name in SETTINGS:
        if name not in ("model", *BUNDLE_SETTINGS) and (runtime or name != "runtime"):
            add_setting(group, name)
    foreign_flags.add_engine_aliases(group)


def use_download_dir(folder: Path) -> None:
    """For this process, where the hub's library may have read the variable, and its children."""
    from huggingface_hub import constants

    constants.HF_HUB_CACHE = os.environ["HF_HUB_CACHE"] = str(folder.expanduser().absolute())


def loading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Engine.load` that were given as flags, but for the model."""
    values = {name: getattr(arguments, name, None) for name in SETTINGS if name != "model"}
    return {name: value for name, value in values.items() if value is not None}


def refuse_loading_flags(arguments: argparse.Namespace) -> None:
    for name in loading_options(arguments):
        raise InvalidRequest(f"--{name.replace('_', '-')} is the server's to set, with --url")


def add_encoding_flag(parser: argparse.ArgumentParser) -> None:
    def encoding(name: str) -> str:
        try:
            "?".encode(name)
        except LookupError:
            raise argparse.ArgumentTypeError(f"there is no text encoding named {name}") from None
        return name

    parser.add_argument(
        "--encoding",
        type=encoding,
        metavar="NAME",
        help="of the input file, such as cp1252 (default: UTF-8, UTF-16 or UTF-32)",
    )
