"""Generates with an installed Remask. `make check-wheel` runs this in a fresh environment.

It needs only what the wheel brings, and the golden checkpoints beside this folder.
"""

import json
import re
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import remask
from remask import Engine
from remask.cli import main

GOLDENS = Path(__file__).parents[1] / "tests" / "golden"
REGEX = r"[a-c]{3}-\d{2}"


def expect(what: str, found: Any, wanted: Any) -> None:
    if found != wanted:
        sys.exit(f"{what}: expected {wanted!r}, but found {found!r}")


def check_chats(engine: Engine, family: str) -> None:
    """The answers are those of the family's own sampler."""
    cases = json.loads((GOLDENS / family / "golden.json").read_text())["cases"]
    chats = [case for case in cases if "messages" in case]
    expect(f"{family} has recorded chats", bool(chats), True)
    for case in chats:
        options = {name: case[name] for name in ("messages", "max_tokens", "strategy")}
        reply = engine.generate(**options, **case["params"])
        expect(f"{family}'s prompt tokens", reply.prompt_tokens, len(case["prompt_ids"]))
        expect(f"{family}'s answer", reply.text, case["output_text"])


def check_text_features(engine: Engine) -> None:
    def ask(content: str, **options: Any) -> Any:
        return engine.generate(messages=[{"role": "user", "content": content}], **options)

    text = ask("A code, please.", regex=REGEX, max_tokens=16).text
    expect(f"{text!r} matches {REGEX}", bool(re.fullmatch(REGEX, text)), True)
    # This tokenizer has a token for each byte.
    spelt, empty = (ask(content, max_tokens=1).prompt_tokens for content in ("a<|im_end|>", "a"))
    expect("tokens for a special token's spelling", spelt - empty, len("<|im_end|>"))
    infill = engine.generate("x = 1\n" * 2000, suffix="y = 2\n", task="fim", max_tokens=4)
    expect("a long file is trimmed to fit", infill.prompt_tokens < engine.limits.max_context, True)


def with_vocab_and_merges(family: str, scratch: Path) -> Path:
    """A copy of a checkpoint, with the tokenizer in the files that Dream publishes."""
    folder = Path(shutil.copytree(GOLDENS / family, scratch / family))
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / "merges.txt").write_text("\n".join(map(" ".join, model["merges"])))
    (folder / "tokenizer.json").unlink()
    return folder


def check_all(scratch: Path) -> None:
    expect("Remask is installed", Path(remask.__file__).is_relative_to(sys.prefix), True)
    bundle = scratch / "bundle"
    expect("remask export", main(["export", str(GOLDENS / "nemotron"), "-o", str(bundle)]), 0)
    with Engine.load(bundle) as engine:
        check_chats(engine, "nemotron")
        check_text_features(engine)
    with Engine.load(with_vocab_and_merges("dream", scratch), runtime="onnxruntime") as engine:
        check_chats(engine, "dream")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check_all(Path(folder))
    print(f"The wheel works, with tokenizers {version('tokenizers')} and NumPy {version('numpy')}")
