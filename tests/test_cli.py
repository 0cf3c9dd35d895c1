import io
import json
import os
import subprocess
import sys

import pytest

from remask.cli import main
from tests import tiny
from tests.servers import REMASK, free_addresses


def test_export_then_generate(tiny_model, tiny_oracle, tmp_path, capsys):
    assert main(["export", str(tiny_model), "-o", str(tmp_path / "bundle")]) == 0
    bundle = capsys.readouterr().out.strip()
    assert main(["generate", "--model", bundle, "--raw", "hi", "--max-tokens", "9", "--json"]) == 0
    expected = tiny.oracle_greedy(tiny_oracle, tiny.byte_tokenizer().encode("hi").ids, 9)
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_watch_shows_masks(tiny_bundle, capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    assert main(["generate", "--model", str(tiny_bundle.path), "hi", "--watch"]) == 0
    captured = capsys.readouterr()
    assert "░" in captured.out
    assert "tokens per pass" in captured.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", ""], "the prompt is empty"),
        (["generate", "caf\udce9"], "not valid UTF-8"),
        (["generate", "hi", "--temperature", "nan"], "temperature must be"),
        (["generate", "hi", "--url", "grpc://127.0.0.1:1", "--threads", "2"], "server's to set"),
        (["export", "./no/such/folder"], "neither a folder nor a hub id"),
        (["export", __file__], "is a file"),
        (["export", "--adapter", "nowhere"], "no adapter at nowhere"),
        (["adapt", "model", "--prompts", "nowhere.txt"], "can't read nowhere.txt"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_no_network_is_named(tmp_path):
    nobody = free_addresses().url("http")
    settings = {"HF_ENDPOINT": nobody, "HF_HOME": str(tmp_path), "REMASK_HOME": str(tmp_path)}
    result = subprocess.run(
        [REMASK, "export"], env=os.environ | settings, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "Check the network" in result.stderr
    assert "Traceback" not in result.stderr


def test_exporting_and_generating_need_neither_torch_nor_transformers(tmp_path):
    new = tiny.write_checkpoint(tmp_path, spread=0.123)  # so that no bundle of it is cached
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None); "
        "import remask.cli; sys.exit(remask.cli.main())"
    )
    command = [sys.executable, "-c", program, "generate", "hi", "--model", new]
    assert subprocess.run(command).returncode == 0


def test_chat_remembers_until_cleared(server, capsys, monkeypatch):
    question = "What is my name?\n"
    typed = f"Hello,\\\nmy name is Zebulon.\n\n{question}/clear\n{question}/exit\nunread\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    assert main(["chat", "--url", server.url("grpc"), "--max-tokens=12", "--stop=\n"]) == 0
    _, knowing, cleared = capsys.readouterr().out.splitlines()
    assert "Zebulon" in knowing
    assert "Zebulon" not in cleared


def test_chat_drops_old_turns_and_outlives_an_error(tiny_bundle, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(["x" * 200, *["y" * 40] * 3])))
    assert main(["chat", f"--model={tiny_bundle.path}", "--max-context=160", "--max-tokens=9"]) == 0
    notes = capsys.readouterr().err
    assert "the prompt has 218 tokens" in notes
    assert "oldest turn was dropped" in notes
    assert notes.count("tokens per pass") == 3
