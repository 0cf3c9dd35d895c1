"""The containers' own commands, probes and queries, run outside a container."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests.deploy.tools import CHART, CPU, EVERYTHING, ROOT, compose, objects, tool
from tests.gateway.calls import CHAT, FRANCE
from tests.servers import free_addresses, running, serving, wait_until

# Or a folder that build/install.sh has filled.
BIN = Path(os.environ.get("REMASK_TEST_INSTALL") or sys.prefix) / "bin"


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


@pytest.mark.parametrize("read", [from_compose, from_chart])
def test_the_commands_serve_and_the_probes_tell(read, tmp_path):
    """Only the addresses are changed, to free ones on loopback."""
    serve, gateway, probes = read()
    local = {"command": [BIN / "remask"], "cwd": tmp_path}

    def statuses():
        ports = {":8001": f":{triton.addresses.grpc}", ":8080": f":{front.addresses.gateway}"}
        moved = [[re.sub(":8001|:8080", lambda m: ports[m[0]], w) for w in p] for p in probes]
        runs = [subprocess.run([BIN / p[0], *p[1:]], capture_output=True) for p in moved]
        return {run.returncode for run in runs}

    with serving(tmp_path, *serve[1:], "--host=127.0.0.1", verb=serve[0], **local) as triton:
        words = [re.sub(r"[\w-]+:8001", triton.url("grpc"), word) for word in gateway[1:]]
        with serving(tmp_path, *words, "--host=127.0.0.1", verb=gateway[0], **local) as front:
            assert statuses() == {0}
            body = {"model": serve[1], "messages": FRANCE, "max_tokens": 9, "temperature": 0}
            reply = httpx.post(front.gateway + CHAT, json=body, timeout=60, trust_env=False)
            assert "Paris" in reply.text
    assert statuses() == {1}


def test_prometheus_finds_every_metric_that_we_name(server, api, tmp_path):
    config = (ROOT / "deploy/compose/prometheus.yml").read_text().replace(": 5s", ": 1s")
    config = config.replace("triton:8002", f"127.0.0.1:{server.addresses.metrics}")
    config = config.replace("gateway:8080", f"127.0.0.1:{server.addresses.gateway}")
    (tmp_path / "prometheus.yml").write_text(config)
    (tmp_path / "alerts.yml").write_text(alerts := (CHART / "files/alerts.yml").read_text())
    rules = yaml.safe_load(alerts)["groups"][0]["rules"]
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    drawn = [target["expr"] for panel in panels for target in panel["targets"]]
    scaler = objects(*EVERYTHING)["HorizontalPodAutoscaler", "demo-triton"]
    named = str([drawn, [rule["expr"] for rule in rules], scaler])
    address = f"127.0.0.1:{free_addresses().http}"

    def ask(route, **query):
        with suppress(httpx.TransportError, ValueError):
            url = f"http://{address}/api/v1/{route}"
            return httpx.get(url, params=query, trust_env=False).json().get("data")

    def finds(expression):
        return bool((ask("query", query=expression) or {}).get("result"))

    api.post(CHAT, json={"messages": FRANCE, "max_tokens": 4})
    with running([tool("prometheus"), f"--web.listen-address={address}"], tmp_path):
        wait_until(lambda: all(map(finds, drawn)))
        for selector in re.findall(r"remask_\w+(?:\{.*?\})?", named):
            assert finds(selector), selector
        assert len(ask("rules")["groups"][0]["rules"]) == len(rules)
    runbook = (ROOT / "docs/deploy.md").read_text()
    assert all(rule["alert"] in runbook for rule in rules)
