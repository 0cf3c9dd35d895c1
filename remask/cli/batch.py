"""Answer a file of prompts or OpenAI batch requests. Run it again to resume."""

import argparse
import asyncio
import sys
from pathlib import Path
from typing import Any

from remask.api import Engine
from remask.cli import asking, display, options
from remask.text.prompt_file import read_rows
from remask_client import InvalidRequest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="JSON Lines, or a prompt a line")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: NAME.results.jsonl, beside FILE"
    )
    parser.add_argument(
        "--concurrency",
        type=options.number(int, 1, 1024),
        metavar="N",
        help="rows in flight (default: as many as the model runs at once)",
    )
    asking.add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    # On use, since FastAPI's libraries would slow every command.
    from remask.batch.items import Item, read_items
    from remask.batch.results import Results, claimed
    from remask.batch.runner import answer_all
    from remask.gateway.backends import LocalBackend, TritonBackend
    from remask.gateway.catalogue import Catalogue

    rows, defaults = read_rows(arguments.file), asking.decoding_options(arguments)
    path = (arguments.output or arguments.file.with_suffix(".results.jsonl")).resolve()
    if path == arguments.file.resolve():
        raise InvalidRequest("--output is the input file")
    with claimed(path), asking.open_source(arguments, is_alone=False) as source:
        facts = source.describe()
        items = read_items(rows, facts["model"], defaults)
        results = Results(path, items)
        waiting = [item for item in items if item.id not in results.rows]
        backend = (
            LocalBackend(source) if isinstance(source, Engine) else TritonBackend(arguments.url)
        )
        at_once = arguments.concurrency or facts["max_batch"]
        with display.progress() as show:

            def keep(item: Item, status: int, body: dict[str, Any]) -> None:
                results.add(item, status, body)
                if "error" in body:
                    print(f"line {item.line}: {body['error']['message']}", file=sys.stderr)
                show(len(results.rows), len(items), f"{len(results.rows)} of {len(items)} rows")

            asyncio.run(answer_all(waiting, Catalogue({facts["model"]: backend}), at_once, keep))
        results.tidy()
    kept = len(items) - len(waiting)
    print(
        f"{len(items) - results.failures} answered ({kept} by an earlier run), "
        f"{results.failures} failed: {path}"
    )
    if results.failures:
        raise InvalidRequest("not every row was answered: mend those above, and run it again")
