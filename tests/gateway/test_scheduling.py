"""What the gateway tells the scheduler, and what it reports of the prefix cache."""

import json

import pytest
from fastapi.testclient import TestClient

from remask.gateway.app import Settings, create_app
from remask.gateway.routing.models import Catalogue
from remask_client import Update
from tests.gateway.calls import CHAT, FRANCE, events, user

KEYS = ("first-secret", "second-secret")


class RecordingBackend:
    """Reports the request's seed as its count of cached tokens."""

    def __init__(self):
        self.requests = []

    async def call(self, request, stream):
        self.requests.append(request)
        yield Update(finish_reason="stop", prompt_tokens=20, cached_tokens=request.seed or 0)


@pytest.fixture
def backend():
    return RecordingBackend()


@pytest.fixture
def post(backend):
    def send(key=None, keys=(), path=CHAT, **fields):
        client = TestClient(create_app(Catalogue({"tiny": backend}), Settings(api_keys=keys)))
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return client.post(path, content=json.dumps({"messages": FRANCE} | fields), headers=headers)

    return send


@pytest.fixture
def user_of(post, backend):
    def find(*arguments, **fields):
        assert post(*arguments, **fields).status_code == 200
        return backend.requests[-1].tenant, backend.requests[-1].user

    return find


@pytest.mark.parametrize("keys", [(), KEYS])
def test_each_key_and_each_of_its_users_has_its_own_share(user_of, keys):
    callers = [(key, name) for key in KEYS for name in (None, "alice", "bob")]
    users = [user_of(key, keys, user=name) for key, name in callers]
    assert users == [user_of(key, keys, user=name) for key, name in callers]
    assert len(set(users)) == len(callers)
    assert len({tenant for tenant, _ in users} - {None}) == len(KEYS)
    assert "secret" not in str(users)


def test_without_a_key_only_the_body_names_a_user(user_of):
    assert user_of() == (None, None)
    assert len({user_of(user="alice"), user_of(user="bob"), user_of()}) == 3


def test_a_body_cannot_name_its_tenant(user_of):
    other, _ = user_of(KEYS[0], KEYS)
    for claim in ({"tenant": other}, {"extra_body": {"tenant": other}}):
        assert user_of(KEYS[1], KEYS, **claim) == user_of(KEYS[1], KEYS)


def test_any_string_or_integer_names_a_user(user_of):
    names = ["x" * 100_000, "x" * 100_000 + "y", "\ud800", "你好\0", 0, 10**400]
    assert len({user_of(user=name) for name in names} - {user_of()}) == len(names)


@pytest.mark.parametrize("value", ["", None, True, 1.5, ["alice"], {"id": "alice"}])
def test_any_other_user_is_ignored(user_of, value):
    assert user_of(KEYS[0], user=value) == user_of(KEYS[0])


def test_every_choice_has_the_priority_and_the_user(post, backend):
    post(path="/v1/completions", prompt=["a", "b"], n=2, priority=-5, user="alice")
    assert [each.priority for each in backend.requests] == [-5] * 4
    assert len({each.user for each in backend.requests} - {None}) == 1


@pytest.mark.parametrize("priority", ["high", 1.5, 2**31])
def test_a_bad_priority_is_a_400(post, priority):
    response = post(priority=priority)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "priority")


def test_a_prompt_is_cached_only_as_far_as_none_of_its_choices_computed_it(post):
    usage = post(path="/v1/completions", prompt=["a", "b"], n=3, seed=7).json()["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]) == (40, {"cached_tokens": 14})
    second_is_cold = post(n=2, seed=2**64 - 1).json()["usage"]
    assert second_is_cold["prompt_tokens_details"] == {"cached_tokens": 0}


def test_usage_reports_the_cached_tokens_of_a_repeated_prompt(api):
    body = {"messages": user("Count these words: " + "lantern " * 200), "max_tokens": 1}
    body |= {"user": "alice", "priority": -1}
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    cold, warm = (api.post(CHAT, json=body).json()["usage"] for _ in range(2))
    assert cold["prompt_tokens_details"]["cached_tokens"] < 64
    for usage in (warm, events(api.post(CHAT, json=streamed))[-1]["usage"]):
        assert 128 <= usage["prompt_tokens_details"]["cached_tokens"] <= usage["prompt_tokens"]
