import csv
import json
import os
import subprocess

import openpyxl
import pytest

from remask.batch.items import Template, read_items
from remask.batch.spreadsheet import write_spreadsheet
from remask.cli import main
from remask.gateway.app import Settings
from remask.gateway.routing.backends import LocalBackend
from remask.gateway.routing.models import Catalogue
from remask.gateway.server import GatewayServer
from remask.text.input_files.prompt_file import read_rows
from remask.text.input_files.rows import Row
from remask_client import InvalidRequest
from tests.servers import REMASK, free_addresses, wait_until

PROMPTS = ["Hello", "你好 🙂", "Hello", 'Say "hi", twice']


@pytest.fixture
def batch(tmp_path, tiny_bundle):
    """Runs the command on a file's bytes, and gives its status and rows."""

    def run(data, *flags, name="in.jsonl"):
        (path := tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        common = [f"--model={tiny_bundle.path}", "--max-tokens=6", "--temperature=0"]
        status = main(["batch", str(path), *common, *flags])
        return status, rows_of(path.with_suffix(".results.jsonl"))

    return run


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts(rows):
    return [row["response"]["body"]["choices"][0]["message"]["content"] for row in rows]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def test_files_as_people_save_them_read_as_clean_ones(batch, engine):
    asked = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    expected = [engine.generate(messages=each, max_tokens=6).text for each in asked]
    objects = [
        {
            "prompt": prompt,
            "steps": "no option",
            "suffix": None,
            "max_tokens": None,
            "messages": None,
        }
        for prompt in PROMPTS
    ]
    forms = {
        "a.txt": "\n".join(PROMPTS).encode(),
        "b.txt": "\r\n\r\n".join(PROMPTS).encode("utf-16"),
        "c.jsonl": jsonl(objects).replace("\n", "\r\n \r\n").encode("utf-8-sig"),
        "d.jsonl": jsonl({"body": {"messages": each}} for each in asked).encode("utf-16-be"),
        "e.json": json.dumps(objects, indent=2),
        "f.csv": 'Prompt;max_tokens\nHello;6\n你好 🙂;\n;\nHello;6.0\n"Say ""hi"", twice";',
    }
    for name, data in forms.items():
        assert texts(batch(data, name=name)[1]) == expected, name


def test_options_are_read_as_people_type_them(tmp_path):
    (table := tmp_path / "a.csv").write_text("Prompt;Max Tokens;Top-p\nHi;6;0,5\n;6;1")
    good, empty = read_items(read_rows(table), "m", {})
    assert (good.body["max_tokens"], good.body["top_p"]) == (6, 0.5)
    assert "nothing in a column named prompt" in empty.fault
    (item,) = read_items([Row(1, {"method": "post", "body": {"seed": "7"}})], "m", {})
    assert item.body["seed"] == 7


def test_a_bad_row_gets_an_error_row_and_can_be_mended(batch, capsys):
    good = {"custom_id": "a", "url": "/v1/completions", "method": "POST", "body": {"prompt": "x"}}
    lines = [
        jsonl([good, good]).encode(),
        b'{"prompt": "cut off\n{"prompt": 7}\n',
        jsonl(
            [good | {"custom_id": "b", "url": "/v1/embeddings"}, {"prompt": "x" * 5000}]
        ).encode(),
        jsonl([{"question": "?"}, {"prompt": "last"}]).encode(),
    ]
    status, rows = batch(b"".join(lines))
    causes = [None, "same custom_id", "JSON", "string", "url one of", "context", '"prompt"', None]
    assert status == 1
    assert [row["line"] for row in rows] == list(range(1, 9))
    for row, cause in zip(rows, causes, strict=True):
        assert cause in row["error"]["message"] if cause else row["error"] is None
    assert (rows[0]["custom_id"], rows[0]["response"]["body"]["object"]) == ("a", "text_completion")
    assert "2 answered (0 by an earlier run), 6 failed" in capsys.readouterr().out

    _, again = batch(jsonl([good, {"prompt": "mended"}, {"prompt": "last"}]))
    assert [row["response"] for row in again[::2]] == [rows[0]["response"], rows[7]["response"]]
    assert again[1]["error"] is None


def test_a_row_may_have_choices_or_a_schema(batch):
    rows = [{"prompt": "?", "choices": ["aye"]}, {"prompt": "?", "json_schema": {"const": 7}}]
    assert texts(batch(jsonl(rows), name="in.ndjson")[1]) == ["aye", "7"]


def test_a_table_without_prompts_is_not_read_as_lines_of_text(tmp_path, capsys):
    (path := tmp_path / "in.CSV").write_text("id,text\n1,Hello\n")
    assert main(["batch", str(path)]) == 1
    assert "column named prompt" in capsys.readouterr().err


def test_other_results_and_other_files_are_never_overwritten(batch, tmp_path, capsys):
    _, rows = batch('{"prompt": "one"}')
    assert batch('{"prompt": "two"}') == batch('{"prompt": "one"}', "--seed=1") == (1, rows)
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert batch('{"prompt": "one"}', f"--output={notes}")[0] == 1
    assert notes.read_text() == "mine"
    assert capsys.readouterr().err.count("choose another --output") == 3


def test_a_run_resumes_with_another_user_and_priority(batch):
    _, rows = batch('{"prompt": "one"}', "--priority=5")
    assert batch('{"prompt": "one"}', "--priority=-1", "--user=alice") == (0, rows)


def test_responses_rows_and_urls_without_v1_are_answered(batch, tmp_path):
    chat = {"url": "/chat/completions", "body": {"messages": [{"role": "user", "content": "Hi"}]}}
    response = {"url": "/v1/responses", "body": {"model": "gpt-4.1", "input": "Hi"}}
    status, rows = batch(jsonl([chat, response]), "--system=Be brief.")
    first, second = (row["response"]["body"] for row in rows)
    assert (status, first["object"], second["object"]) == (0, "chat.completion", "response")
    assert second["usage"]["total_tokens"] == first["usage"]["total_tokens"]
    write_spreadsheet(table := tmp_path / "out.csv", read_rows(tmp_path / "in.jsonl"), rows)
    answers = [row.value["answer"] for row in read_rows(table, columns=["answer"])]
    assert answers[0] == answers[1]


def test_a_template_takes_columns_as_data(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(
        "Review Text;temperature\nCafé {x};37\n;2".encode("cp1252")
    )
    template = Template('{review text} as {"a": {"b": 1}}')
    rows = read_rows(path, "cp1252", template.columns)
    good, empty = read_items(rows, "m", {}, template, "Be brief.")
    assert [m["content"] for m in good.body["messages"]] == [
        "Be brief.",
        'Café {x} as {"a": {"b": 1}}',
    ]
    assert "temperature" not in good.body
    assert "nothing in a column named review_text" in empty.fault
    assert Template("{{x}} {temperature}").fill(rows[0]) == "{x} 37"
    others = [(Template("{review text}"), "Be brief."), (template, None)]
    assert good.id not in [read_items(rows, "m", {}, *each)[0].id for each in others]
    with pytest.raises(InvalidRequest, match="columns are review_text, temperature"):
        Template("{review text} {stars}").check(rows)


def test_a_spreadsheet_comes_back_with_text_answers_and_resumes(tmp_path, tiny_bundle, capsys):
    book, path = openpyxl.Workbook(), tmp_path / "in.xlsx"
    answers = ["=1+1", "007", "-5"]
    book.active.append(["ID", "prompt", "choices", "answer"])
    for number, answer in enumerate(answers):
        book.active.append([number, "Café?", json.dumps([answer]), "mine"])
    book.save(path)

    def run(name):
        return main(["batch", str(path), f"--model={tiny_bundle.path}", f"-o={tmp_path / name}"])

    assert run("out.xlsx") == 0
    header, *rows = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    assert [cell.value for cell in header[:5]] == [
        "ID",
        "prompt",
        "choices",
        "answer",
        "model_answer",
    ]
    found = [(row[0].value, row[4].value, row[4].data_type) for row in rows]
    assert found == [(number, answer, "s") for number, answer in enumerate(answers)]

    (tmp_path / "out.xlsx.jsonl").rename(tmp_path / "out.csv")  # as release 0.1 left it
    assert run("out.csv") == 0
    assert "3 answered (3 by an earlier run)" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["model_answer"] for row in rows] == ["'=1+1", "007", "-5"]

    assert run("out.xlsx") == 1  # without its results, it could be anybody's file
    (tmp_path / "out.csv").write_text("my notes")
    os.utime(tmp_path / "out.csv.jsonl", (0, 0))
    assert run("out.csv") == run("out.csv") == 0
    assert [each.read_text() for each in tmp_path.glob("out.edited-*")] == ["my notes"]


def test_a_workbook_holds_any_text_or_says_that_it_was_cut(tmp_path):
    prompts = ["bell\x07 _x0041_", "x" * 40_000]
    write_spreadsheet(path := tmp_path / "a.xlsx", [Row(1, p) for p in prompts], [None, None])
    odd, long = (row.value for row in read_rows(path))
    assert odd == {"prompt": prompts[0], "error": "not answered yet"}
    assert "was cut" in long["warning"]


def test_a_run_through_a_gateway_with_a_key(batch, engine, tmp_path, capsys):
    _, direct = batch(jsonl([{"prompt": "one"}, {"prompt": "x" * 5000}]))
    command = ["batch", str(tmp_path / "in.jsonl"), "--max-tokens=6", "--temperature=0"]
    with GatewayServer("127.0.0.1", free_addresses().gateway, Settings(["k"])) as gateway:
        gateway.start(Catalogue({"tiny": LocalBackend(engine)}))
        command += [f"--url={gateway.url}", f"--output={tmp_path / 'out.jsonl'}"]
        for flags, cause in [([], "valid key"), (["--api-key=k", "--model=x"], "has no model x")]:
            assert (main([*command, *flags]), cause in capsys.readouterr().err) == (1, True)
        assert main([*command, "--api-key=k"]) == 1
    rows = rows_of(tmp_path / "out.jsonl")
    assert (rows[0]["id"], texts(rows[:1])) == (direct[0]["id"], texts(direct[:1]))
    assert rows[1]["error"]["code"] == "context_length_exceeded"


def test_a_killed_run_resumes_with_nothing_lost_or_doubled(tmp_path, server):
    path, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    path.write_text(jsonl({"custom_id": n, "prompt": f"Count from {n}."} for n in range(12)))
    command = [REMASK, "batch", path, "-o", output, "--url", server.url("http"), "--max-tokens=8"]
    with subprocess.Popen([*command, "--concurrency=1"]) as process:
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") >= 3)
        process.kill()
    kept = output.read_bytes().splitlines(keepends=True)[:3]
    output.write_bytes(b"".join(kept)[:-20])  # as a kill in the middle of a write leaves it
    subprocess.run(command, check=True)
    assert [row["custom_id"] for row in rows_of(output)] == list(range(12))
    assert output.read_bytes().startswith(b"".join(kept[:2]))
    assert {each.name for each in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}
