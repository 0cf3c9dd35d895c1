"""What the commands that serve share: the gateway's flags, API keys, and stop signals."""

import argparse
import json
import logging
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from remask.bundle.files import read_text
from remask.cli import flags, request_defaults
from remask.logs import FORMATS, LEVELS, as_logged
from remask.serving.access import Sites, listed
from remask.serving.addresses import Certificate
from remask.serving.installation import ServerError

if TYPE_CHECKING:
    from remask.gateway.server import GatewayServer

log = logging.getLogger(__name__)

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_COMMENT = re.compile(r"(^|\s)#.*")
_NOT_OF_ONE_KEY = re.compile(r"""[^!-~]|[,;"']""")


def add_gateway_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each flag can also be a variable, as REMASK_MAX_BODY_MB for --max-body-mb."
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="flags in a YAML file")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add(
        "--drain-timeout",
        type=flags.number(float, 0),
        default=60,
        metavar="SECONDS",
        help="how long requests in flight may take after Ctrl-C",
    )
    add(
        "--log-level",
        "--uvicorn-log-level",
        type=str.lower,
        choices=LEVELS,
        default="info",
        help="default: %(default)s",
    )
    add(
        "--log-format", type=str.lower, choices=FORMATS, default="text", help="default: %(default)s"
    )
    add = parser.add_argument_group("access, on every port").add_argument
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help="one or more keys; can be repeated "
        "(default: REMASK_API_KEYS, parted by commas, and REMASK_API_KEY; or no key is asked for)",
    )
    add(
        "--api-key-file",
        type=Path,
        metavar="PATH",
        help="more keys, one a line; # starts a comment",
    )
    add(
        "--cors-origin",
        action="append",
        metavar="ORIGIN",
        help="a site whose pages may call the API, or *; can be repeated "
        "(default: REMASK_CORS_ORIGINS, parted by commas)",
    )
    add(
        "--allowed-origins",
        action="extend",
        dest="cors_origin",
        type=_json_list,
        metavar="JSON",
        help="--cors-origin, as a JSON list",
    )
    add(
        "--check-host",
        action="store_true",
        help="refuse a foreign Host header on every address, and not only on loopback: "
        "for a container whose ports are published on loopback",
    )
    add("--ssl-certfile", "--ssl-cert-file", type=Path, metavar="PEM", help="turns TLS on")
    add("--ssl-keyfile", "--ssl-key-file", type=Path, metavar="PEM", help="the certificate's key")
    request_defaults.add_flags(parser)
    add = parser.add_argument_group("gateway").add_argument
    add("--port", type=flags.PORT, default=8080, help="default: %(default)s")
    add(
        "--root-path",
        "--api-prefix",
        metavar="PATH",
        help="the prefix under which a proxy serves the gateway, such as /llm",
    )
    add("--otlp-traces-endpoint", metavar="URL", help="an OpenTelemetry collector, for traces")
    add(
        "--metrics",
        "--enable-prompt-tokens-details",
        "--enable-request-id-headers",
        action="store_true",
        dest="always_on",
        help="these are always on",
    )
    add(
        "--metrics-key",
        default="",
        metavar="KEY",
        help="a key that opens /metrics and nothing else (default: REMASK_METRICS_KEY)",
    )
    add(
        "--response-store-mb",
        type=flags.number(float, 0),
        default=64,
        metavar="MB",
        help="memory for the responses that previous_response_id names",
    )
    add(
        "--max-body-mb",
        type=flags.number(float, 0.001),
        metavar="MB",
        help="default: 8, or 48 if a model reads images",
    )


class Access(NamedTuple):
    keys: list[str]
    sites: Sites
    tls: Certificate | None

    @classmethod
    def read(cls, arguments: argparse.Namespace) -> "Access":
        keys = server_keys(arguments)
        if len(keys) > 1:  # this shows if a misspelt model folder was taken for a key
            log.info("The API takes %d keys", len(keys))
        certfile, keyfile = arguments.ssl_certfile, arguments.ssl_keyfile
        if keyfile and not certfile:
            raise ServerError("--ssl-keyfile needs --ssl-certfile")
        origins = [origin.rstrip("/") for origin in arguments.cors_origin or ()]
        tls = Certificate(certfile, keyfile) if certfile else None
        return cls(keys, Sites(origins, arguments.check_host), tls)

    def describe(self, host: str) -> str:
        """A line for the start-up banner, whose URLs show only the local address."""
        where = f"{host}, which is every address of this machine" if host == "0.0.0.0" else host
        return f"It listens on {where}, and asks for {'an' if self.keys else 'no'} API key."


def server_keys(arguments: argparse.Namespace) -> list[str]:
    keys = [key.strip() for key in arguments.api_key or ()]
    if not all(keys):
        raise ServerError("--api-key is empty")
    if arguments.api_key_file:
        keys += _read_keys(arguments.api_key_file)
    # A server that takes over vLLM's or llama-server's environment must not come up open.
    keys = keys or listed("VLLM_API_KEY") or listed("LLAMA_API_KEY")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise ServerError("an API key has a character that a header can't carry: use ASCII")
    return list(dict.fromkeys(keys))


def _read_keys(path: Path) -> list[str]:
    """Refuse a line such as `Ann abc`, so that neither word becomes a key by mistake."""
    keys = []
    for number, line in enumerate(read_text(path.expanduser()).split("\n"), 1):
        if _NOT_OF_ONE_KEY.search(key := _COMMENT.sub("", line).strip()):
            raise ServerError(
                f"--api-key-file {path}, line {number}: a line holds one key in ASCII, with no "
                "space, comma, semicolon or quote. A comment starts with #"
            )
        if key:
            keys.append(key)
    if not keys:
        raise ServerError(f"--api-key-file {path} has no key")
    return keys


def open_gateway(arguments: argparse.Namespace, access: Access) -> "GatewayServer":
    from remask.gateway.app import Settings  # imported lazily: FastAPI is slow to import
    from remask.gateway.server import GatewayServer

    tracer = None
    if arguments.otlp_traces_endpoint:
        from remask.gateway.tracing import open_tracer

        tracer = open_tracer(arguments.otlp_traces_endpoint)
    settings = Settings(
        api_keys=access.keys,
        sites=access.sites,
        max_body_mb=arguments.max_body_mb,
        response_store_mb=arguments.response_store_mb,
        metrics_key=arguments.metrics_key.strip(),
        root_path=f"/{(arguments.root_path or '').strip('/')}".rstrip("/"),
        defaults=request_defaults.read(arguments),
        tracer=tracer,
    )
    return GatewayServer(arguments.host, arguments.port, settings, access.tls)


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
        """Run `checks` until a signal comes. Returns a function that says when to stop draining."""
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


def _json_list(text: str) -> list[str]:
    if not text.lstrip().startswith("["):  # an item of a list in --config
        return [text]
    with suppress(ValueError):
        listed = json.loads(text)
        if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
            return listed
    raise argparse.ArgumentTypeError('must be a JSON list of strings, such as ["*"]')
