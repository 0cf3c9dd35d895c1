import pytest


@pytest.fixture(params=["grpc", "http"])
def url(request, server):
    return server.url(request.param)
