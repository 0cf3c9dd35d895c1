"""What an image costs: its time to the first token, and the slowing of another stream meanwhile."""

import argparse
import io
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image

from remask import Engine
from remask_client import image_part

_STORY = [{"role": "user", "content": "Tell a long story."}]


def question(size: tuple[int, int], detail: str, seed: int) -> list[dict[str, Any]]:
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    parts = [image_part(file.getvalue(), detail), {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]


def first_token(engine: Engine, messages: list[dict[str, Any]]) -> tuple[int, float]:
    """The prompt's tokens, and the seconds."""
    began = time.perf_counter()
    reply = engine.generate(messages=messages, max_tokens=1)
    return reply.prompt_tokens, time.perf_counter() - began


def beside(engine: Engine, messages: list[dict[str, Any]] | None) -> tuple[float, float]:
    """A stream's tokens a second and longest pause, while `messages` is answered or for 1 s."""
    stream = engine.stream(messages=_STORY, strategy="autoregressive", min_tokens=4000)
    next(stream)
    times, tokens = [time.perf_counter()], 0
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(first_token, engine, messages) if messages else None
        for update in stream:
            times.append(time.perf_counter())
            tokens += len(update.token_ids)
            if other.done() if other else times[-1] > times[0] + 1:
                break
    stream.close()
    return tokens / (times[-1] - times[0]), max(b - a for a, b in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", type=int, nargs=2, default=[1280, 720])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Detail | Prompt tokens | First token, s | In a later turn, s ", end="")
    print("| Another stream's rate | Its longest pause, s |\n|---|---|---|---|---|---|")
    with Engine.load(arguments.model) as engine:
        first_token(engine, question((64, 64), "low", 0))  # loads the tower
        for detail in ("auto", "low"):
            rows = []
            for turn in range(arguments.rounds):
                first, second = (question(arguments.size, detail, 2 * turn + n) for n in (0, 1))
                tokens, seconds = first_token(engine, first)
                answered = [*first, {"role": "assistant", "content": "Noise."}, *_STORY]
                later = first_token(engine, answered)[1]
                (alone, _), (rate, pause) = beside(engine, None), beside(engine, second)
                rows.append((seconds, later, rate / alone, pause))
            medians = (f"{statistics.median(each):.2f}" for each in zip(*rows, strict=True))
            print(f"| {detail} | {tokens} | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()
