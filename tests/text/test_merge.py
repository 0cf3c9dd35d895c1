import itertools
import random
import time

import pytest

from remask.text.merge import plan_merge

MARK = "# ... existing code ...\n"
SHOP = """\
import os
import sys

LIMIT = 10


def total(items):
    result = 0
    for item in items:
        result += item.price
    log(result)
    return result


def count(items):
    result = 0
    for item in items:
        result += 1
    log(result)
    return result
"""
CART = """\
class Cart {
  add(item) {
    if (item) {
      this.items.push(item);
    }
    this.save();
  }

  clear() {
    this.items = [];
    this.save();
  }
}
"""


def lazy(*hunks):
    return MARK + "".join(hunk + MARK for hunk in hunks)


def merged(original, snippet):
    merge = plan_merge(original, snippet)
    assert merge.doubts == []
    return merge.render()


@pytest.mark.parametrize(
    "marker",
    [
        "// ... existing code ...",
        "    # ... rest of the code unchanged ...",
        "/* ... */",
        "<!-- ... existing code ... -->",
        "{/* ... */}",
        "-- ...",
        "# (rest of file stays the same)",
        "// …",
        "// existing code",
        "# Rest of the parser remains unchanged",
        "// keep the other handlers...",
        "# [previous code omitted for brevity]",
        "... existing code ...",
        "...",
    ],
)
def test_spellings_of_a_marker(marker):
    assert merged("a\nb\nc\nd\n", f"{marker}\nb\nnew\nc\n{marker}\n") == "a\nb\nnew\nc\nd\n"


@pytest.mark.parametrize(
    "line",
    ["# Loading...", "# Other helpers", "# drop the existing rows", "...rest,", "x = a[...]"],
)
def test_lines_that_are_not_markers(line):
    assert merged("a\nb\nc\n", lazy(f"a\n{line}\nb\n")) == f"a\n{line}\nb\nc\n"


def test_an_ellipsis_that_the_file_has_is_code():
    stub = "def a():\n    ...\nx = 1\ndef b():\n    ...\n"
    snippet = lazy("def a():\n    ...\ndef b():\n")
    assert merged(stub, snippet) == stub.replace("x = 1\n", "")


NEW = "def mean(items):\n    result = average(items)\n    log(result)\n    return result\n"
PYTHON_EDITS = {
    "replace": (
        lazy("    for item in items:\n        result += item.cost\n    log(result)\n"),
        ("item.price", "item.cost"),
    ),
    "delete": (
        lazy("        result += 1\n    return result\n"),
        ("1\n    log(result)\n", "1\n"),
    ),
    "delete a function": (
        lazy("LIMIT = 10\n\n\ndef count(items):\n"),
        (SHOP[SHOP.index("def total") : SHOP.index("def count")], ""),
    ),
    "first line changed": (
        lazy("    for item in sorted(items):\n        result += 1\n"),
        ("items:\n        result += 1", "sorted(items):\n        result += 1"),
    ),
    "last line changed": (
        lazy("def count(items):\n    result = len(EXTRA)\n"),
        ("count(items):\n    result = 0", "count(items):\n    result = len(EXTRA)"),
    ),
    "context above only": (lazy("import os\nimport re\n"), ("os\n", "os\nimport re\n")),
    "no context": (lazy("LIMIT = 20\n"), ("10", "20")),
    "new signature": (
        lazy("def count(items, start=0):\n"),
        ("count(items", "count(items, start=0"),
    ),
    "rename": (
        lazy("def size(items):\n    result = 0\n    for item in items:\n        result += 1\n"),
        ("def count", "def size"),
    ),
    "dedented": (
        lazy("result += 1\nseen(item)\n"),
        ("+= 1\n", "+= 1\n        seen(item)\n"),
    ),
    "wrapped": (
        lazy("        result += 1\n    if result:\n        log(result)\n    return result\n"),
        ("1\n    log(result)", "1\n    if result:\n        log(result)"),
    ),
    "wrapped with no other context": (
        lazy("if item:\n    result += 1\n"),
        ("result += 1", "if item:\n            result += 1"),
    ),
    "function alone": (
        "def total(items):\n    return sum(items)\n",
        (
            SHOP[SHOP.index("    result = 0") : SHOP.index("\n\ndef count")],
            "    return sum(items)\n",
        ),
    ),
    "new import": ("import re\n" + MARK, ("sys\n", "sys\nimport re\n")),
    "new function after context": (
        lazy("LIMIT = 10\n\n\n" + NEW),
        ("def total", NEW + "\n\ndef total"),
    ),
    "named by an earlier hunk": (
        lazy("def count(items):\n", "    log(result)\n    flush()\n    return result\n"),
        ("1\n    log(result)\n", "1\n    log(result)\n    flush()\n"),
    ),
    "fenced": ("```python\nLIMIT = 20\n```\n", ("10", "20")),
}


@pytest.mark.parametrize("name", PYTHON_EDITS)
@pytest.mark.parametrize(("indent", "ending"), [("    ", "\n"), ("\t", "\r\n")])
def test_edits_take_the_style_of_the_file(name, indent, ending):
    def styled(text):
        return text.replace("    ", indent).replace("\n", ending)

    snippet, change = PYTHON_EDITS[name]
    assert merged(styled(SHOP), snippet) == styled(SHOP.replace(*change))


@pytest.mark.parametrize(
    ("snippet", "change"),
    [
        ("clear() {\n  reset();\n}\n", ("this.items = [];\n    this.save();", "reset();")),
        (
            lazy("  add(item) {\n    if (full) {\n      return;\n    }\n"),
            ("add(item) {\n", "add(item) {\n    if (full) {\n      return;\n    }\n"),
        ),
        (
            lazy("    this.items = [];\n    if (dirty) {\n      this.save();\n    }\n"),
            ("[];\n    this.save();", "[];\n    if (dirty) {\n      this.save();\n    }"),
        ),
        (lazy("    while (item) {\n      this.items.push(item);\n    }\n"), ("if (", "while (")),
        (
            lazy("    this.items = [];\n    try {\n      this.save();\n    } catch {}\n  }\n"),
            ("[];\n    this.save();", "[];\n    try {\n      this.save();\n    } catch {}"),
        ),
        (lazy("    this.items = [];\n  }\n"), ("[];\n    this.save();", "[];")),
        (
            "class Cart {\n  add(item) { /* ... */ }\n\n  size() {\n    return 1;\n  }\n" + MARK,
            ("  clear", "  size() {\n    return 1;\n  }\n\n  clear"),
        ),
        (
            lazy("  size() {\n    return 1;\n  }\n"),
            ("  }\n}", "  }\n\n  size() {\n    return 1;\n  }\n}"),
        ),
    ],
)
def test_braces_stay_balanced(snippet, change):
    assert merged(CART, snippet) == CART.replace(*change)


@pytest.mark.parametrize("snippet", [NEW, MARK + NEW, lazy(NEW)])
def test_a_new_function_goes_last_whatever_lines_it_shares(snippet):
    assert merged(SHOP, snippet) == SHOP + "\n\n" + NEW


def test_functions_between_those_given_are_kept():
    parts = [f"def {name}():\n    return '{name}'\n" for name in "abcd"]
    snippet = "def a():\n    return 1\n\ndef d():\n    return 4\n"
    original = "\n".join(parts)
    assert merged(original, snippet) == original.replace("'a'", "1").replace("'d'", "4")


def test_a_whole_file():
    update = SHOP.replace("import sys\n", "").replace("    log(result)\n", "") + "\n\n" + NEW
    assert merged(SHOP, update) == update


def test_hunks_out_of_order():
    snippet = lazy("def count(items):\n    check()\n    result = 0\n", "import sys\nimport re\n")
    expected = SHOP.replace("count(items):\n", "count(items):\n    check()\n")
    assert merged(SHOP, snippet) == expected.replace("sys\n", "sys\nimport re\n")


def test_hunk_order_breaks_a_tie():
    snippet = lazy(*(f"    log(result)\n    {call}()\n    return result\n" for call in "ab"))
    expected = SHOP.replace("log(result)\n", "log(result)\n    {}()\n").format("a", "b")
    assert merged(SHOP, snippet) == expected


def test_a_true_tie_is_a_doubt():
    merge = plan_merge(SHOP, lazy("    log(result)\n    flush()\n    return result\n"))
    (doubt,) = merge.doubts
    assert [option.split("\n")[0] for option in doubt.options] == [
        "def total(items):",
        "def count(items):",
    ]
    for picks, line in [([], "item.price\n"), ([1], "+= 1\n"), ([9], "item.price\n")]:
        old = line + "    log(result)\n"
        assert merge.render(picks) == SHOP.replace(old, old + "    flush()\n")


def test_untouched_lines_keep_their_bytes():
    original = "\ufeffa \r\nb\x0cb\nc\u2028c\t\r\n \r\nd\r\ne"
    snippet = "a\nnew\nb\x0cb\nc\u2028c\n\nd\n" + MARK
    assert merged(original, snippet) == original.replace("a \r\n", "a \r\nnew\r\n")
    assert merged(original, MARK + "e\nf\n") == original + "\r\nf"


def test_empty_sides():
    assert merged("", lazy("a\n", "b\n")) == "a\nb\n"
    assert merged("", "def f():\r\n    ...") == "def f():\r\n    ..."
    assert merged(SHOP, "") == merged(SHOP, MARK) == SHOP


def test_any_pair_of_strings_merges():
    rng = random.Random(0)
    pieces = [*SHOP.splitlines(True), *CART.splitlines(True), "\r", "\t", '"""', "@x\n", "\n"]
    for _ in range(300):
        original = "".join(rng.choices(pieces, k=rng.randrange(14)))
        snippet = "".join(rng.choices(pieces + ["\n" + MARK] * 6, k=rng.randrange(10)))
        merge = plan_merge(original, snippet)
        assert all(2 <= len(doubt.options) <= 5 for doubt in merge.doubts)
        for picks in itertools.product(range(2), repeat=2):
            assert MARK.strip() not in merge.render(picks)


@pytest.mark.parametrize("line", ["x = 1\n", "a(" * 50])
def test_repetitive_input_is_quick(line):
    started = time.process_time()
    plan_merge(line * 10_000, lazy(line * 100 + "\ny\n" + line * 100)).render()
    assert time.process_time() - started < 2
