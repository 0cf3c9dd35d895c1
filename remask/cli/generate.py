"""Answer one prompt, in this process or through a server."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from remask.api import Engine
from remask.cli import display, request_flags
from remask_client import InvalidRequest, Request, image_part


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="a user's message, or - to read stdin")
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="an image to go before PROMPT; repeat it for more",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message")
    form.add_argument("--raw", action="store_true", help="continue PROMPT, with no chat template")
    form.add_argument("--suffix", metavar="TEXT", help="fill in between PROMPT and this")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--watch", action="store_true", help="show the masks filling in")
    output.add_argument("--json", action="store_true", help="print the whole reply, with logprobs")
    request_flags.add_flags(parser, max_tokens=Request.max_tokens, temperature=0)


def run(arguments: argparse.Namespace) -> None:
    request = _request(arguments)
    Request.of(**request)
    with request_flags.open_source(arguments) as source:
        is_plain = not (arguments.system or arguments.image)
        if isinstance(source, Engine) and not source.tokenizer.can_chat and is_plain:
            request = _as_raw(request)
        if arguments.json:
            reply = asdict(source.generate(**request))
            print(json.dumps(reply, ensure_ascii=False, default=list))
        else:
            display.show(source.stream(**request), arguments.watch)


def _request(arguments: argparse.Namespace) -> dict[str, Any]:
    text = arguments.prompt
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    request = request_flags.decoding_options(arguments) | {"suffix": arguments.suffix}
    request |= {"diffusing": arguments.watch, "logprobs": arguments.json}
    is_raw = arguments.raw or arguments.suffix is not None
    if is_raw and arguments.image:
        raise InvalidRequest("--image goes with a chat, and not with --raw or --suffix")
    try:
        parts = [*map(image_part, arguments.image), {"type": "text", "text": text}]
    except OSError as error:
        raise InvalidRequest(f"can't read {error.filename}: {error.strerror}") from None
    request["messages"] = [*system, {"role": "user", "content": parts if arguments.image else text}]
    return _as_raw(request) if is_raw else request


def _as_raw(request: dict[str, Any]) -> dict[str, Any]:
    messages = request["messages"]
    return request | {"prompt": messages[-1]["content"], "messages": None} if messages else request
