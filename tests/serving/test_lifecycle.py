"""Starting and stopping `remask serve`."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import urllib3

from remask.cli import main
from remask.serving.installation import find_triton
from remask.serving.server import TritonServer
from remask_client import Client, Reply, Unavailable
from tests.servers import REMASK, free_addresses, is_gone, port_flags, scrape, serving, wait_until

SLOW = {"max_tokens": 120, "strategy": "autoregressive"}


@pytest.fixture
def fail_to_serve(monkeypatch, capsys):
    """Runs the launcher in this process, which keeps its own signal handlers and its log."""
    monkeypatch.setattr("remask.cli.lifecycle._handle", lambda handler: None)
    monkeypatch.setattr("remask.logs.show_our_log", lambda style: None)

    def run(*arguments):
        assert main(["serve", *map(str, arguments)]) == 1
        return capsys.readouterr().err

    return run


def test_ctrl_c_finishes_what_is_in_flight_and_leaves_nothing(tmp_path):
    with (
        serving(
            tmp_path, start_new_session=True, env=os.environ | {"TMPDIR": str(tmp_path)}
        ) as server,
        Client(server.url("grpc")) as grpc,
        Client(server.url("http")) as http,
        ThreadPoolExecutor() as pool,
    ):
        children = server.children()
        (scratch,) = tmp_path.glob("remask-*")
        assert any(Path("/dev/shm").glob(f"{scratch.name}*"))
        listening = [c.laddr.ip for p in children for c in p.net_connections() if not c.raddr]
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        streams = [pool.submit(Reply.join, c.stream("1, 2, 3,", **SLOW)) for c in (grpc, http)]
        route = f"{server.url('http')}/v2/models/generator_unary/generate"
        body = {"text_input": "1, 2, 3,", "raw": True, **SLOW}
        unary = pool.submit(urllib3.request, "POST", route, json=body, timeout=90)
        wait_until(lambda: scrape(server.url("metrics"))["remask_requests_running"] == 3)

        os.killpg(server.process.pid, signal.SIGINT)
        wait_until(lambda: "Finishing" in server.output())
        with pytest.raises(Unavailable, match="shutting down"):
            grpc.generate("too late")

        assert [stream.result().completion_tokens for stream in streams] == [120, 120]
        assert unary.result().json()["completion_tokens"] == 120
        assert server.process.wait(30) == 0
    wait_until(lambda: all(map(is_gone, children)), 5)
    assert not any(Path("/dev/shm").glob(f"{scratch.name}*"))
    assert not scratch.exists()


def test_a_second_ctrl_c_ends_streams_with_an_error_and_one_line(tmp_path):
    endless = {"max_tokens": 4000, "ignore_eos": True}
    with serving(tmp_path, "--log-level=warning") as server, Client(server.url("http")) as http:
        body = {"prompt": "1, 2, 3,", "stream": True, **endless}
        route = f"{server.gateway}/v1/completions"
        events = urllib3.request("POST", route, json=body, preload_content=False, timeout=60)
        next(direct := http.stream("1, 2, 3,", **endless))
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Finishing" in server.output())
        server.process.send_signal(signal.SIGINT)

        with pytest.raises(Unavailable, match="was stopped"):
            list(direct)
        *_, error, done = events.read().decode().strip().split("\n\n")
        assert ("was stopped" in error, done) == (True, "data: [DONE]")
        assert server.process.wait(30) == 0
    after = server.output().partition("Ctrl-C again stops at once.\n")[2]
    assert after == "Stopping now. Requests in flight end with an error.\n"


def test_triton_does_not_outlive_a_killed_launcher(tmp_path, tiny_bundle):
    with serving(tmp_path, tiny_bundle.path, env=os.environ | {"TMPDIR": str(tmp_path)}) as server:
        children = server.children()
        server.process.kill()
        wait_until(lambda: all(map(is_gone, children)), 20)
    (scratch,) = tmp_path.glob("remask-*")
    for region in Path("/dev/shm").glob(f"{scratch.name}*"):
        region.unlink()


def test_the_launcher_ends_when_triton_cant_be_restarted(tmp_path, tiny_bundle):
    bundle = shutil.copytree(tiny_bundle.path, tmp_path / "bundle")
    with serving(tmp_path, bundle) as server:
        triton, *stubs = server.children()
        (bundle / "denoiser.onnx").unlink()
        triton.kill()
        assert server.process.wait(90) == 1
    assert "could not be restarted" in server.output()
    assert all(map(is_gone, stubs))


def test_a_busy_port_is_named(fail_to_serve):
    addresses = free_addresses()
    with socket.create_server(("127.0.0.1", addresses.grpc)):
        error = fail_to_serve(*port_flags(addresses))
    assert f":{addresses.grpc} (Address already in use): choose another --grpc-port" in error


def test_a_model_that_fails_inside_triton_is_named(
    fail_to_serve, tmp_path, tiny_bundle, monkeypatch
):
    bundle, start = shutil.copytree(tiny_bundle.path, tmp_path / "bundle"), TritonServer.start

    def start_without_weights(*arguments):  # the launcher has loaded the bundle by now
        (bundle / "denoiser.weights").unlink()
        start(*arguments)

    monkeypatch.setattr(TritonServer, "start", start_without_weights)
    (line,) = fail_to_serve(bundle, "--no-gateway", *port_flags(free_addresses())).splitlines()
    assert "Triton ended with status 1" in line
    assert f"{bundle}/denoiser.weights is missing or cut short" in line


@pytest.mark.parametrize("triton", ["on the path", "from the wheel"])
def test_a_foreign_numpy_on_the_python_path_is_passed_over(tmp_path, tiny_bundle, triton):
    """NVIDIA's image has one, and has its tritonserver on the path."""
    foreign = tmp_path / "dali"
    (foreign / "numpy").mkdir(parents=True)
    (foreign / "numpy" / "__init__.py").write_text("__version__ = '2.3.0'")
    command, environment = find_triton(tmp_path)
    libraries = shlex.quote(environment.get("LD_LIBRARY_PATH", ""))
    script = tmp_path / "tritonserver"
    script.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {shlex.join(command)} "$@"\n')
    script.chmod(0o755)
    hide_wheel = "import sys, remask.cli; sys.modules['pytriton'] = None; remask.cli.main()"
    launch = {
        "command": [sys.executable, "-c", hide_wheel] if triton == "on the path" else [REMASK],
        "env": os.environ
        | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(foreign)},
    }
    flags = [tiny_bundle.path, "--runtime=onnxruntime", "--no-gateway"]
    with serving(tmp_path, *flags, **launch) as server, Client(server.url("grpc")) as c:
        assert c.generate([1, 2], max_tokens=5).completion_tokens == 5


def test_the_wheel_holds_all_that_serving_needs(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        sizes = {entry.filename: entry.file_size for entry in wheel.infolist()}
    assert sizes["remask/adapters/smollm2-135m-instruct/adapter.safetensors"] < 10**7
    assert sizes.keys() >= {
        "remask/model_repository/generator/config.pbtxt",
        "remask/model_repository/generator_unary/1/model.py",
        "remask_client/client.py",
        "remask_export/onnx/graph.py",
    }
