import gc
import os
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import huggingface_hub
import numpy as np
import pytest
import torch

from remask import Engine
from remask.loading import selection
from remask.loading.fp8 import gate
from remask.loading.models import prepare_bundle
from remask.runtimes.hardware import find_gpus
from remask_export.writer import Fp8Plan
from tests import tiny
from tests.interpreter import import_interpreted_kernels
from tests.probe import probed_engine
from tests.servers import serving
from tests.tiers import mark_slow

if CAN_INTERPRET := bool(find_spec("triton") and not find_gpus()):
    import_interpreted_kernels()


def pytest_configure(config):
    """Workers inherit the variables. With one home, they export each model only once."""
    gc.set_threshold(50_000)
    os.environ["OMP_NUM_THREADS"] = "1"  # see `one_thread`
    if not hasattr(config, "workerinput"):
        home = os.environ["REMASK_HOME"] = tempfile.mkdtemp(prefix="remask-tests-")
        config.add_cleanup(lambda: shutil.rmtree(home))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    mark_slow(items, config.rootpath)


def pytest_collection_finish():
    """Otherwise every full garbage collection walks all that the tests have imported."""
    gc.freeze()


@pytest.fixture
def interpreted(monkeypatch):
    """The GPU runtimes run their real kernels, where they would run the references."""
    if not CAN_INTERPRET:
        pytest.skip("needs Triton and no GPU: with one, `make accept-gpu` checks the kernels")
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture
def ungated(monkeypatch):
    """All matrices, and a cache if asked, go to FP8. Random weights would fail the slow gates."""
    monkeypatch.setattr(gate, "plan_fp8", lambda *_: Fp8Plan())

    def cache_scales(bundle, *_):
        return np.full((bundle.architecture.layers, bundle.architecture.heads, 2), 0.25, np.float32)

    monkeypatch.setattr(selection, "gated_cache_scales", cache_scales)


@pytest.fixture(scope="session")
def remask_home():
    return Path(os.environ["REMASK_HOME"])


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Where tests share the cores, a model's threads only wait on each other."""
    torch.set_num_threads(1)
    with mock.patch("remask.engine.limits.usable_cores", return_value=1):
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_adapter(tmp_path_factory, tiny_model):
    return tiny.write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model)


@pytest.fixture(scope="session")
def tiny_bundle(tiny_model, tiny_adapter):
    return prepare_bundle(tiny_model, adapter=tiny_adapter)


@pytest.fixture(scope="session")
def tiny_oracle(tiny_model):
    return tiny.load_oracle(tiny_model)


@pytest.fixture
def probed(tiny_bundle):
    """Makes an engine on the tiny model with the given limits, and gives its runtime too."""
    engines = []

    def make(bundle=tiny_bundle, **limits):
        engine, runtime = probed_engine(bundle, **limits)
        engines.append((engine, runtime))
        return engine, runtime

    yield make
    for engine, runtime in engines:
        runtime.may_run.set()
        engine.close()


@pytest.fixture
def fake_hub(monkeypatch):
    """Makes a folder the hub's answer to every id. Gives the list of files that are asked for.

    `sizes` has files that are only listed.
    """

    def hold(folder, sizes=()):
        asked = []

        def download(name, revision, allow_patterns, **_):
            assert revision == folder.name
            asked.extend(allow_patterns)
            return folder

        files = {path.name: path.stat().st_size for path in folder.iterdir()} | dict(sizes)
        siblings = [SimpleNamespace(rfilename=name, size=size) for name, size in files.items()]
        info = SimpleNamespace(sha=folder.name, siblings=siblings)
        monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return asked

    return hold


@pytest.fixture
def engine(probed):
    return probed()[0]


@pytest.fixture(scope="session")
def default_engine():
    with Engine.load() as engine:
        yield engine


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Real Triton and the gateway, with the default model's real weights."""
    with serving(tmp_path_factory.mktemp("server")) as server:
        yield server
    assert "Traceback" not in server.output()


@pytest.fixture
def api(server):
    with httpx.Client(base_url=server.gateway, timeout=120, trust_env=False) as client:
        yield client
