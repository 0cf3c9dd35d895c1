"""What the README and the docs tell a reader to type, or to follow."""

import re
import shlex
from pathlib import Path

import pytest

from remask.cli import make_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    fenced = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [block for page in PAGES for block in fenced.findall(page.read_text("utf-8"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_commands_have_the_flags_that_are_shown():
    lines = "".join(blocks("sh")).replace("\\\n", "")
    commands = re.findall(r"^(?:\.venv/bin/)?remask (.*)", lines, re.MULTILINE)
    assert len(commands) >= 10
    for command in commands:
        make_parser().parse_args(shlex.split(command, comments=True))


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.split()[1])
def test_the_python_examples_print_an_answer(server, code, capsys):
    code = code.replace("http://127.0.0.1:8080", server.gateway)
    code = code.replace(":8000", f":{server.addresses.http}")
    exec(code.replace(":8001", f":{server.addresses.grpc}"), {})
    assert re.search("Paris|Hello|Hi", capsys.readouterr().out)
