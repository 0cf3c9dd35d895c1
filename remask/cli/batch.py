"""Answer a file of prompts or OpenAI batch requests. Run it again to resume."""

import argparse
import asyncio
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from remask.api import Engine
from remask.cli import display, flags, request_flags
from remask.text.input_files.prompt_file import PROMPT_COLUMNS, read_rows
from remask_client import InvalidRequest, Unavailable

if TYPE_CHECKING:
    from remask.gateway.callers import Caller, HttpCaller

_USUAL_CONCURRENCY = 8  # for a server that doesn't state its own


class _Server(NamedTuple):
    caller: "Caller"
    model: str
    max_batch: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="JSON Lines, CSV, .xlsx, or a prompt a line")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="JSON Lines, or a .csv, .tsv or .xlsx (default: NAME.results.jsonl, beside FILE)",
    )
    add("--template", metavar="TEXT", help='a prompt made of columns, as in "Classify: {review}"')
    add("--system", metavar="TEXT", help="the system message of each chat that has none")
    flags.add_encoding_flag(parser)
    add(
        "--concurrency",
        type=flags.number(int, 1, 1024),
        metavar="N",
        help="rows in flight (default: as many as the model runs at once)",
    )
    add("--url", help="a gateway, such as http://127.0.0.1:8080/v1, or a Triton")
    add("--api-key", metavar="KEY", help="for --url (default: REMASK_API_KEY)")
    add("--model", help=f"{flags.MODEL_HELP}; with a gateway's --url, its id there")
    request_flags.add_shared_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    # Imported late, since FastAPI would slow every command's start.
    from remask.batch.items import Item, Template, read_items
    from remask.batch.results import Results, claimed
    from remask.batch.runner import answer_all
    from remask.batch.spreadsheet import protect_existing, results_path, write_spreadsheet

    template = None if arguments.template is None else Template(arguments.template)
    columns = template.columns if template else PROMPT_COLUMNS
    rows = read_rows(arguments.file, arguments.encoding, columns)
    if template:
        template.check(rows)
    defaults = request_flags.decoding_options(arguments)
    output = (arguments.output or arguments.file.with_suffix(".results.jsonl")).resolve()
    path = results_path(output)
    if arguments.file.resolve() in (output, path):
        raise InvalidRequest("--output is the input file")
    with claimed(path), ExitStack() as stack:
        if output != path:
            protect_existing(output)
        server = stack.enter_context(_open(arguments))
        items = read_items(rows, server.model, defaults, template, arguments.system)
        results = Results(path, items)
        if output != path:  # also if the run is interrupted
            stack.callback(
                lambda: write_spreadsheet(output, rows, [results.rows.get(i.id) for i in items])
            )
        waiting = [item for item in items if item.id not in results.rows]
        at_once = arguments.concurrency or server.max_batch
        with display.progress() as show:

            def keep(item: Item, status: int, body: dict[str, Any]) -> None:
                results.add(item, status, body)
                if body.get("error"):
                    place = f"{arguments.file}, line {item.line}"
                    print(f"{place}: {body['error']['message']}", file=sys.stderr)
                show(len(results.rows), len(items), f"{len(results.rows)} of {len(items)} rows")

            asyncio.run(answer_all(waiting, server.caller, at_once, keep))
        results.tidy()
    kept = len(items) - len(waiting)
    print(
        f"{len(items) - results.failures} answered ({kept} by an earlier run), "
        f"{results.failures} failed: {output}"
    )
    if results.failures:
        raise InvalidRequest("not every row was answered: fix those above, and run it again")


@contextmanager
def _open(arguments: argparse.Namespace) -> Iterator[_Server]:
    from remask.gateway.callers import DirectCaller, HttpCaller
    from remask.gateway.routing.backends import LocalBackend, TritonBackend
    from remask.gateway.routing.models import Catalogue

    url = arguments.url or ""
    if url.startswith(("http://", "https://")):
        flags.refuse_loading_flags(arguments)
        try:
            gateway = _describe(HttpCaller(url, arguments.api_key, arguments.model))
        except Unavailable:  # Triton's HTTP port lists no models
            if arguments.model or url.rstrip("/").endswith("/v1"):
                raise
        else:
            yield gateway
            return
    if url and arguments.model:
        raise InvalidRequest("--model beside --url needs a gateway's http:// URL")
    with request_flags.open_source(arguments, is_alone=False) as source:
        facts = source.describe()
        keys = [arguments.api_key] if arguments.api_key else []
        backend = (
            LocalBackend(source) if isinstance(source, Engine) else TritonBackend(url, keys=keys)
        )
        caller = DirectCaller(Catalogue({facts["model"]: backend}))
        yield _Server(caller, facts["model"], facts["max_batch"])


def _describe(caller: "HttpCaller") -> _Server:
    entries = {entry["id"]: entry for entry in asyncio.run(caller.models())}
    caller.model = caller.model or next(iter(entries))
    if not (entry := entries.get(caller.model)):
        raise InvalidRequest(f"{caller.url} has no model {caller.model}: use {', '.join(entries)}")
    name = entry.get("name", caller.model)
    return _Server(caller, name, entry.get("max_batch", _USUAL_CONCURRENCY))
