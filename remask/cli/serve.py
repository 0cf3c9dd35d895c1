"""Serve a model on Triton, over gRPC and HTTP."""

import argparse
import json
import signal
import time
from contextlib import suppress
from typing import Any

from remask.cli import options
from remask.cli.display import summarise
from remask.serving.addresses import Addresses
from remask.serving.launch import plan_launch
from remask.serving.server import TritonServer
from remask_client import Client, InvalidRequest, wire

_SAMPLE = "Write a Python function that checks whether a number is prime."
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("--host", default=Addresses.host, help="default: %(default)s")
    for protocol, port in Addresses().ports.items():
        parser.add_argument(
            f"--{protocol}-port",
            type=options.number(int, 1, 65535),
            default=port,
            metavar="PORT",
            help="default: %(default)s",
        )
    parser.add_argument(
        "--drain-timeout",
        type=options.number(float, 0),
        default=60,
        metavar="SECONDS",
        help="how long requests in flight may take after Ctrl-C (default: %(default)s)",
    )
    parser.add_argument("--sample", action="store_true", help="print one answer once ready")
    options.add_bundle_flags(parser)
    options.add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    ports = arguments.http_port, arguments.grpc_port, arguments.metrics_port
    _on_stop_signals(signal.default_int_handler)
    with TritonServer(Addresses(arguments.host, *ports)) as server:
        wanted = options.bundle_options(arguments) | options.engine_options(arguments)
        launch = plan_launch(arguments.model, wanted)
        _say(f"Starting Triton with {launch.description}")
        server.start(launch.settings, launch.gpus)

        stops: list[int] = []
        _on_stop_signals(lambda number, frame: stops.append(number))
        if arguments.sample:
            _show_sample(server.addresses)
        _announce(server.addresses, launch.settings)
        while not stops:
            server.check_alive()
            time.sleep(0.1)

        began = time.monotonic()
        stops.clear()
        server.refuse_new_requests()
        if count := server.addresses.in_flight():
            _say(f"Finishing the requests in flight ({count}). Ctrl-C again stops at once.")
        server.finish(lambda: bool(stops) or time.monotonic() - began > arguments.drain_timeout)


def _on_stop_signals(handler: Any) -> None:
    for name in _STOP_SIGNALS:
        # A hang-up that `nohup` has us ignore stays ignored.
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):
            signal.signal(number, handler)


def _show_sample(addresses: Addresses) -> None:
    with Client(addresses.url("grpc")) as client:
        began = time.monotonic()
        try:
            reply = client.generate(messages=[{"role": "user", "content": _SAMPLE}], max_tokens=160)
        except InvalidRequest as error:  # a model that can't chat, or a tiny context
            _say(f"No sample: {error}")
            return
    _say(f"\n> {_SAMPLE}\n\n{reply.text}\n\n{summarise(reply, time.monotonic() - began)}\n")


def _announce(addresses: Addresses, settings: dict[str, Any]) -> None:
    body = json.dumps({"text_input": "What is the capital of France?", "max_tokens": 64})
    rows, context = settings["max_batch"], settings["max_context"]
    _say(
        f"Ready at {addresses.url('http')} and {addresses.url('grpc')}, for {rows} "
        f"requests at once of up to {context} tokens. Ctrl-C stops it. Try:\n\n"
        f"  curl {addresses.url('http')}/v2/models/{wire.STREAMING_MODEL}/generate -d '{body}'\n"
    )


def _say(text: str) -> None:
    with suppress(OSError):  # a terminal that has hung up must not cut a drain short
        print(text, flush=True)
