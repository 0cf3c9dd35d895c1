"""Run the gateway alone, in front of Triton servers."""

import argparse
import re

from remask.cli.lifecycle import Access, Signals, add_gateway_flags, open_gateway, say
from remask_client import InvalidRequest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="ID=ADDRESS",
        help="a model id and its Triton's gRPC address, as in coder=127.0.0.1:8001, or several "
        "parted by commas. The first is the default",
    )
    add_gateway_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from remask.gateway.routing.backends import TritonBackend
    from remask.gateway.routing.models import Catalogue

    access = Access.read(arguments)
    signals, backends = Signals(arguments.drain_timeout), {}
    for given in arguments.models:
        id_, _, address = given.rpartition("=")
        if not id_ or id_ in backends or re.search("https?://", address):
            raise InvalidRequest(f"{given}: give each id once, with gRPC's port: chat=host:8001")
        urls = (each if "://" in each else f"grpc://{each}" for each in address.split(","))
        backends[id_] = TritonBackend(*urls, drops_silent=True, keys=access.keys)
    with open_gateway(arguments, access) as gateway:
        gateway.start(Catalogue(backends))
        signals.arm()
        say(f"Ready at {gateway.url}, for {', '.join(backends)}. Ctrl-C stops it.")
        say(access.describe(arguments.host))
        gateway.finish(signals.wait(gateway.check_alive))
