"""Speed through the gateway: its cost beside the engine's own, predictions, and keystrokes."""

import argparse
import inspect
import json
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import openai

from benchmarks.launch import GATEWAY, serving
from remask import Engine

_LONG_ANSWER = "Write a Python class for a bank account, with ten methods and a docstring for each."
_QUESTIONS = [
    "Write a Python function that merges two sorted lists, and explain it.",
    "Explain how a bicycle's gears work.",
    "A train covers 180 km in 2.5 hours. Work out its speed, step by step.",
]


class Timing(NamedTuple):
    text: str
    seconds: float  # from the first piece to the last


def time_stream(pieces: Iterator[str]) -> Timing:
    first, began = next(pieces), time.perf_counter()
    return Timing(first + "".join(pieces), time.perf_counter() - began)


def chat(client: openai.OpenAI, question: str, **options: Any) -> Iterator[str]:
    chunks = client.chat.completions.create(
        model="remask",
        messages=[{"role": "user", "content": question}],
        temperature=0,
        stream=True,
        extra_body=options,
    )
    return (chunk.choices[0].delta.content or "" for chunk in chunks)


def overhead(client: openai.OpenAI, engine: Engine, rounds: int) -> None:
    """The gateway and the engine get the same draft width, so that they do the same work."""
    options: dict[str, Any] = {"max_tokens": 128, "width": 6}
    ratios = []
    for question in _QUESTIONS * rounds:
        updates = engine.stream(messages=[{"role": "user", "content": question}], **options)
        direct = time_stream(update.text for update in updates)
        served = time_stream(chat(client, question, **options))
        ratios.append(direct.seconds / served.seconds)
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    print(f"Gateway and Triton: {middle:.1%} of in-process tokens/s ({low:.1%} to {high:.1%})")


def prediction(client: openai.OpenAI, rounds: int) -> None:
    ask = partial(chat, client, _LONG_ANSWER, max_tokens=400)
    plain = [time_stream(ask(strategy="autoregressive")) for _ in range(rounds)]
    lines = plain[0].text.split("\n")
    for at in (len(lines) // 3, 2 * len(lines) // 3):
        lines[at] = f"        self.history.append({at})"
    old = {"type": "content", "content": "\n".join(lines)}
    predicted = [time_stream(ask(prediction=old)) for _ in range(rounds)]
    slow, fast = (statistics.median(run.seconds for run in runs) for runs in (plain, predicted))
    is_same = len({run.text for run in plain + predicted}) == 1
    print(f"Prediction: {slow / fast:.1f}x autoregressive, the same text: {is_same}")


def keystrokes(client: openai.OpenAI, engine: Engine, count: int) -> None:
    code = inspect.getsource(json.decoder)
    code = code[: engine.tokenizer.token_starts(code)[2000]]
    cursor = code.index("\n", 3 * len(code) // 4)
    suffix = code[code.index("\n", cursor + count) :]
    seconds = []
    for typed in range(1 + count):
        began = time.perf_counter()
        client.completions.create(
            model="remask", prompt=code[: cursor + typed], suffix=suffix, max_tokens=32, stop="\n"
        )
        seconds.append(time.perf_counter() - began)
    middle, tail = 1000 * np.percentile(seconds[1:], [50, 95])
    print(f"FIM: {seconds[0]:.1f} s at first, then {middle:.0f} ms, and {tail:.0f} ms at p95")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id, a folder or a bundle")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keystrokes", type=int, default=60)
    arguments = parser.parse_args()
    with serving(arguments.model), Engine.load(arguments.model) as engine:
        client = openai.OpenAI(base_url=f"{GATEWAY}/v1", api_key="none")
        overhead(client, engine, arguments.rounds)
        prediction(client, arguments.rounds)
        keystrokes(client, engine, arguments.keystrokes)


if __name__ == "__main__":
    main()
