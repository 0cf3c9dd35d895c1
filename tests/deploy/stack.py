"""Runs the commands and probes that Compose and the chart give to their containers."""

import re
import subprocess
from contextlib import contextmanager

import httpx

from tests.deploy.tools import CPU, compose, objects
from tests.gateway.calls import CHAT, FRANCE
from tests.servers import serving


def from_compose():
    services = compose()
    probes = {name: each["healthcheck"]["test"][1:] for name, each in services.items()}
    return services["triton"]["command"], services["gateway"]["command"], list(probes.values())


def from_chart():
    found = objects(*CPU)
    triton, gateway = (
        found["Deployment", f"demo-{name}"]["spec"]["template"]["spec"]["containers"][0]
        for name in ("triton", "gateway")
    )
    kinds = ("startupProbe", "readinessProbe", "livenessProbe")
    probes = [triton[kind]["exec"]["command"] for kind in kinds]
    for path in {gateway[kind]["httpGet"]["path"] for kind in kinds}:
        get = f"urllib3.request('GET', 'http://127.0.0.1:8080{path}')"
        probes.append(["python", "-c", f"import urllib3; exit({get}.status != 200)"])
    return triton["args"], gateway["args"], probes


def stop(server):
    """The signal goes to `remask` itself, since `buildah run` would kill it instead."""
    inside = (process for process in server.children() if process.name() == "remask")
    next(inside, server.process).terminate()
    return server.process.wait(90)


@contextmanager
def deployed(commands, folder, entrypoint, command_for):
    """Checks the probes and a chat. Only the addresses are changed, to free ones on loopback."""
    serve, gateway, probes = commands
    launch = {"command": entrypoint, "cwd": folder, "seconds": 600}

    def statuses():
        ports = {":8001": f":{triton.addresses.grpc}", ":8080": f":{front.addresses.gateway}"}
        moved = [[re.sub(":8001|:8080", lambda m: ports[m[0]], w) for w in p] for p in probes]
        lines = {(*command_for(program), *rest) for program, *rest in moved}
        return {subprocess.run(line, capture_output=True).returncode for line in lines}

    local = ["--host=127.0.0.1", "--metrics-host=127.0.0.1"]
    with serving(folder, *serve[1:], *local, verb=serve[0], **launch) as triton:
        words = [re.sub(r"[\w-]+:8001", triton.url("grpc"), word) for word in gateway[1:]]
        with serving(folder, *words, "--host=127.0.0.1", verb=gateway[0], **launch) as front:
            assert statuses() == {0}
            body = {"model": serve[1], "messages": FRANCE, "max_tokens": 9, "temperature": 0}
            reply = httpx.post(front.gateway + CHAT, json=body, timeout=60, trust_env=False)
            assert "Paris" in reply.text
            yield triton, front
            assert (stop(front), stop(triton)) == (0, 0)
    assert statuses() == {1}
