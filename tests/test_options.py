"""Request options are declared once, and every way in follows that declaration."""

import json

import pytest

from remask.cli import main, make_parser, request_flags
from remask.gateway.apis.openai_requests import ChatBody, TextBody
from remask_client import InvalidRequest, Request, wire
from remask_client.request import OPTIONS
from scripts.sync_options import generated_files

# A valid value of each type. None of them is an option's default.
SAMPLES = {int: 3, float: 0.5, str: "threshold", list[str]: ["a"]}
OBJECTS = {"chat_template_kwargs": {"a": 1}, "logit_bias": {"5": 1.0}}


def sample(name):
    option = OPTIONS[name]
    if name in OBJECTS:
        return OBJECTS[name]
    if option.kind.choices:
        return option.kind.choices[0]
    return not option.default if option.kind.type is bool else SAMPLES[option.kind.type]


def test_the_configs_and_the_docs_table_are_current():
    for path, text in generated_files().items():
        assert path.read_text("utf-8") == text, "run scripts/sync_options.py"


@pytest.mark.parametrize("name", [name for name in OPTIONS if OPTIONS[name].cli])
def test_a_flag_sets_its_option(name):
    value, flag = sample(name), name.replace("_", "-")
    if isinstance(value, bool):
        words = [f"--{flag}" if value else f"--no-{flag}"]
    else:
        words = [f"--{flag}", str(value[0] if isinstance(value, list) else value)]
    arguments = make_parser().parse_args(["batch", "prompts.txt", *words])
    assert request_flags.decoding_options(arguments) == {name: value}


def test_the_help_shows_a_default_once_and_no_empty_one(capsys):
    with pytest.raises(SystemExit):
        main(["finetune", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "passes over DATA (default: 3)" in shown
    assert "default: a tenth of DATA --raw put no chat template around a `prompt` --epochs" in shown


def test_the_help_is_the_declared_one(capsys):
    with pytest.raises(SystemExit):
        main(["generate", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "--steps N The maximum number of denoising passes for the whole answer." in shown


@pytest.mark.parametrize("name", [name for name in OPTIONS if OPTIONS[name].gateway])
def test_a_body_field_sets_its_option(name):
    given = {"stream": True, name: sample(name)}
    chat = ChatBody.model_validate(given | {"messages": [{"role": "user", "content": "Hi"}]})
    for body in (chat, TextBody.model_validate(given | {"prompt": "Hi"})):
        (request,) = body.requests(None, "id")
        assert json.dumps(getattr(request, name)) == json.dumps(sample(name))


@pytest.mark.parametrize("priority", [-(2**31), -1, 0, 2**31 - 1])
def test_user_and_priority_survive_the_tensors(priority):
    request = Request(prompt="Hi", user="é" * 256, priority=priority)
    received = {
        name: wire.from_array(name, wire.INPUTS[name], wire.to_array(wire.INPUTS[name], value))
        for name, value in wire.encode_request(request, stream=False).items()
    }
    assert wire.decode_request(received, can_chat=True) == (request, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user": "x" * 257}, "user must have at most 256 characters, not 257"),
        ({"user": 7}, "user must be a string"),
        ({"priority": -(2**31) - 1}, "priority must be an integer from -2147483648 to 2147483647"),
        ({"priority": True}, "priority must be an integer"),
    ],
)
def test_a_bad_user_or_priority_is_refused(options, message):
    with pytest.raises(InvalidRequest, match=message):
        Request(prompt="Hi", **options)
