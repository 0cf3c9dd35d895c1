import json

import pytest

from remask.text.prompt_file import read_prompts, read_rows
from remask_client import InvalidRequest

PROMPTS = ["Café, s'il vous plaît", "[1, 2] 你好\u2028again"]
ROWS = [{"prompt": prompt, "kind": "chat"} for prompt in PROMPTS]
CHATS = [
    {"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": "an answer"}]}
    for p in PROMPTS
]


def lines(rows):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


FORMS = {
    "plain.txt": "\n".join(PROMPTS),
    "blank-rows.txt": "\n\n" + " \n\n".join(PROMPTS) + "\n\n",
    "rows.jsonl": lines(ROWS),
    "rows.txt": lines(ROWS),
    "chats.jsonl": lines(CHATS),
    "roles.jsonl": lines(CHATS).replace('"user"', '"User"').replace("assistant", "ASSISTANT "),
    "array.json": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.jsonl": lines(ROWS).replace("}", "},"),
    "table.csv": "Export\n\nKind, Prompt \n" + "".join(f'chat,"{p}"\n,\n' for p in PROMPTS),
    "table.tsv": "prompt\tkind\n" + "".join(f"{p}\tchat\n" for p in PROMPTS),
    "strings.json": json.dumps(PROMPTS),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_prompts(tmp_path, name, newline, encoding):
    (tmp_path / name).write_text(FORMS[name], encoding, newline=newline)
    chats = [prompt.messages for prompt in read_prompts(tmp_path / name)]
    assert chats == [[{"role": "user", "content": prompt}] for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"text": "b"}', 'line 2: expected a "prompt"'),
        (b'[\n{"prompt": "a"},\n{"prompt": "b",\n"c"}]', "line 4: not valid JSON"),
        (b'{"prompt": " "}', "line 1: the prompt is empty"),
        (b"one\ncaf\xe9", "line 2: not UTF-8"),
        (b"\n \n", "holds no prompts"),
    ],
)
def test_a_bad_file_is_named_by_line(tmp_path, data, message):
    (tmp_path / "prompts").write_bytes(data)
    with pytest.raises(InvalidRequest, match=message):
        read_prompts(tmp_path / "prompts")


def test_a_line_is_one_row_even_if_it_starts_like_json(tmp_path):
    (text := tmp_path / "a.txt").write_text('{"a": 1} is what?\nNext')
    assert [row.value for row in read_rows(text)] == ['{"a": 1} is what?', "Next"]
    (lines := tmp_path / "a.jsonl").write_text('3 ways to cook\n"Next"')
    assert [(row.line, bool(row.fault)) for row in read_rows(lines)] == [(1, True), (2, False)]


def test_a_tables_faults_are_named_by_line(tmp_path):
    (path := tmp_path / "a.csv").write_text('prompt,id\n"Two\nlines",1\nHello, you,2\nBye,3\n')
    rows = [(row.line, row.fault and "quote" in row.fault) for row in read_rows(path)]
    assert rows == [(2, None), (4, True), (5, None)]
    path.write_text('prompt\nHi\n"never closed\nBye\n')
    with pytest.raises(InvalidRequest, match="line 3: not valid CSV"):
        read_rows(path)


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("a.csv", 'prompt,suffix\n"f:\n  ", x\n', [{"prompt": "f:\n  ", "suffix": " x"}]),
        ("a.tsv", 'prompt\tid\n"Emma" is by?\t', [{"prompt": '"Emma" is by?'}]),
        ("a.csv", "Hello, you\nprompt\nBye", ["Hello, you", "prompt", "Bye"]),
        ("a.csv", '{"prompt": "a"}\n{"prompt": "b"}', [{"prompt": "a"}, {"prompt": "b"}]),
        ("a.txt", '{"a": 1\nWhat is wrong above?', ['{"a": 1', "What is wrong above?"]),
    ],
)
def test_text_stays_as_it_was_written(tmp_path, name, text, values):
    (tmp_path / name).write_text(text)
    assert [row.value for row in read_rows(tmp_path / name)] == values


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "text,label\nHi,greeting\nWhy?,question\nBye,end", "line 1: a CSV file needs"),
        ("a.json", '// mine\n[\n"Hi",\n"Bye"\n]', "line 1: not valid JSON"),
        ("a.csv", "text\nHi\nBye", "line 1: a CSV file needs"),
        (
            "a.jsonl",
            '{"prompt": "a",\n "stop": [\n"END"\n]}\n{"prompt": "b" "x"}',
            "line 5: not valid",
        ),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidRequest, match=message):
        read_rows(tmp_path / name)
