"""An error's fields survive Triton, which passes on only text."""

import pytest

from remask_client import ContextLengthExceeded, DeadlineExceeded, InternalError, InvalidRequest
from remask_client.errors import from_wire


@pytest.mark.parametrize(
    "error",
    [
        InvalidRequest("two\nlines", param="top_k"),
        InvalidRequest("it quotes the request: [param=seed limit=3]"),
        InvalidRequest("it ends in []", param="regex"),
        ContextLengthExceeded("too long", limit=8192, prompt_tokens=9030),
        DeadlineExceeded("overloaded: late"),
        InternalError(""),
    ],
    ids=repr,
)
def test_an_error_is_the_same_after_the_wire(error):
    received = from_wire(error.to_wire())
    assert (type(received), str(received), vars(received)) == (type(error), str(error), vars(error))
