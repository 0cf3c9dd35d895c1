"""Today's names, flags, tensors, routes and metrics still serve the users of release 0.1."""

import argparse
import json
from pathlib import Path

import pytest

from tests.released.compatibility import breaks
from tests.released.surface import flags, read_surface, signature

RELEASED = json.loads((Path(__file__).parent / "0.1" / "surface.json").read_text())


@pytest.fixture(scope="module")
def today(server, default_engine):
    return read_surface(server, default_engine)


@pytest.mark.parametrize("part", RELEASED)
def test_the_released_surface_is_kept(today, part):
    assert list(breaks(RELEASED[part], today[part], (part,))) == []


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "ye[s]"},
        {"guided_choice": ["yes"]},
        {"extra_body": {"choices": ["yes"]}},
    ],
)
def test_the_body_fields_that_the_schema_leaves_out_are_kept(api, fields):
    body = {"messages": [{"role": "user", "content": "Hi!"}], "max_tokens": 8, **fields}
    reply = api.post("/v1/chat/completions", json=body).json()
    assert reply["choices"][0]["message"]["content"] == "yes"


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, c=2, d=3, *, e=4: None, True),
        (lambda a, b=1: None, False),
        (lambda z, b=1, *, c=2: None, False),
        (lambda b=1, a=0, *, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
    ],
)
def test_only_a_compatible_signature_passes(function, is_compatible):
    released = signature(lambda a, b=1, *, c=2: None)
    assert (not list(breaks(released, signature(function)))) is is_compatible


@pytest.mark.parametrize(
    ("arguments", "is_compatible"),
    [
        ({"a": {}, "b": {}, "--x": {"choices": "pqr"}, "--y": {}}, True),
        ({"b": {}, "a": {}, "--x": {"choices": "pq"}}, False),
        ({"a": {}, "b": {}, "--z": {"choices": "pq"}}, False),
        ({"a": {}, "b": {}, "--x": {"choices": "p"}}, False),
        ({"a": {}, "b": {}, "--x": {"choices": "pq"}, "--y": {"required": True}}, False),
    ],
)
def test_only_a_compatible_command_passes(arguments, is_compatible):
    def command(arguments):
        parser = argparse.ArgumentParser()
        for name, options in arguments.items():
            parser.add_argument(name, **options)
        return flags(parser)

    released = command({"a": {}, "b": {}, "--x": {"choices": "pq"}})
    assert (not list(breaks(released, command(arguments)))) is is_compatible
