"""The flags of the commands that send requests: where the model runs, and how it decodes."""

import argparse
from typing import Any, get_args

from remask.api import Engine
from remask.cli import flags
from remask.decoding.strategies import STRATEGIES
from remask.loading.devices import gpus_for
from remask_client import Client, InvalidRequest, Request
from remask_client.request import OPTIONS

_FLAGS = {name: option for name, option in OPTIONS.items() if option.cli}
_METAVARS = {str: "TEXT", int: "N", float: "N"}


def add_flags(parser: argparse.ArgumentParser, **defaults: Any) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", help="a server's Triton, such as grpc://127.0.0.1:8001")
    where.add_argument("--model", help=flags.MODEL_HELP)
    parser.add_argument("--api-key", metavar="KEY", help="for --url (default: REMASK_API_KEY)")
    add_shared_flags(parser, **defaults)


def add_shared_flags(parser: argparse.ArgumentParser, **defaults: Any) -> None:
    """All but `--url` and `--model`."""
    decoding = parser.add_argument_group("decoding")
    for name in _FLAGS:
        _add_option_flag(decoding, name, defaults.get(name))
    flags.add_loading_flags(parser)


def _add_option_flag(group: argparse._ActionsContainer, name: str, default: Any) -> None:
    option = _FLAGS[name]
    kind, text = option.kind, option.help.replace("%", "%%")
    form: dict[str, Any]
    if choices := STRATEGIES if name == "strategy" else kind.choices:
        form = {"choices": choices}
    elif kind.type is bool:
        form = {"action": argparse.BooleanOptionalAction}
    elif kind.is_list:
        (item_type,) = get_args(kind.type)
        form = {"action": "append", "type": item_type, "metavar": _METAVARS[item_type]}
        text += " It can be repeated."
    else:
        form = {"type": kind.type, "metavar": _METAVARS[kind.type]}
    if default is not None or option.unset:
        text += f" (default: {option.unset if default is None else default})"
    group.add_argument(f"--{name.replace('_', '-')}", default=default, help=text, **form)


def decoding_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The request options that were given, checked before the model is loaded."""
    given = {name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None}
    Request.of(prompt="?", **given)
    return given


def open_source(arguments: argparse.Namespace, is_alone: bool = True) -> Engine | Client:
    """A client for --url, or else an engine. `is_alone` says that requests come one at a time."""
    if arguments.url:
        flags.refuse_loading_flags(arguments)
        return Client(arguments.url, api_key=arguments.api_key)
    if arguments.api_key:
        raise InvalidRequest("--api-key goes with --url")
    loading = flags.loading_options(arguments)
    if is_alone and not gpus_for(arguments.device):  # a GPU's engines are built for max_batch
        loading.setdefault("max_batch", 1)
    return Engine.load(arguments.model, **loading)
