"""How often structured output, filling in and applying give what they promise."""

import argparse
import json
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema

from remask import Engine
from remask.text.input_files.prompt_file import read_rows
from remask_client import InvalidRequest

Row = dict[str, Any]


def check_schema(engine: Engine, row: Row, temperature: float) -> dict[str, int]:
    ask = [{"role": "user", "content": "Give an example."}]
    try:
        reply = engine.generate(
            messages=ask, json_schema=row["schema"], max_tokens=256, temperature=temperature, seed=0
        )
    except InvalidRequest:
        return {"accepted": 0}
    stops = reply.finish_reason == "stop"
    validator = jsonschema.validators.validator_for(row["schema"])(row["schema"])
    is_valid = stops and validator.is_valid(json.loads(reply.text))
    counts = {"tokens": reply.completion_tokens, "passes": reply.passes}
    return {"accepted": 1, "finished": stops, "valid": is_valid, **counts}


def check_infill(engine: Engine, row: Row) -> dict[str, int]:
    text = engine.generate(row["prompt"], suffix=row["suffix"], task="fim", max_tokens=48).text
    following = row["suffix"].strip().partition("\n")[0]
    echoes = bool(following) and following in map(str.strip, text.split("\n"))
    return {"fences": "```" in text, "echoes": echoes, "empty": not text.strip()}


def check_apply(engine: Engine, row: Row) -> dict[str, int]:
    text = (
        f"<|original_code|>\n{row['original']}\n<|/original_code|>\n\n"
        f"<|update_snippet|>\n{row['snippet']}\n<|/update_snippet|>"
    )
    reply = engine.generate(messages=[{"role": "user", "content": text}], task="apply")
    return {"exact": reply.text == row["expected"], "asked the model": reply.passes > 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id, a folder or a bundle")
    parser.add_argument("--schemas", type=Path, help="rows with `schema`")
    parser.add_argument("--infills", type=Path, help="rows with `prompt` and `suffix`")
    parser.add_argument("--updates", type=Path, help="rows with `original`, `snippet`, `expected`")
    parser.add_argument("--temperature", type=float, default=0, help="for the schemas")
    parser.add_argument("--most", type=int, default=100, help="rows of each, evenly spread")
    arguments = parser.parse_args()
    checks: dict[str, Callable[..., dict[str, int]]] = {
        "schemas": partial(check_schema, temperature=arguments.temperature),
        "infills": check_infill,
        "updates": check_apply,
    }
    with Engine.load(arguments.model, max_wait=3600) as engine, ThreadPoolExecutor(4) as pool:
        for name, check in checks.items():
            if path := getattr(arguments, name):
                rows = [row.value for row in read_rows(path)]
                rows = rows[:: max(len(rows) // arguments.most, 1)][: arguments.most]
                totals = Counter[str]()
                for counts in pool.map(partial(check, engine), rows):
                    totals.update(counts)
                print(f"{len(rows)} {name}:", ", ".join(f"{k} {n:d}" for k, n in totals.items()))


if __name__ == "__main__":
    main()
