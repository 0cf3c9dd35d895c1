"""The arithmetic and the commands of benchmarks/peers, without any peer."""

from pathlib import Path

import pytest

from benchmarks import launch
from benchmarks.peers import llama, openvino, tables
from benchmarks.peers.client import Answer, decoding_rate, prefill_rate
from benchmarks.peers.contest import OURS, PLAIN


def answer(seconds, text="Yes.", prompt_tokens=50):
    return [Answer(text, prompt_tokens, 11, 1, 2, 2 + seconds)]


def test_a_slow_player_is_compared_on_the_prompts_that_it_took():
    results = {OURS: {0: answer(1), 1: answer(4)}, "peer": {0: answer(2)}}
    assert tables.rates(results, decoding_rate) == {OURS: "4.0", "peer": "5.0 (2.00, on 1 of 2)"}
    assert tables.rates(results, prefill_rate)[OURS] == "25.0"


def test_a_peer_is_checked_against_its_own_plain_text():
    results = {
        PLAIN: {0: answer(1), 1: answer(1)},
        "peer": {0: answer(1, "Yeah")},
        "peer, speculative": {0: answer(1, "Yeah"), 1: answer(1, "No.")},
    }
    found = tables.checks(results)
    assert found["As its plain text"]["peer, speculative"] == "1 of 1"
    assert found["As ours"]["peer"] == "the first 50%"


def test_another_prompt_stops_the_run():
    with pytest.raises(SystemExit, match="another prompt"):
        tables.checks({PLAIN: {0: answer(1)}, "peer": {0: answer(1, prompt_tokens=49)}})


def test_the_flags_of_another_build_come_last():
    command = llama.server_command(Path("m.gguf"), 2, 8, 100, ["fork", "-rtr"])
    assert " ".join(command) == "fork -m m.gguf -np 8 -c 800 -t 2 -tb 2 -rtr"


def test_telemetry_is_off_before_openvinos_python_starts(tmp_path, monkeypatch):
    python = tmp_path / "venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.touch()
    monkeypatch.setattr(openvino, "_HOME", tmp_path)
    command = openvino.server_command(tmp_path, 2, 1, 1024)
    assert "OPENVINO_TELEMETRY_OPTOUT=1" in command[: command.index(str(python))]


def test_a_folder_that_is_no_checkout_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="not a checkout"), launch.serving(None, checkout=tmp_path):
        pass


def test_the_home_of_a_checkout_links_to_all_its_packages(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "TOOLS", tmp_path)
    checkout = Path(__file__).resolve().parents[1]
    launch._home_of(checkout)
    links = {link.name: link.resolve() for link in launch._home_of(checkout).iterdir()}
    assert sorted(links) == ["remask", "remask_build", "remask_client", "remask_export"]
    assert all(target.is_relative_to(checkout) for target in links.values())
