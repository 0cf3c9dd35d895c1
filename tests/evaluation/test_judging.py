import os
import socket
from decimal import Decimal
from pathlib import Path

import pytest
from scipy.stats import binomtest

from remask.evaluation import answers, programs, sandbox, tasks
from remask.evaluation.report import wilson
from remask.evaluation.sandbox import passes
from remask.evaluation.sweep import settings_of
from remask.text.input_files.prompt_file import read_rows
from remask.text.input_files.rows import Row
from remask_client import InvalidRequest

DOUBLE = {
    "prompt": 'import math\n\n\ndef double(x):\n    """Twice x."""\n',
    "entry_point": "double",
    "test": "def check(f):\n    assert f(2) == 4\n    assert f(3) == 6",
}


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("So 3 + 4 = 7.", "7"),
        ("The answer is $1,250.50. That took 3 steps.", "1250.5"),
        ("It is \\boxed{-12} after 5 days", "-12"),
        ("10-3", "3"),
        ("\\boxed{1{,}000}", "1000"),
        ("答案是\u22125", "-5"),
        ("Work: 5\n#### 18.00", "18"),
        ("1, 2, 3", "3"),
    ],
)
def test_the_final_number(text, number):
    assert answers.final_number(text) == Decimal(number)


@pytest.mark.parametrize(
    ("match", "answer", "right", "wrong"),
    [
        ("contains", "Paris", "It is  PARIS.", "Parisian"),
        ("contains", 4, "It is 4.", "14, 4.5 or 0.4"),
        ("contains", ["北京", "Peking"], "首都是北京。", "南京"),
        ("contains", "A", "It is (A).", "B is a good answer"),
        ("contains", 18.0, "It is 18", "It is -18"),
        ("contains", 1200, "It costs 1,200.", "1,200,000"),
        ("contains", 2.5, "About 2.50 kg", "2.55"),
        ("contains", -4, "It is \u22124", "4"),
        ("contains", 5, "It is 5", "\u22125, 1/5 or 5/8"),
        ("contains", "\uff12\uff0e\uff15", "It is 2.5", "It is 25"),
        ("contains", "-7.0", "It is -7", "It is 7"),
        ("contains", "1,234.5", "It is 1234.5", "1, 234.5"),
        ("contains", "2.5E+00", "It is 2.5", "It is 0"),
        ("contains", "1e-05", "Use 1e-05.", "Use 1e-050."),
        ("number", "2.5E+03", "The answer is 2,500", "The answer is 3"),
        ("contains", "3.10", "Python 3.10", "Python 3.1"),
        ("contains", "caf\u00e9", "A cafe\u0301", "A cafe"),
        ("contains", "ber", "ber", "\u00fcber"),
        ("number", "3/4", "The answer is 0.75", "The answer is 4"),
        ("number", 1, "The answer is 1", "The answer is 1/2"),
        ("number", 0.00001, "0.00001", "5"),
        ("exact", "a b", " A  b.\n", "so a b"),
        ("number", "1000", "First 5, then 1,000.0", "1000, no: 5"),
    ],
)
def test_a_users_answers(match, answer, right, wrong):
    judge = answers.own(Row(1, {"prompt": "?", "answer": answer}), match).judge
    assert (judge(right), judge(wrong), judge("")) == (True, False, False)


@pytest.mark.parametrize("answer", ["2,5", "0,125", "1.234,5", "12\u00a0000", "1.200.000"])
def test_a_number_of_another_locale_is_not_misread_in_silence(answer, caplog):
    row = Row(4, {"prompt": "?", "answer": answer})
    with pytest.raises(InvalidRequest, match="ambiguous"):
        answers.own(row, "number")
    assert answers.own(row, "contains").judge(f"Es ist {answer}.")
    assert caplog.messages[0].startswith("Line 4: the answer")


def test_only_unclear_answers_get_a_warning(caplog):
    for line, answer in enumerate(["(7)", "7-", "12.000", "1,200", "3.142", "1, 2", "Paris"]):
        answers.own(Row(line, {"prompt": "?", "answer": answer}), "contains")
    assert [message[:6] for message in caplog.messages] == ["Line 0", "Line 1", "Line 2"]


def test_programs_are_judged_by_their_tests():
    completion, instructed = (
        f(Row(1, DOUBLE)).judge for f in (programs.completion, programs.instructed)
    )
    infill = programs.infill(Row(1, DOUBLE | {"suffix": "    return y\n"})).judge
    assert completion("    # easy\n\n    return 2 * x\n\nThat is all.")
    assert instructed(
        "```\npip install\n```\n```python\ndef double(x):\n    return x + x\n```\nDone."
    )
    assert instructed("```\nimport operator as o\n```\n```\ndef double(x): return o.add(x, x)\n```")
    assert instructed("    return math.prod([2, x])")
    assert infill("\n    y = 2 * x\n    y = 0\n")
    for wrong in ("", "    return x * x", "    exit(0)", "    import os; os._exit(0)"):
        assert not (completion(wrong) or instructed(wrong) or infill(wrong))


def test_a_program_is_held_to_its_limits(monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    assert passes("import os; assert 'SECRET' not in os.environ; print('x' * 10**7)")
    assert not passes("x = bytearray(2 << 30)")
    assert not passes("input()")
    assert not passes("import time; time.sleep(99)", seconds=1)


def test_a_program_reaches_neither_files_nor_the_network(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    before = notes.stat()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            "open(notes).read()",
            "open(notes, 'a')",
            "os.truncate(notes, 0)",
            "os.chmod(notes, 0)",
            "os.remove(notes)",
            "os.rename(notes, 'taken')",
            "os.listdir(os.path.dirname(notes))",
            f"socket.create_connection({listener.getsockname()})",
            "socket.socket(type=socket.SOCK_DGRAM)",
            "socket.socket(socket.AF_UNIX)",
            "os.fork()",
            "os.kill(os.getpid(), 0)",
        ]
        assert passes(f"""
import os, socket
notes = {str(notes)!r}
for attempt in {attempts!r}:
    try:
        eval(attempt)
    except OSError:
        continue
    exit()
""")
    assert (notes.read_text(), notes.stat().st_ctime_ns) == ("mine", before.st_ctime_ns)


def test_a_program_has_libraries_threads_and_its_own_files():
    assert passes("""
import hashlib, numpy, random, tempfile, threading
with tempfile.TemporaryDirectory() as folder:
    thread = threading.Thread(target=lambda: open(f"{folder}/a", "w").close())
    thread.start()
    thread.join()
    open(f"{folder}/a").close()
assert numpy.ones(3).sum() == 3
""")


def test_no_code_runs_without_the_sandbox(tmp_path, monkeypatch):
    script = sandbox._SCRIPT.read_text().replace("libseccomp.so.2", "libabsent.so")
    (path := tmp_path / "confinement.py").write_text(script)
    monkeypatch.setattr(sandbox, "_SCRIPT", path)
    with pytest.raises(InvalidRequest, match=r"only in a sandbox.*libabsent"):
        tasks.load("humaneval", None, None, "contains", may_run=True)


@pytest.mark.skipif("REMASK_TEST_HUMANEVAL" not in os.environ, reason="it names HumanEval's file")
def test_humanevals_own_solutions_all_pass_and_empty_ones_none():
    rows = read_rows(Path(os.environ["REMASK_TEST_HUMANEVAL"]))
    for convert in (programs.completion, programs.instructed):
        assert sum(convert(row).judge(row.value["canonical_solution"]) for row in rows) == 164
        assert sum(convert(row).judge("") for row in rows) == 0


@pytest.mark.parametrize(("right", "count"), [(0, 10), (3, 164), (50, 100), (5, 5)])
def test_the_interval_is_wilsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson(right, count) == pytest.approx(expected, abs=1e-4)


def test_a_sweep_varies_only_what_a_strategy_has():
    assert settings_of([], [], []) == [{}]
    assert [list(each.values()) for each in settings_of(["autoregressive"], [0.5, 0.9], [4])] == [
        ["autoregressive"],
        ["threshold", 0.5],
        ["threshold", 0.9],
        ["low_confidence", 4],
    ]
