"""The containers' own commands, probes and queries, run outside a container."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests.deploy.stack import deployed, from_chart, from_compose
from tests.deploy.tools import CHART, EVERYTHING, ROOT, objects, tool
from tests.gateway.calls import CHAT, FRANCE
from tests.servers import free_addresses, running, wait_until


@pytest.mark.parametrize("read", [from_compose, from_chart])
@pytest.mark.default_cases("from_chart")
def test_the_commands_serve_and_the_probes_tell(read, tmp_path):
    bin_ = Path(sys.prefix) / "bin"
    with deployed(read(), tmp_path, [bin_ / "remask"], lambda program: [bin_ / program]):
        pass


def test_prometheus_finds_every_metric_that_we_name(server, api, tmp_path):
    config = (ROOT / "deploy/compose/prometheus.yml").read_text().replace(": 5s", ": 1s")
    config = config.replace("triton:8002", f"127.0.0.1:{server.addresses.metrics}")
    config = config.replace("gateway:8080", f"127.0.0.1:{server.addresses.gateway}")
    (tmp_path / "prometheus.yml").write_text(config)
    (tmp_path / "metrics-key").write_text("none")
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
