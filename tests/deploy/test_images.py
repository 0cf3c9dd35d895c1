"""The CPU and load images, as their own user. `make check-images` builds them and runs this."""

import json
import os
import subprocess

import httpx
import pytest

from tests.deploy.stack import deployed, from_chart, from_compose
from tests.deploy.tools import compose
from tests.gateway.calls import CHAT, FRANCE

BUILDER = os.environ.get("REMASK_TEST_BUILDER")

pytestmark = [
    pytest.mark.skipif(not BUILDER, reason="`make check-images` runs these"),
    pytest.mark.timeout(1200),
]


def output(*command):
    return subprocess.check_output(command, text=True).strip()


class Image:
    """Its containers share this machine's network, and have no capability, as in Compose."""

    def __init__(self, name):
        if BUILDER == "docker":
            self._config = json.loads(output("docker", "image", "inspect", name))[0]["Config"]
            self._state = output("docker", "volume", "create")
        else:
            self._config = json.loads(output("buildah", "inspect", name))["Docker"]["config"]
            self._state = output("buildah", "from", "--pull-never", name)
        self._name = name

    def entrypoint(self, **variables):
        program, *rest = self._config["Entrypoint"]
        return [*self.command_for(program, **variables), *rest]

    def command_for(self, program, **variables):
        of_hub = {k: v for k, v in os.environ.items() if k.startswith(("HF_HUB_", "HF_ENDPOINT"))}
        flags = [f"--env={name}={value}" for name, value in (of_hub | variables).items()]
        flags += ["--cap-drop=ALL"]
        if BUILDER == "docker":
            flags += ["--network=host", "--shm-size=1g", f"--volume={self._state}:/data"]
            return ["docker", "run", "--rm", "--init", *flags, "--entrypoint", program, self._name]
        return ["buildah", "run", "--isolation=chroot", *flags, self._state, "--", program]

    def remove(self):
        output(*(["docker", "volume"] if BUILDER == "docker" else ["buildah"]), "rm", self._state)


@pytest.fixture(scope="module")
def images():
    found = Image("remask-cpu"), Image("remask-load")
    yield found
    for image in found:
        image.remove()


def test_neither_runs_as_root(images):
    assert [output(*image.command_for("id"), "-u") for image in images] == ["10001"] * 2


@pytest.mark.parametrize("read", [from_compose, from_chart])
def test_the_cpu_image_serves_and_the_load_image_loads_it(images, read, tmp_path):
    cpu, load = images
    with deployed(read(), tmp_path, cpu.entrypoint(), cpu.command_for) as (triton, front):
        assert "native in fp32" in triton.output()
        body = {"messages": FRANCE, "choices": ["Paris", "Oslo"], "temperature": 0}
        reply = httpx.post(front.gateway + CHAT, json=body, timeout=60, trust_env=False)
        assert reply.json()["choices"][0]["message"]["content"] == "Paris"

        moved = {"http://gateway:8080": front.gateway}
        moved |= {
            "grpc://triton:8001": triton.url("grpc"),
            "http://triton:8000": triton.url("http"),
        }
        given = compose("--profile=load")["locust"]["environment"]
        variables = {name: moved[value] for name, value in given.items() if value}
        flags = ["--headless", "--only-summary", "-u3", "-r3", "-t10s", "--max-tokens=16"]
        assert " 0 failures" in output(*load.entrypoint(**variables), *flags)
