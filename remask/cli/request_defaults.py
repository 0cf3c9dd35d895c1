"""The gateway's flags that give requests their defaults, under vLLM's and llama-server's names."""

import argparse
import random
from typing import TYPE_CHECKING

from remask.cli import flags
from remask_client import InvalidRequest, Request

if TYPE_CHECKING:
    from remask.gateway.apis.defaults import Defaults

_SAMPLING_FLAGS: dict[str, tuple[type, *tuple[str, ...]]] = {
    "temperature": (float, "--temp", "--temperature"),
    "top_k": (int, "--top-k"),
    "top_p": (float, "--top-p"),
    "min_p": (float, "--min-p"),
    "repetition_penalty": (float, "--repeat-penalty"),
}
_SAMPLING = (*_SAMPLING_FLAGS, "presence_penalty", "frequency_penalty", "seed")
_MAX_TEMPERATURE = 2  # as in OpenAI's API
_RANDOM_SEED = -1

NAMES = (*_SAMPLING_FLAGS, "seed", "override_generation_config", "default_chat_template_kwargs")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("defaults for the gateway's requests")
    for name, (kind, *names) in _SAMPLING_FLAGS.items():
        group.add_argument(*names, dest=name, type=kind, metavar="N", help=f"the default {name}")
    group.add_argument(
        "--seed",
        type=flags.number(int, _RANDOM_SEED),
        metavar="N",
        help="seeds the generator that gives requests their seeds, so that a run can be repeated",
    )
    group.add_argument(
        "--override-generation-config",
        type=flags.json_object,
        metavar="JSON",
        help=f"defaults for {', '.join(_SAMPLING)}; and max_new_tokens, a limit on every answer",
    )
    group.add_argument(
        "--default-chat-template-kwargs",
        "--chat-template-kwargs",
        type=flags.json_object,
        metavar="JSON",
        help="variables for the chat template; a request's own win",
    )


def read(arguments: argparse.Namespace) -> "Defaults":
    """Check the defaults at the start, or a bad one would fail every request."""
    from remask.gateway.apis.defaults import Defaults

    flagged = {name: getattr(arguments, name) for name in _SAMPLING_FLAGS}
    sampling = dict(arguments.override_generation_config or {})
    sampling |= {name: value for name, value in flagged.items() if value is not None}
    most, variables = sampling.pop("max_new_tokens", None), arguments.default_chat_template_kwargs
    if unknown := sampling.keys() - _SAMPLING:
        raise InvalidRequest(
            f"--override-generation-config can't set {min(unknown)}: "
            f"use {', '.join(_SAMPLING)} or max_new_tokens"
        )
    try:
        request = Request.of(prompt="?", max_tokens=most, **sampling)
        if request.temperature > _MAX_TEMPERATURE:
            raise InvalidRequest(f"temperature must be from 0 to {_MAX_TEMPERATURE}")
    except InvalidRequest as error:
        raise InvalidRequest(f"a default for requests is wrong: {error}") from None
    seeds = None if arguments.seed in (None, _RANDOM_SEED) else random.Random(arguments.seed)
    return Defaults(sampling, most, variables or {}, seeds)
