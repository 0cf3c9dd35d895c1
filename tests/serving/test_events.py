import pytest

from remask_client import RemaskError
from remask_client.http_transport import _Events


@pytest.mark.parametrize("data", [b"<html>", b"\xff", b"7", b"null", b'{"error": {"code": 502}}'])
def test_a_garbled_event_is_our_own_error(data):
    with pytest.raises(RemaskError):
        list(_Events().feed(b"data: " + data + b"\n\n"))
