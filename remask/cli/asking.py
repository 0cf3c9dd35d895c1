"""What the commands that ask a model share: where it runs, and how it decodes."""

import argparse
from typing import Any

from remask.cli import options
from remask.decoding.strategies import STRATEGIES
from remask.engine import Engine
from remask.engine.setup.devices import gpus_for
from remask_client import Client, Request
from remask_client.request import EFFORTS

_NUMBERS = {
    "max_tokens": (int, "the most tokens in an answer"),
    "temperature": (float, "0 is greedy"),
    "top_k": (int, "sample among this many tokens"),
    "top_p": (float, "sample among the likeliest tokens that hold this share"),
    "repetition_penalty": (float, "above 1, discourages tokens of the prompt and the answer"),
    "presence_penalty": (float, "discourages tokens that the answer has"),
    "frequency_penalty": (float, "the same, by how often it has them"),
    "seed": (int, "the same seed gives the same text"),
    "threshold": (float, "the confidence that `threshold` trusts"),
    "remask_threshold": (float, "remask tokens revealed with less confidence, and try them again"),
    "block_size": (int, "positions in a block"),
    "sub_block_size": (int, "finish a block this many positions at a time"),
    "steps_per_block": (int, "the most passes for a block (default: one a position)"),
    "steps": (int, "the same, for the whole answer"),
    "width": (int, "the most positions in a checked pass (default: by measured cost)"),
    "timeout": (float, "give up after this many seconds"),
}


def add_flags(parser: argparse.ArgumentParser, **defaults: Any) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", help="a server's Triton, such as grpc://127.0.0.1:8001")
    where.add_argument("--model", help=options.MODEL_HELP)
    decoding = parser.add_argument_group("decoding")
    decoding.add_argument("--strategy", choices=STRATEGIES, help="default: the model's own")
    decoding.add_argument(
        "--reasoning-effort",
        choices=EFFORTS,
        help="how long to think, and how sure to be unchecked",
    )
    decoding.add_argument("--stop", action="append", metavar="TEXT", help="can be repeated")
    for name, (kind, text) in _NUMBERS.items():
        decoding.add_argument(
            f"--{name.replace('_', '-')}",
            type=kind,
            default=defaults.get(name),
            metavar="N",
            help=text + " (default: %(default)s)" * (name in defaults),
        )
    options.add_bundle_flags(parser)
    options.add_engine_flags(parser)


def decoding_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given. A mistake shows now, and not after the model has loaded."""
    names = (*_NUMBERS, "strategy", "reasoning_effort", "stop")
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    Request.of(prompt="?", **given)
    return given


def open_source(arguments: argparse.Namespace, is_alone: bool = True) -> Engine | Client:
    """With `is_alone`, there is one request at a time."""
    if arguments.url:
        options.refuse_loading_flags(arguments)
        return Client(arguments.url)
    loading = options.loading_options(arguments)
    if is_alone and not gpus_for(arguments.device):  # a GPU's engine is built for its rows
        loading.setdefault("max_batch", 1)
    return Engine.load(arguments.model, **loading)
