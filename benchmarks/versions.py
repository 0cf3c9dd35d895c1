"""This checkout's engine against another's, with the same model and the same KV cache.

Each runs in a process of its own and through the public API alone, and they take turns.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

_KV_CACHE_MB, _MAX_TOKENS = 1000, 128


def work(options: dict[str, Any]) -> None:
    """The worker process. Each input line has messages to answer concurrently."""
    import remask

    def answer(text: str) -> list[int]:
        messages = [{"role": "user", "content": text}]
        return engine.generate(messages=messages, max_tokens=_MAX_TOKENS).token_ids

    with remask.Engine.load(max_wait=3600, **options) as engine:
        print(json.dumps(remask.__file__), flush=True)
        for texts in map(json.loads, sys.stdin):
            with ThreadPoolExecutor(len(texts)) as pool:
                began = time.perf_counter()
                answers = list(pool.map(answer, texts))
            print(json.dumps([answers, time.perf_counter() - began]), flush=True)


class Worker(subprocess.Popen[str]):
    def __init__(self, checkout: Path, home: str, **options: Any) -> None:
        paths = [str(checkout / part) for part in (".", "export", "build", "client")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "REMASK_HOME": home}
        command = [sys.executable, __file__, "--work", json.dumps(options)]
        pipe = subprocess.PIPE
        super().__init__(command, stdin=pipe, stdout=pipe, text=True, env=environment)
        if not Path(self._read()).resolve().is_relative_to(checkout.resolve()):
            sys.exit(f"{checkout} is not a checkout of Remask")

    def ask(self, texts: list[str]) -> tuple[list[list[int]], float]:
        print(json.dumps(texts), file=self.stdin, flush=True)
        return self._read()

    def _read(self) -> Any:
        assert self.stdout
        return json.loads(self.stdout.readline())


def compare(name: str, workers: list[Worker], loads: list[list[str]]) -> None:
    """Print a row of the table. The first worker is ours."""
    runs: list[list[Any]] = [[], []]
    for turn, load in enumerate(loads):
        for index in (turn % 2, 1 - turn % 2):
            runs[index].append(workers[index].ask(load))
    ours, theirs = (
        sum(len(answer) for answers, _ in run for answer in answers) / sum(s for _, s in run)
        for run in runs
    )
    pairs = list(zip(*runs, strict=True))
    ratios = [other[1] / own[1] for own, other in pairs]
    same = statistics.mean(a == b for x, y in pairs for a, b in zip(x[0], y[0], strict=True))
    ratio = f"{ours / theirs:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ratio} | {same:.0%} |", flush=True)


def main() -> None:
    from remask.text.input_files.prompt_file import read_prompts

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, required=True, help="another checkout of Remask")
    parser.add_argument("--model", help="a hub id or a folder")
    own_prompts = Path(__file__).with_name("prompts.txt")
    parser.add_argument("--prompts", type=Path, default=own_prompts, help="text or JSON Lines")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=3, help="at 32 streams; fewer get more")
    arguments = parser.parse_args()
    texts = [prompt.messages[-1]["content"] for prompt in read_prompts(arguments.prompts)]
    chance = random.Random(0)

    def messages(count: int) -> list[str]:
        """Each starts with a number of its own, so that no two share a prefix by chance."""
        return [f"{chance.randrange(10**4)}. {text}" for text in chance.choices(texts, k=count)]

    print("| Load | Tokens/s | The other's | Ratio (range over turns) | Same answers |")
    print("|---|---|---|---|---|")
    with ExitStack() as stack:
        workers = []
        for checkout in (Path(__file__).parents[1], arguments.other):
            home = stack.enter_context(tempfile.TemporaryDirectory())
            worker = Worker(checkout, home, model=arguments.model, kv_cache_mb=_KV_CACHE_MB)
            workers.append(stack.enter_context(worker))
        for count in arguments.streams:
            rounds = range(arguments.rounds * max(8 // count, 2 if count < 32 else 1))
            compare(f"{count} at once", workers, [messages(count) for _ in rounds])


if __name__ == "__main__":
    work(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--work"] else main()
