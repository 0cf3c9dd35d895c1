"""The requests that both servers get. Code and documents come from Python's own library."""

import bisect
import colorsys
import heapq
import inspect
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from remask.text.input_files.prompt_file import read_prompts
from remask.text.tokenizer import Tokenizer

OWN_PROMPTS = Path(__file__).parents[1] / "prompts.txt"

_RENAMES = [
    (heapq, "_siftdown", "newitem", "item"),
    (colorsys, "rgb_to_hsv", "maxc", "largest"),
    (bisect, "bisect_right", "mid", "middle"),
    (colorsys, "hls_to_rgb", "m2", "upper"),
]


def chat(text: str, max_tokens: int) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}


def chats(path: Path, max_tokens: int) -> list[dict[str, Any]]:
    return [{"messages": each.messages, "max_tokens": max_tokens} for each in read_prompts(path)]


def rewrites(max_tokens: int) -> list[tuple[dict[str, Any], str]]:
    """Requests for a rename in a function, each with the old text."""
    made = []
    for module, name, old, new in _RENAMES:
        source = inspect.getsource(module)
        code = source[source.index(f"def {name}(") :].split("\n\ndef ")[0].split("\n\n#")[0].strip()
        fenced = f"```python\n{code}\n```"
        ask = (
            f"{fenced}\nWrite this function again, with `{old}` renamed to `{new}`. Give only code."
        )
        made.append((chat(ask, max_tokens), fenced))
    return made


def document(tokenizer: Tokenizer, tokens: int) -> str:
    text = " ".join(" ".join(topics[name] for name in ("execmodel", "compound")).split())
    return tokenizer.decode(tokenizer.encode_literal(text)[:tokens])


def long_prompt(tokenizer: Tokenizer, max_tokens: int) -> dict[str, Any]:
    """About 2,000 tokens, with the chat template's."""
    return chat(f"{document(tokenizer, 1955)}\n\nExplain this text to a beginner.", max_tokens)
