"""What the commands that serve share: their signals, their drain, and the gateway's flags."""

import argparse
import json
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remask.cli import options
from remask.logs import FORMATS, LEVELS, LogStyle, as_logged, show_our_log
from remask.serving.installation import ServerError

if TYPE_CHECKING:
    from remask.gateway.server import GatewayServer

log = logging.getLogger(__name__)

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
    parser.add_argument(
        "--log-level",
        "--uvicorn-log-level",
        type=str.lower,
        choices=LEVELS,
        help="default: REMASK_LOG_LEVEL, or info",
    )
    parser.add_argument("--log-format", choices=FORMATS, help="default: REMASK_LOG_FORMAT, or text")
    group = parser.add_argument_group("gateway")
    group.add_argument("--port", type=options.PORT, default=8080, help="default: %(default)s")
    group.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help="one or more keys; can be repeated "
        "(default: REMASK_API_KEYS, parted by commas; or no key is asked for)",
    )
    group.add_argument("--api-key-file", type=Path, metavar="PATH", help="more keys, one a line")
    group.add_argument(
        "--cors-origin",
        action="append",
        metavar="ORIGIN",
        help="a site whose pages may call the API, or *; can be repeated "
        "(default: REMASK_CORS_ORIGINS, parted by commas)",
    )
    group.add_argument(
        "--allowed-origins",
        action="extend",
        dest="cors_origin",
        type=_json_list,
        metavar="JSON",
        help="--cors-origin, as a JSON list",
    )
    group.add_argument(
        "--metrics",
        "--enable-prompt-tokens-details",
        "--enable-request-id-headers",
        action="store_true",
        dest="always_on",
        help="these are always on",
    )
    group.add_argument(
        "--metrics-key",
        default=os.environ.get("REMASK_METRICS_KEY", ""),
        metavar="KEY",
        help="a key that opens /metrics and nothing else (default: REMASK_METRICS_KEY)",
    )
    group.add_argument(
        "--response-store-mb",
        type=options.number(float, 0),
        default=64,
        metavar="MB",
        help="memory for the responses that previous_response_id names (default: %(default)s)",
    )
    group.add_argument(
        "--max-body-mb",
        type=options.number(float, 0.001),
        default=8,
        metavar="MB",
        help="default: %(default)s",
    )


def start_log(arguments: argparse.Namespace) -> None:
    try:
        usual = LogStyle.from_environment()
    except ValueError as error:
        raise ServerError(str(error)) from None
    show_our_log(LogStyle(arguments.log_level or usual.level, arguments.log_format or usual.format))


def open_gateway(arguments: argparse.Namespace) -> "GatewayServer":
    from remask.gateway.app import Settings  # on use, since FastAPI would slow every command
    from remask.gateway.server import GatewayServer

    given = arguments.cors_origin or _listed("REMASK_CORS_ORIGINS")
    origins = [origin.rstrip("/") for origin in given]
    sizes = arguments.max_body_mb, arguments.response_store_mb
    settings = Settings(
        _keys(arguments), origins, *sizes, metrics_key=arguments.metrics_key.strip()
    )
    if len(settings.api_keys) > 1:  # so that a misspelt folder that was taken for a key shows
        log.info("The API takes %d keys", len(settings.api_keys))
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
        has_given_up = False

        def gives_up() -> bool:
            nonlocal has_given_up
            if not has_given_up and (self._count > seen or time.monotonic() > deadline):
                has_given_up = True
                say("Stopping now. Requests in flight end with an error.")
            return has_given_up

        return gives_up

    def _note(self, *_: Any) -> None:
        self._count += 1


def say(text: str) -> None:
    with suppress(OSError):  # a terminal that has hung up must not cut a drain short
        print(as_logged(text, "remask"), flush=True)


def _handle(handler: Any) -> None:
    for name in _STOP_SIGNALS:
        # A hang-up that `nohup` has us ignore stays ignored.
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):
            signal.signal(number, handler)


def _keys(arguments: argparse.Namespace) -> list[str]:
    keys = list(arguments.api_key or ())
    if arguments.api_key_file:
        if not (filed := arguments.api_key_file.read_text("utf-8", "replace").split()):
            raise ServerError(f"--api-key-file {arguments.api_key_file} has no key")
        keys += filed
    if not all(key.strip() for key in keys):
        raise ServerError("--api-key is empty")
    # A server that takes over vLLM's or llama-server's environment must not come up open.
    return keys or _listed("REMASK_API_KEYS") or _listed("VLLM_API_KEY") or _listed("LLAMA_API_KEY")


def _json_list(text: str) -> list[str]:
    with suppress(ValueError):
        listed = json.loads(text)
        if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
            return listed
    raise argparse.ArgumentTypeError('must be a JSON list of strings, such as ["*"]')


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()
