"""A hub that is busy or away."""

import shutil
from unittest.mock import Mock

import httpx
import huggingface_hub
import pytest

from remask.errors import ModelError
from remask_export.checkpoint import hub
from remask_export.checkpoint.checkpoint import Checkpoint
from tests.goldens import ROOT


def failure(status, **headers):
    request = httpx.Request("GET", "http://hub.test")
    response = httpx.Response(status, headers=headers, request=request)
    return httpx.HTTPStatusError(f"status {status}", request=request, response=response)


@pytest.fixture(autouse=True)
def waits(monkeypatch, tmp_path):
    waits = []
    monkeypatch.setattr(hub, "time", Mock(sleep=waits.append))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return waits


@pytest.mark.parametrize("call", ["model_info", "snapshot_download"])
def test_a_busy_hub_is_asked_again(fake_hub, monkeypatch, waits, call):
    fake_hub(ROOT / "sdar")
    answer = getattr(huggingface_hub, call)
    failures = [failure(429, **{"Retry-After": "7"}), failure(503)]

    def flaky(*args, **options):
        if failures:
            raise failures.pop()
        return answer(*args, **options)

    monkeypatch.setattr(huggingface_hub, call, flaky)
    assert Checkpoint.open("some/model").family.name == "sdar"
    assert waits == [1, 7]


def test_only_a_complete_snapshot_stands_in_for_the_hub(monkeypatch, waits):
    monkeypatch.setattr(huggingface_hub, "model_info", Mock(side_effect=failure(503)))
    snapshots = hub.snapshots_of("some/model")
    shutil.copytree(ROOT / "sdar", snapshots / "new", ignore=shutil.ignore_patterns("*tensors"))
    with pytest.raises(ModelError, match="can't download some/model: status 503"):
        Checkpoint.open("some/model")
    assert len(waits) == 6

    shutil.copytree(ROOT / "sdar", snapshots / "old")
    (snapshots / "new").touch()
    assert Checkpoint.open("some/model").origin.revision == "old"
    assert len(waits) == 6
