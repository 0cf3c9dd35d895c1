"""Starts any server, streams chat completions from it, and times them at the client.

The requests' code and documents come from Python's own library.
"""

import bisect
import colorsys
import heapq
import inspect
import json
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import httpx

from remask.text.input_files.prompt_file import read_prompts
from remask.text.tokenizer import Tokenizer

Body = Mapping[str, Any]

_START_SECONDS = 3600
OWN_PROMPTS = Path(__file__).parents[1] / "prompts.txt"

_RENAMES = [
    (heapq, "_siftdown", "newitem", "item"),
    (colorsys, "rgb_to_hsv", "maxc", "largest"),
    (bisect, "bisect_right", "mid", "middle"),
    (colorsys, "hls_to_rgb", "m2", "upper"),
]


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    first_chunk_tokens: int
    first_chunk_seconds: float
    seconds: float


@contextmanager
def running(command: Sequence[str], port: int, log: Any = subprocess.DEVNULL) -> Iterator[str]:
    """Starts a server on loopback, and yields its URL once it is healthy."""
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ChildProcessError(f"this did not start: {' '.join(command)}")
                time.sleep(0.1)
            yield url
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


def ask(url: str, body: Body, count_tokens: Callable[[str], int]) -> Answer:
    """`count_tokens` sizes the first chunk, since no server says what a chunk holds."""
    body = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0, **body}
    texts, usage, first = list[str](), dict[str, int](), 0.0
    # Loading certificates for plain HTTP would take the server's cores for a while.
    with httpx.Client(timeout=900, trust_env=False, verify=False) as client:
        began = time.perf_counter()
        with client.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    usage = chunk.get("usage") or usage
                    if text := "".join(c["delta"].get("content") or "" for c in chunk["choices"]):
                        first = first or time.perf_counter() - began
                        texts.append(text)
        seconds = time.perf_counter() - began
    prompt_tokens, tokens = usage["prompt_tokens"], usage["completion_tokens"]
    return Answer("".join(texts), prompt_tokens, tokens, count_tokens(texts[0]), first, seconds)


def ask_together(
    url: str, bodies: Sequence[Body], count_tokens: Callable[[str], int]
) -> list[Answer]:
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: ask(url, body, count_tokens), bodies))


def decoding_rate(answers: Sequence[Answer]) -> float:
    """Tokens a second after each answer's first chunk, so without prefill."""
    tokens = sum(each.tokens - each.first_chunk_tokens for each in answers)
    return tokens / sum(each.seconds - each.first_chunk_seconds for each in answers)


def prefill_rate(answers: Sequence[Answer]) -> float:
    """Prompt tokens a second, until each answer's first chunk."""
    tokens = sum(each.prompt_tokens for each in answers)
    return tokens / sum(each.first_chunk_seconds for each in answers)


def total_rate(answers: Sequence[Answer], streams: int) -> float:
    """Tokens a second of concurrent streams, with prefill: each server schedules that its way."""
    turns = (answers[at : at + streams] for at in range(0, len(answers), streams))
    seconds = sum(max(each.seconds for each in turn) for turn in turns)
    return sum(each.tokens for each in answers) / seconds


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
