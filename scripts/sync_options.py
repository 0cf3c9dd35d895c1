"""Rewrites what is generated: Triton's configs, types, and the tables of options and heads."""

import json
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from remask.loading.pairs import PAIRS
from remask_client import wire
from remask_client.option_types import Option
from remask_client.request import OPTIONS, Request

ROOT = Path(__file__).parents[1]


def generated_files() -> dict[Path, str]:
    """The text that each file should have. The parts that are written by hand are kept."""
    tensors = f"{_tensors('input', wire.INPUTS)}\n{_tensors('output', wire.OUTPUTS)}"
    files = {}
    for model in (wire.STREAMING_MODEL, wire.UNARY_MODEL):
        config = ROOT / "model_repository" / model / "config.pbtxt"
        files[config] = _replace(config, r"^# scripts/sync_options\.py.*\n((?s:.*))", tensors)
    for name, table in (("api.md", _table()), ("drafters.md", _pairs())):
        page = ROOT / "docs" / name
        files[page] = _replace(page, r"^<!-- scripts/sync_options\.py.*\n\n((?:\|.*\n)+)", table)
    typed = ROOT / "client" / "remask_client" / "typed_options.py"
    files[typed] = _replace(typed, r"^    # scripts/sync_options\.py.*\n((?s:.*))", _types())
    return files


def _types() -> str:
    lines = []
    for each in fields(Request):
        spelled = each.type.__name__ if isinstance(each.type, type) else str(each.type)
        spelled = re.sub(r"collections\.abc\.|typing\.| \| None$", "", spelled)
        others = {"json_schema": " | type"}.get(each.name, "")
        lines.append(f"    {each.name}: {spelled}{others} | None\n")
    return "".join(lines[2:])  # `prompt` and `messages` are arguments of their own


def _replace(path: Path, pattern: str, new: str) -> str:
    """The file's text, with `new` in place of the pattern's group."""
    text = path.read_text("utf-8")
    if not (found := re.search(pattern, text, re.MULTILINE)):
        raise SystemExit(f"{path} has lost the comment that marks its generated part")
    return text[: found.start(1)] + new + text[found.end(1) :]


def _tensors(side: str, tensors: Mapping[str, wire.Tensor]) -> str:
    optional = ", optional: true" if side == "input" else ""
    lines = [
        f'  {{ name: "{name}", data_type: TYPE_{datatype.replace("BYTES", "STRING")}, '
        f"dims: [{-1 if is_list else 1}]{optional} }}"
        for name, (datatype, is_list) in tensors.items()
    ]
    return f"{side} [\n" + ",\n".join(lines) + "\n]\n"


def _table() -> str:
    header = "| Option | Default | Values | Tensor | Meaning |\n|---|---|---|---|---|\n"
    return header + "".join(_row(name, option) for name, option in OPTIONS.items())


def _pairs() -> str:
    lines = ["| Target | With no flag | With `--drafter` |\n|---|---|---|\n"]
    for target, (heads, built_in) in PAIRS.items():
        tried = ", then ".join(f"`{name}`" for name in (*heads[:1], built_in) if name)
        lines.append(f"| `{target}` | {tried} | {', '.join(f'`{name}`' for name in heads[1:])} |\n")
    return "".join(lines)


def _row(name: str, option: Option) -> str:
    kind = option.kind
    tensor = kind.datatype + " list" * kind.is_list + ", JSON" * kind.is_json
    meaning = f"{option.help} See {option.see}." if option.see else option.help
    cells = (_default(option), kind.accepts, tensor if name in wire.INPUTS else "", meaning)
    return f"| `{name}` | {' | '.join(cells)} |\n"


def _default(option: Option) -> str:
    if option.default in (None, ()):
        return option.unset
    if isinstance(option.default, str):
        return f"`{option.default}`"
    return json.dumps(option.default).removesuffix(".0")


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, "utf-8")
