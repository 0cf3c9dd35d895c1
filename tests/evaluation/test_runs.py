import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from remask.cli import main
from remask.evaluation import tasks
from tests.evaluation.test_judging import DOUBLE

CAPITALS = [
    {"prompt": "What is the capital of France?", "answer": "Paris"},
    {"prompt": "What is the capital of Italy?", "answer": ["Rome", "Roma"]},
    {"prompt": "What is the capital of Spain?", "answer": "Atlantis"},
    {"prompt": "word " * 9000, "answer": "too long"},
]


@pytest.fixture
def evaluate(tmp_path):
    def run(*arguments):
        assert main(["eval", *map(str, arguments), f"--output={tmp_path / 'out'}"]) == 0
        return json.loads((tmp_path / "out" / "results.json").read_text())

    return run


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@contextmanager
def other_server(answer):
    """Has OpenAI's routes and nothing of ours. `answer` gives a body's status and text."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            rows = gzip.compress(json.dumps(DOUBLE).encode())
            self.send(200, rows if self.path.endswith(".gz") else b'{"data": [{"id": "other"}]}')

        def do_POST(self):
            status, text = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            choice = {"message": {"content": text}} if "chat" in self.path else {"text": text}
            self.send(status, json.dumps({"choices": [choice]}).encode())

        def send(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_sweep_through_the_gateway_gives_a_table_json_and_a_plot(
    evaluate, server, tmp_path, capsys
):
    flags = ["--url", server.gateway, "--strategies=self_speculation,autoregressive"]
    path = write(tmp_path / "capitals.jsonl", CAPITALS)
    fast, plain, lossy = evaluate(
        "custom", "--data", path, "--thresholds=0", "--max-tokens=12", *flags
    )
    assert [(r["right"], r["count"], len(r["refusals"])) for r in (fast, plain)] == [(2, 4, 1)] * 2
    assert plain["tokens_per_pass"] <= 1 < fast["tokens_per_pass"] < lossy["tokens_per_pass"]
    assert "| capitals | threshold 0.0 " in capsys.readouterr().out
    assert (tmp_path / "out" / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_needle_fills_its_length_and_one_seed_repeats_under_load(
    evaluate, tiny_bundle, tmp_path
):
    same, _ = evaluate("needle", "repeatability", "--lengths=1000", f"--model={tiny_bundle.path}")
    assert (same["right"], same["count"]) == (10, 10)
    lines = (tmp_path / "out" / "answers.jsonl").read_text().strip().split("\n")
    lengths = [row["prompt_tokens"] for row in map(json.loads, lines) if "needle" in row["task"]]
    assert len(lengths) == 5
    assert all(850 < length < 976 for length in lengths)


def test_a_server_that_finds_needles_and_never_repeats_itself_scores_so(evaluate):
    numbers = iter(range(999))
    with other_server(lambda body: (200, f"{body['messages']} {next(numbers)}")) as url:
        same, needle = evaluate("needle", "repeatability", "--lengths=4000", "--url", url)
    assert (same["right"], needle["right"], needle["tokens_per_pass"]) == (1, 5, None)


def test_a_run_that_fails_resumes_and_another_server_gets_only_openais_fields(evaluate, tmp_path):
    path = write(
        tmp_path / "sums.jsonl", [{"question": f"{n}?", "answer": f"#### {n}"} for n in range(5)]
    )
    asked = []

    def answer(body):
        assert body.keys() == {"model", "messages", "temperature", "seed", "max_tokens"}
        asked.append(body["messages"][0]["content"][0])
        return (401 if len(asked) == 3 else 200), f"The answer is {asked[-1]}."

    with other_server(answer) as url:
        assert main(["eval", f"gsm8k={path}", f"--url={url}", f"--output={tmp_path / 'out'}"]) == 1
        with (tmp_path / "out" / "answers.jsonl").open("a") as journal:
            journal.write('\n{"key": "cut sho')
        assert evaluate(f"gsm8k={path}", f"--url={url}")[0]["right"] == 5
    assert "".join(asked) == "012234"


def test_data_is_downloaded_and_code_runs_only_with_the_flag(
    evaluate, monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("REMASK_HOME", str(tmp_path))
    with other_server(lambda _: (200, "    return 2 * x")) as url:
        monkeypatch.setattr(tasks, "PUBLISHER", url)
        assert main(["eval", "humaneval", f"--url={url}"]) == 1
        assert "--run-code" in capsys.readouterr().err
        assert evaluate("humaneval", "--run-code", f"--url={url}")[0]["right"] == 1
        kept = tasks.download("a/HumanEval.jsonl.gz")
        kept.write_bytes(bytes(len(whole := kept.read_bytes())))
        assert tasks.download("a/HumanEval.jsonl.gz").read_bytes()[10:] == whole[10:]
    assert main(["eval", "gsm8k"]) == 1
    assert "give --data" in capsys.readouterr().err


def test_a_bad_row_is_named(tmp_path, capsys):
    path = write(tmp_path / "rows.jsonl", [CAPITALS[0], {"prompt": "?"}])
    assert main(["eval", f"custom={path}"]) == 1
    assert 'line 2: expected an "answer"' in capsys.readouterr().err
