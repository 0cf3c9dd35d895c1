"""What the gateway itself keeps apart for each key."""

import pytest

from remask.gateway.apis.store import ResponseStore
from remask.gateway.errors import ApiError
from remask.gateway.routing.replicas import prefix_keys
from remask_client import Request
from tests.gateway.scripted import Scripted


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({}, ["", "a", "b", "m"]),
        ({"api_keys": ["a"]}, ["a"]),
        ({"api_keys": ["a", "b"]}, []),
        ({"api_keys": ["a", "b"], "metrics_key": "m"}, ["m"]),
        ({"metrics_key": "m"}, ["m"]),
    ],
)
def test_metrics_go_only_to_who_may_know_of_every_key(settings, allowed):
    http = Scripted(**settings).http
    for key in ("", "a", "b", "m"):
        response = http.get("/metrics?only=gateway", headers={"Authorization": f"Bearer {key}"})
        assert response.status_code == (200 if key in allowed else 401)


def test_the_metrics_key_opens_nothing_else():
    http = Scripted(api_keys=["a"], metrics_key="m").http
    assert http.get("/v1/models", headers={"Authorization": "Bearer m"}).status_code == 401


def test_a_full_store_evicts_from_the_key_that_holds_the_most():
    store = ResponseStore(1000)
    store.put(b"small", {"id": "kept"}, [])
    for n in range(10):
        store.put(b"large", {"id": str(n), "metadata": "x" * 400}, [])
    assert store.get(b"small", "kept") == ({"id": "kept"}, [])
    assert store.get(b"large", "8")
    for key, id_ in [(b"large", "7"), (b"large", "kept")]:
        with pytest.raises(ApiError):
            store.get(key, id_)


def test_a_replica_is_chosen_by_the_prompts_of_one_scope():
    scopes = [{}, {"tenant": "a"}, {"tenant": "b"}, {"tenant": "a", "cache_salt": "s"}]
    keys = {key for each in scopes * 2 for key in prefix_keys(Request(prompt="a" * 600, **each))}
    assert len(keys) == 2 * len(scopes)
