"""What the README and the docs tell a reader to type, or to follow."""

import argparse
import re
import shlex
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest
from tritonclient.grpc import InferenceServerClient

import remask_client
from remask import Engine
from remask.cli import make_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
USER_PAGES = [page for page in PAGES if page.name != "architecture.md"]

PARIS = r"The capital of France is Paris\.[^\n]*\n?"
GREETING = r"Hello! [^\n]+"
# What each page's Python examples print, in their order.
OUTPUTS = {
    "agents.md": [PARIS, PARIS, PARIS],
    "api.md": [rf"{GREETING} stop \d\.\d+\n(?s:.{{40,}})", GREETING, PARIS, PARIS, PARIS],
    "features.md": [r'\{\s*"capital":\s*"Paris"\s*\}\nParis\n[A-Z][a-z]{2,12}\n'],
    "gateway.md": [PARIS],
}
TRITON_FLAGS = {"--grpc-header-forward-pattern"}
JAVASCRIPT_NAMES = {"remask.chat"}


def blocks(language, pages=PAGES):
    fenced = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [block for page in pages for block in fenced.findall(page.read_text("utf-8"))]


def spans(page):
    """The code that is shown inside its sentences and tables."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]


def commands_of(parser):
    subparsers = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    return subparsers[0].choices if subparsers else {}


def flags_of(parser):
    """Its own and those of its commands."""
    return set(parser._option_string_actions).union(*map(flags_of, commands_of(parser).values()))


def source_of(*folders):
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return "".join(path.read_text("utf-8") for path in files)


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


def test_the_commands_and_flags_in_sentences_exist():
    parser, missing = make_parser(), []
    scripts = set(re.findall(r'"(--[\w-]+)"', source_of("benchmarks", "load_tests", "scripts")))
    known = flags_of(parser) | scripts | TRITON_FLAGS
    for span in (span for page in USER_PAGES for span in spans(page)):
        flags = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", span))
        if match := re.match(r"remask ([a-z]+)", span):
            command = commands_of(parser).get(match[1])
            missing += [span] if not command or flags - flags_of(command) else []
        elif span.startswith("--"):
            missing += flags - known
    assert missing == []


def test_the_python_names_that_are_shown_exist():
    classes = vars(remask_client) | {"Engine": Engine}
    shown = [span for page in USER_PAGES for span in spans(page)]
    dotted = {match[0] for span in shown if (match := re.match(r"\w+(\.\w+)+(?=$|\()", span))}
    assert {"remask.Engine", "Engine.load"} <= dotted
    for name in dotted - JAVASCRIPT_NAMES:
        owner, _, member = name.partition(".")
        if owner.startswith("remask"):
            resolve_name(name)
        elif isinstance(kind := classes.get(owner), type):
            assert hasattr(kind, member) or member in kind.__annotations__, name

    pages = "".join(page.read_text("utf-8") for page in USER_PAGES)
    modules = set(re.findall(r"python -m ((?:remask|benchmarks)[a-z_.]*[a-z])\b(?!\.[A-Z])", pages))
    assert [module for module in modules if not find_spec(module)] == []

    source = source_of("remask", "client", "export", "build")
    words = {*re.findall(r"\w+", source), *dir(InferenceServerClient)}
    api = spans(ROOT / "docs" / "api.md")
    assert [span for span in api if span.isidentifier() and span not in words] == []


@pytest.mark.parametrize(
    ("page", "number", "code"),
    [
        pytest.param(page.name, number, code, id=f"{page.stem}-{number}")
        for page in USER_PAGES
        for number, code in enumerate(blocks("python", [page]))
    ],
)
def test_each_python_example_prints_its_answer(server, page, number, code, capsys):
    code = code.replace("http://127.0.0.1:8080", server.gateway)
    code = code.replace(":8000", f":{server.addresses.http}")
    exec(code.replace(":8001", f":{server.addresses.grpc}"), {})
    assert re.fullmatch(OUTPUTS[page][number], output := capsys.readouterr().out), output
