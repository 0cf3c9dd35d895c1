"""What the commands that serve share: their signals, their drain, and the gateway's flags."""

import argparse
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from remask.cli import options
from remask.serving.installation import ServerError

if TYPE_CHECKING:
    from remask.gateway.server import GatewayServer

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


def add_gateway_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument(
        "--drain-timeout",
        type=options.number(float, 0),
        default=60,
        metavar="SECONDS",
        help="how long requests in flight may take after Ctrl-C (default: %(default)s)",
    )
    group = parser.add_argument_group("gateway")
    group.add_argument("--port", type=options.PORT, default=8080, help="default: %(default)s")
    group.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help="can be repeated (default: REMASK_API_KEYS, parted by commas; or no key is asked for)",
    )
    group.add_argument(
        "--cors-origin",
        action="append",
        metavar="ORIGIN",
        help="a site whose pages may call the API, or *; can be repeated "
        "(default: REMASK_CORS_ORIGINS, parted by commas)",
    )
    group.add_argument(
        "--max-body-mb",
        type=options.number(float, 0.001),
        default=8,
        metavar="MB",
        help="default: %(default)s",
    )


def open_gateway(arguments: argparse.Namespace) -> "GatewayServer":
    from remask.gateway.app import Settings  # on use, since FastAPI would slow every command
    from remask.gateway.server import GatewayServer

    keys = arguments.api_key or _listed("REMASK_API_KEYS")
    if not all(key.strip() for key in keys):
        raise ServerError("--api-key is empty")
    origins = arguments.cors_origin or _listed("REMASK_CORS_ORIGINS")
    settings = Settings(keys, [origin.rstrip("/") for origin in origins], arguments.max_body_mb)
    return GatewayServer(arguments.host, arguments.port, settings)


class Signals:
    """Until `arm`, a stop signal interrupts. Then one starts a drain, and the next ends it."""

    def __init__(self, drain_timeout: float) -> None:
        self._drain_timeout, self._count = drain_timeout, 0
        _handle(signal.default_int_handler)

    def arm(self) -> None:
        _handle(self._note)

    def has_come(self) -> bool:
        return self._count > 0

    def wait(self, *checks: Callable[[], None]) -> Callable[[], bool]:
        """Run `checks` until a signal comes. What this returns says when to give up draining."""
        while not self.has_come():
            for check in checks:
                check()
            time.sleep(0.1)
        deadline, seen = time.monotonic() + self._drain_timeout, self._count
        return lambda: self._count > seen or time.monotonic() > deadline

    def _note(self, *_: Any) -> None:
        self._count += 1


def say(text: str) -> None:
    with suppress(OSError):  # a terminal that has hung up must not cut a drain short
        print(text, flush=True)


def _handle(handler: Any) -> None:
    for name in _STOP_SIGNALS:
        # A hang-up that `nohup` has us ignore stays ignored.
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):
            signal.signal(number, handler)


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()
