import json
from datetime import date

import openpyxl
import pytest

from remask.text.input_files.prompt_file import read_prompts, read_rows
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
    "table.csv": "\n\nKind, Prompt \n" + "".join(f'chat,"{p}"\n,\n' for p in PROMPTS),
    "table.tsv": "prompt\tkind\n" + "".join(f"{p}\tchat\n" for p in PROMPTS),
    "unicode-text.txt": "id\tPrompt\n" + "".join(f'1\t"{p}"\n' for p in PROMPTS),
    "one-column.txt": "prompt\n" + "\n".join(PROMPTS),
    "commas.txt": "id,prompt\n" + "".join(f'1,"{p}"\n' for p in PROMPTS),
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
        ("a.txt", "Fix:\tx = 1\nHi\nBye", ["Fix:\tx = 1", "Hi", "Bye"]),
        ("a.txt", "Hi, you\nBye, you", ["Hi, you", "Bye, you"]),
        ("a.txt", "Hello, you\nprompt\nBye", ["Hello, you", "prompt", "Bye"]),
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
        (
            "a.csv",
            "text,label\nHi,greeting\nWhy?,question\nBye,end",
            "line 1: .* column named prompt",
        ),
        ("a.csv", "Export\nid,prompt\n1,Hi", "line 1: .* rows above the header"),
        ("a.txt", "id\treview\n1\tGood", "line 1: .* has 'id, review'"),
        ("a.tsv", 'prompt\tid\n"Emma" is by?\t', "line 2: not valid CSV"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"},\n', "line 3: .* cut off"),
        ("a.txt", '[\n{"prompt": "a"},\n{"prompt": "b"}', "line 3: .* cut off"),
        ("a.xlsx", "PK\x03\x04", "cut off, or is not an .xlsx"),
        ("a.json", '// mine\n[\n"Hi",\n"Bye"\n]', "line 1: not valid JSON"),
        ("a.csv", "text\nHi\nBye", "line 1: .* column named prompt"),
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


def test_a_repeated_header_is_a_bad_row(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,prompt\n1,Hi\nid,prompt\n2,Bye")
    assert [bool(row.fault) for row in read_rows(path)] == [False, True, False]


def test_a_workbooks_cells_read_as_they_look(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    sheet.append([])
    sheet.append(["Prompt", "zip", "share", "day", "ok", "sum"])
    sheet.append(["a_x000D_\nb", 501, 0.07, date(2024, 2, 1), True, 0.1 + 0.2, "a note"])
    sheet["B3"].number_format, sheet["C3"].number_format = "00000", "0%"
    book.save(path)
    (row,) = read_rows(path)
    texts = ["a\nb", "00501", "7%", "2024-02-01", "TRUE", "0.3", "a note"]
    assert (row.line, list(row.value.values())) == (3, texts)

    sheet["A3"] = "=B3"
    book.save(path)
    with pytest.raises(InvalidRequest, match="formula in A3 has no saved value"):
        read_rows(path)
    book.active["A1"] = "prompt"
    book.save(path)
    with pytest.raises(InvalidRequest, match="sheets Sheet, Data could each be meant"):
        read_rows(path)
