"""The programs that check deployment files. `make deploy-tools` fetches them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "remask"
EVERYTHING = [
    "--set=autoscaling.enabled=true,monitoring.enabled=true,triton.direct.enabled=true",
    "--set=ingress.enabled=true,ingress.host=llm.test,ingress.tlsSecret=tls,ingress.className=x",
    "--set=hubTokenSecret=hub,apiKeysSecret=keys,image.pullSecrets={pull},triton.gpus=2",
    "--set=cache.accessMode=ReadWriteMany,cache.storageClass=nfs,gateway.corsOrigins={*}",
    "--set=triton.flags={--max-context=4096},triton.nodeSelector.pool=gpu",
]
CPU = [f"--values={CHART / 'values-cpu.yaml'}"]


def tool(name):
    path = shutil.which(name, path=f"{ROOT}/.tools/deploy/bin:{os.environ['PATH']}")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name}: make deploy-tools")
    return path


def helm(*arguments):
    command = [tool("helm"), *arguments, "--set=image.registry=images.test/team"]
    return subprocess.run(command, capture_output=True, text=True)


def render(*flags):
    result = helm("template", "demo", CHART, *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout


def objects(*flags):
    found = filter(None, yaml.safe_load_all(render(*flags)))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def compose(*flags, **variables):
    command = [
        tool("docker-compose"),
        "-f",
        "docker-compose.yml",
        *flags,
        "config",
        "--format=json",
    ]
    output = subprocess.check_output(command, cwd=ROOT, env={"HOME": "/nowhere", **variables})
    return json.loads(output)["services"]
