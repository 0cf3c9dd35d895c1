import pytest

from tests.servers import serving


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Real Triton, with the default model's real weights."""
    with serving(tmp_path_factory.mktemp("server")) as server:
        yield server
    assert "Traceback" not in server.output()


@pytest.fixture(params=["grpc", "http"])
def url(request, server):
    return server.url(request.param)
