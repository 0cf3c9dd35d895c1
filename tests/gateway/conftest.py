import httpx
import pytest


@pytest.fixture
def api(server):
    with httpx.Client(base_url=server.gateway, timeout=120, trust_env=False) as client:
        yield client
