"""Streams chat completions from any server, and times them at the client."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx

Body = Mapping[str, Any]


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    first_chunk_tokens: int
    first_chunk_seconds: float
    seconds: float


def ask(url: str, body: Body, count_tokens: Callable[[str], int]) -> Answer:
    """`count_tokens` sizes the first chunk, since neither server says what a chunk holds."""
    body = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0, **body}
    texts, usage, first = list[str](), dict[str, int](), 0.0
    with httpx.Client(timeout=900, trust_env=False) as client:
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


def total_rate(answers: Sequence[Answer]) -> float:
    """Tokens a second of concurrent streams, with prefill: each server schedules that its way."""
    return sum(each.tokens for each in answers) / max(each.seconds for each in answers)
