"""A server's settings from a file and from variables, and its keys."""

import pytest

from remask.cli import main, make_parser
from remask.cli.lifecycle import server_keys
from remask.serving.installation import ServerError


@pytest.fixture
def parse(tmp_path, monkeypatch):
    def run(*words, config=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"REMASK_{name}", value)
        if config is not None:
            (tmp_path / "config.yaml").write_text(config, "utf-8-sig", newline="\r\n")
            words = (*words, f"--config={tmp_path / 'config.yaml'}")
        return make_parser().parse_args(["serve", *map(str, words)])

    return run


CONFIG = """\
model: team/filed
port: 9000
max_model_len: 8k
api-key: [0123, no]
allowed-origins: ["*"]
enforce-eager: true
enable-prefix-caching: false
hf-overrides: {rope_theta: 5}
"""


def test_a_config_takes_vllms_names_and_keeps_text_as_it_is(parse):
    got = parse(config=CONFIG)
    assert (got.model, got.port, got.max_context) == ("team/filed", 9000, 8000)
    assert (got.api_key, got.cors_origin) == (["0123", "no"], ["*"])
    assert (got.enforce_eager, got.prefix_cache_mb, got.hf_overrides) == (
        True,
        0,
        {"rope_theta": 5},
    )


def test_a_flag_wins_over_the_config_and_that_over_a_variable(parse):
    got = parse("team/typed", "--api_key", "k", config=CONFIG, PORT="1", MAX_BATCH="3")
    assert (got.model, got.api_key, got.port, got.max_batch) == ("team/typed", ["k"], 9000, 3)
    assert got.warnings == ["REMASK_PORT is ignored: a flag or --config replaces it"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"config": "max-bach: 4"},
            "line 1: there is no setting max-bach (did you mean --max-batch",
        ),
        ({"config": "host: a\nport: many"}, "line 2: argument --port"),
        ({"config": "api-key: #secret"}, "api-key has no value"),
        ({"config": "hf-overrides:\n  rope_theta:"}, "hf-overrides has no value"),
        ({"config": "port: 1\nport: 2"}, "port is set twice"),
        ({"config": "port: [1, 2]"}, "--port takes one value"),
        ({"config": "api-key: 'secret"}, "not valid YAML"),
        ({"config": "chat-template: mine.jinja"}, "chat_template.jinja"),
        ({"NO_GATEWAY": "maybe"}, "REMASK_NO_GATEWAY: must be true or false"),
    ],
)
def test_a_mistake_is_named_with_its_place(parse, capsys, given, message):
    with pytest.raises(SystemExit):
        parse("--jinja", **given)
    error = capsys.readouterr().err
    assert message in error
    assert "secret" not in error


def test_a_variable_that_sets_nothing_is_warned_of(parse, capsys):
    got = parse(MAX_BACH="4", PORT="tcp://10.0.0.1:80")
    assert (got.port, len(got.warnings)) == (8080, 2)
    assert main(["generate", ""]) == 1
    assert "REMASK_MAX_BACH is ignored" in capsys.readouterr().err


def test_a_comment_in_a_key_file_is_no_key(parse, tmp_path):
    (path := tmp_path / "keys").write_text("# the team\n\n a#1 # Ann\n#old\nb=", "utf-8-sig")
    assert server_keys(parse("--api-key-file", path)) == ["a#1", "b="]
    for text, message in [("a\nAnn b", "line 2"), ("a,b", "line 1"), ("# none", "has no key")]:
        path.write_text(text)
        with pytest.raises(ServerError, match=message):
            server_keys(parse("--api-key-file", path))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--no-gateway", "--temp=0"], "give it to `remask gateway`"),
        ([f"--ssl-certfile={__file__}"], "PEM certificate"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_start(capsys, monkeypatch, flags, message):
    monkeypatch.setattr("remask.cli.lifecycle._handle", lambda handler: None)
    monkeypatch.setattr("remask.logs.show_our_log", lambda style: None)
    assert main(["serve", *flags]) == 1
    assert message in capsys.readouterr().err
