"""Answer one prompt, in this process or through a server."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from typing import Any

from remask.cli import display, options
from remask.decoding.strategies import STRATEGIES
from remask.engine import Engine
from remask.engine.setup.devices import gpus_for
from remask_client import Client, InvalidRequest, Request

_NUMBERS = {
    "max_tokens": (int, f"default: {Request.max_tokens}"),
    "temperature": (float, "default: 0, which is greedy"),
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="a user's message, or - to read stdin")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", help="a server, such as grpc://127.0.0.1:8001")
    where.add_argument("--model", help=options.MODEL_HELP)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message")
    form.add_argument("--raw", action="store_true", help="continue PROMPT, with no chat template")
    form.add_argument("--suffix", metavar="TEXT", help="fill in between PROMPT and this")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--watch", action="store_true", help="show the masks filling in")
    output.add_argument("--json", action="store_true", help="print the whole reply, with logprobs")
    decoding = parser.add_argument_group("decoding")
    decoding.add_argument("--strategy", choices=STRATEGIES, help="default: the model's own")
    decoding.add_argument("--stop", action="append", metavar="TEXT", help="can be repeated")
    for name, (kind, help_text) in _NUMBERS.items():
        decoding.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=help_text)
    options.add_bundle_flags(parser)
    options.add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    request = _request(arguments)
    Request.of(**request)  # a mistake shows now, and not after the model has loaded
    with _open(arguments) as source:
        if isinstance(source, Engine) and not source.codec.can_chat and not arguments.system:
            request = _as_raw(request)
        began = time.monotonic()
        if arguments.json:
            print(json.dumps(asdict(source.generate(**request)), ensure_ascii=False))
            return
        last = (display.watch if arguments.watch else display.print_stream)(
            source.stream(**request)
        )
        ending = ", cut at the token limit" if last.finish_reason == "length" else ""
        sys.stdout.flush()
        print(f"[{display.summarise(last, time.monotonic() - began)}{ending}]", file=sys.stderr)


def _request(arguments: argparse.Namespace) -> dict[str, Any]:
    text = arguments.prompt
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    request = {name: getattr(arguments, name) for name in (*_NUMBERS, "strategy", "stop", "suffix")}
    request |= {"diffusing": arguments.watch, "logprobs": arguments.json}
    request["messages"] = [*system, {"role": "user", "content": text}]
    return _as_raw(request) if arguments.raw or arguments.suffix is not None else request


def _as_raw(request: dict[str, Any]) -> dict[str, Any]:
    messages = request["messages"]
    return request | {"prompt": messages[-1]["content"], "messages": None} if messages else request


def _open(arguments: argparse.Namespace) -> Engine | Client:
    loading = options.bundle_options(arguments) | options.engine_options(arguments)
    if not arguments.url:
        if not gpus_for(arguments.device):  # a GPU's engine is built for its rows, so keep those
            loading["max_batch"] = loading["max_batch"] or 1
        return Engine.load(arguments.model, **loading)
    if given := [
        name for name, value in loading.items() if value is not None and value is not True
    ]:
        raise InvalidRequest(f"--{given[0].replace('_', '-')} is the server's to set, with --url")
    return Client(arguments.url)
