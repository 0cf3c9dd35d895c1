"""Harmless checks of a gateway: ours, or the one at REMASK_TEST_URL with REMASK_TEST_KEY."""

import asyncio
import os

import httpx
import pytest

from tests.gateway.calls import CHAT, ENDLESS, FRANCE, events, joined

ASK = {"messages": FRANCE, "max_tokens": 16, "temperature": 0, "stream": True}
ABANDONED = int(os.environ.get("REMASK_TEST_ABANDONED", "100"))


@pytest.fixture
def target(request):
    url = os.environ.get("REMASK_TEST_URL") or request.getfixturevalue("server").gateway
    headers = {"Authorization": f"Bearer {os.environ.get('REMASK_TEST_KEY', 'none')}"}
    return {"base_url": url, "headers": headers, "timeout": 120, "trust_env": False}


def test_concurrent_users_get_right_answers_or_clean_refusals(target):
    async def ask_all():
        async with httpx.AsyncClient(**target) as client:
            return await asyncio.gather(*(client.post(CHAT, json=ASK) for _ in range(24)))

    responses = asyncio.run(ask_all())
    answered = [each for each in responses if each.status_code != 429]
    assert answered
    assert all("Paris" in joined(events(each)) for each in answered)
    assert all("retry-after" in each.headers for each in responses if each not in answered)


def test_abandoned_streams_free_their_slots(target):
    """There are far more than rows, and none would end by itself within the timeout."""

    async def abandon(client, count):
        for _ in range(count):
            async with client.stream(
                "POST", "/v1/completions", json=ENDLESS | {"stream": True}
            ) as r:
                assert r.status_code == 200

    async def run():
        async with httpx.AsyncClient(**target) as client, asyncio.timeout(60 + ABANDONED / 5):
            await asyncio.gather(*(abandon(client, ABANDONED // 5) for _ in range(5)))
            return await client.post(CHAT, json=ASK)

    assert "Paris" in joined(events(asyncio.run(run())))


def test_a_client_that_stops_reading_holds_no_one_up(target):
    flood = ENDLESS | {"stream": True, "diffusing": True, "logprobs": 20}
    with httpx.Client(**target) as client, client.stream("POST", "/v1/completions", json=flood):
        assert all("Paris" in joined(events(client.post(CHAT, json=ASK))) for _ in range(5))
        assert client.get("/health").status_code == 200
