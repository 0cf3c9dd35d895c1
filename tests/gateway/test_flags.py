"""Keys and the model on one command line, and the log's form."""

import json
import logging
import re

import pytest

from remask.cli import make_parser
from remask.logs import LogStyle, as_logged, show_our_log


@pytest.mark.parametrize(
    ("line", "keys", "model"),
    [
        ("--api-key a b", "a b", None),
        ("--api-key a org/my-model", "a", "org/my-model"),
        ("--api-key a b . --port 1", "a b", "."),
        ("--api-key a b+/c==", "a b+/c==", None),
        ("m --api-key a org/k-1 --api-key c", "a org/k-1 c", "m"),
        ("--api-key a b --model m", "a b", "m"),
        ("--api-key=a m", "a", "m"),
    ],
)
def test_serve_tells_keys_from_the_model(line, keys, model):
    arguments = make_parser().parse_args(["serve", *line.split()])
    assert (arguments.api_key, arguments.model) == (keys.split(), model)


@pytest.mark.parametrize("keys", ["a Zm9v/YmFy", "a sk-Zm9v/YmFy", "team/k-1 team/Zm9v-2"])
def test_a_word_that_could_be_either_is_refused_and_not_shown(capsys, keys):
    with pytest.raises(SystemExit):
        make_parser().parse_args(["serve", "--api-key", *keys.split()])
    error = capsys.readouterr().err
    assert "could be a key or the model" in error
    assert "Zm9v" not in error


def test_the_gateway_tells_keys_from_addresses():
    arguments = make_parser().parse_args(["gateway", "--api-key", "k=1", "b==", "x=h:1", "y=h:2"])
    assert (arguments.api_key, arguments.models) == (["k=1", "b=="], ["x=h:1", "y=h:2"])


def test_a_servers_lines_have_a_time_and_a_level(capsys):
    try:
        for format_ in ("text", "json"):
            show_our_log(LogStyle("warning", format_))
            logging.getLogger("remask.test").info("hidden")
            logging.getLogger("remask.test").warning("shown")
        assert json.loads(as_logged("a\nb", "triton"))["message"] == "a\nb"
    finally:
        show_our_log()
    text, structured = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z WARNING shown", text)
    assert json.loads(structured).items() >= {"level": "WARNING", "message": "shown"}.items()
