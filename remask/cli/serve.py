"""Serve a model: on Triton over gRPC and HTTP, and through the OpenAI and Mercury routes."""

import argparse
import json
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from remask.api import Engine
from remask.cli import flags, request_defaults
from remask.cli.display import summarise
from remask.cli.lifecycle import Access, Signals, add_gateway_flags, open_gateway, say
from remask.config import EngineConfig
from remask.serving.addresses import Addresses
from remask.serving.background import BackgroundLoop
from remask.serving.installation import TritonMissing
from remask.serving.server import TritonServer
from remask.serving.supervisor import Supervisor, plan_launch
from remask_client import Client, InvalidRequest, wire

if TYPE_CHECKING:
    from remask.serving.proxy import TritonProxy

_GATEWAYS_OWN = (*request_defaults.NAMES, "root_path", "otlp_traces_endpoint")
_SAMPLE = "Write a Python function that checks whether a number is prime."
_QUESTION = "What is the capital of France?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--model", "-m", "-hf", dest="model_flag", metavar="MODEL", help="the same")
    parser.add_argument(
        "--served-model-name",
        "--alias",
        "-a",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the model's ids in the API; the first is the default (default: the model's name)",
    )
    parser.add_argument("--sample", action="store_true", help="print one answer once ready")
    add_gateway_flags(parser)
    group = parser.add_argument_group("Triton")
    for protocol, port in Addresses().ports.items():
        group.add_argument(
            f"--{protocol}-port",
            type=flags.PORT,
            default=port,
            metavar="PORT",
            help="default: %(default)s",
        )
    group.add_argument(
        "--metrics-host",
        metavar="HOST",
        help="for the metrics port, which asks for no key (default: --host; with keys, 127.0.0.1)",
    )
    group.add_argument(
        "--hang-timeout",
        type=flags.number(float, 1),
        metavar="SECONDS",
        help="restart Triton if a step takes this long (default: 30, or more for a slow model)",
    )
    group.add_argument("--no-gateway", action="store_true", help="run Triton alone")
    flags.add_loading_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from remask.serving.proxy import TritonProxy  # imported lazily: aiohttp is slow to import

    signals, access = Signals(arguments.drain_timeout), Access.read(arguments)
    ports = arguments.http_port, arguments.grpc_port, arguments.metrics_port
    config = EngineConfig(arguments.model, **flags.loading_options(arguments))
    if arguments.no_gateway:
        _refuse_gateway_flags(arguments)
    elif arguments.port in ports:
        raise InvalidRequest("--port is the gateway's, and must differ from Triton's ports")
    metrics_host = arguments.metrics_host or ("127.0.0.1" if access.keys else None)
    public = Addresses(arguments.host, *ports, metrics_host=metrics_host)
    with closing(TritonProxy(public, *access)) as proxy:
        try:
            triton = TritonServer(proxy.private, keys=access.keys)
        except TritonMissing as error:
            if arguments.no_gateway:
                raise
            say(f"{error}.\nSo the model runs in this process, behind the gateway alone.")
            _serve_in_process(arguments, access, config, signals)
        else:
            with triton:
                public.check_free()
                _serve_on_triton(triton, proxy, arguments, access, config, signals)


def _refuse_gateway_flags(arguments: argparse.Namespace) -> None:
    for name in _GATEWAYS_OWN:
        if getattr(arguments, name) is not None:
            raise InvalidRequest(
                f"{name.replace('_', '-')} is a setting of the gateway: "
                "with --no-gateway, give it to `remask gateway`"
            )


def _serve_on_triton(
    triton: TritonServer,
    proxy: "TritonProxy",
    arguments: argparse.Namespace,
    access: Access,
    config: EngineConfig,
    signals: Signals,
) -> None:
    from remask.gateway.routing.backends import TritonBackend
    from remask.gateway.routing.models import Catalogue

    addresses = triton.addresses
    with ExitStack() as stack:
        gateway = None
        if not arguments.no_gateway:
            gateway = stack.enter_context(open_gateway(arguments, access))
        loop = gateway.loop if gateway else stack.enter_context(closing(BackgroundLoop()))
        launch = plan_launch(config)
        say(f"Starting Triton with {launch.description}")
        supervisor = Supervisor(triton, launch, arguments.hang_timeout)
        supervisor.start()
        stack.callback(supervisor.stop_watching)
        stack.enter_context(proxy.serving(loop, triton.unlock))
        with triton.client() as client:
            facts = client.describe()
            if gateway:
                backend = TritonBackend(addresses.url("grpc"), keys=access.keys)
                gateway.start(Catalogue(dict.fromkeys(_names(arguments, facts), backend)))
            signals.arm()
            if arguments.sample:
                _show_sample(client)
        _announce(facts, arguments.host, access, gateway.url if gateway else None, proxy.public)

        checks = [lambda: supervisor.check(signals.has_come)]
        is_late = signals.wait(*checks, *([gateway.check_alive] if gateway else []))
        supervisor.stop_watching()

        def give_up() -> bool:
            return is_late() or triton.fault() is not None

        triton.refuse_new_requests()
        if count := addresses.in_flight():
            say(f"Finishing the requests in flight ({count}). Ctrl-C again stops at once.")
        if gateway:
            gateway.finish(give_up)
        triton.finish(give_up)


def _serve_in_process(
    arguments: argparse.Namespace, access: Access, config: EngineConfig, signals: Signals
) -> None:
    from remask.gateway.routing.backends import LocalBackend
    from remask.gateway.routing.models import Catalogue

    with (
        open_gateway(arguments, access) as gateway,
        Engine.from_config(config) as engine,
    ):
        facts = engine.describe()
        gateway.start(Catalogue(dict.fromkeys(_names(arguments, facts), LocalBackend(engine))))
        signals.arm()
        if arguments.sample:
            _show_sample(engine)
        _announce(facts, arguments.host, access, gateway.url, None)
        gateway.finish(signals.wait(gateway.check_alive))


def _names(arguments: argparse.Namespace, facts: dict[str, Any]) -> list[str]:
    """The model's ids in the API. As in llama-server, one flag can hold several, with commas."""
    given = ",".join(arguments.served_model_name or ()).split(",")
    names = [name.strip() for name in given if name.strip()] or [facts["model"]]
    for name in set(names).intersection(facts["loras"]):
        raise InvalidRequest(f"{name} is the model's own id: give that LoRA another name")
    return names


def _show_sample(source: Client | Engine) -> None:
    began = time.monotonic()
    try:
        reply = source.generate(messages=[{"role": "user", "content": _SAMPLE}], max_tokens=160)
    except InvalidRequest as error:  # a model that can't chat, or a tiny context
        say(f"No sample: {error}")
        return
    say(f"\n> {_SAMPLE}\n\n{reply.text}\n\n{summarise(reply, time.monotonic() - began)}\n")


def _announce(
    facts: dict[str, Any], host: str, access: Access, gateway: str | None, triton: Addresses | None
) -> None:
    lines = [
        f"Ready for {facts['max_batch']} requests at once, of up to {facts['max_context']} tokens. "
        "Ctrl-C stops it.",
        access.describe(host),
    ]
    curl = 'curl -H "Authorization: Bearer $REMASK_API_KEY"' if access.keys else "curl"
    if gateway:
        body = json.dumps({"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 64})
        lines.append(f"\nPlayground at {gateway}, and OpenAI's and Mercury's API:")
        lines.append(f"  {curl} {gateway}/v1/chat/completions -d '{body}'")
    if triton:
        body = json.dumps({"text_input": _QUESTION, "max_tokens": 64})
        grpc, http = (triton.url(each, bool(access.tls)) for each in ("grpc", "http"))
        lines.append(f"\nTriton at {grpc}, and over HTTP:")
        lines.append(f"  {curl} {http}/v2/models/{wire.STREAMING_MODEL}/generate -d '{body}'")
    say("\n".join(lines))
