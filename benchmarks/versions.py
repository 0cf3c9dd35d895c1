"""This checkout's engine against another's, on the default model and in the same memory.

Each runs in a process of its own and through the public API alone, and they take turns. In the
chat load, every user holds a conversation under one system prompt, and sends its next message as
soon as an answer ends.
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

# The release's defaults for this model: 8 rows of 2,048 tokens, and 256 MB of prefixes.
_MEMORY_MB, _ROW_MB = 998, 92.8
_SYSTEM_WORDS = 750  # about 1,000 tokens


def work(options: dict[str, Any]) -> None:
    """Runs in a checkout. Each input line is some conversations, which it holds at once."""
    from remask import Engine

    def converse(texts: list[str], system: str, max_tokens: int) -> list[list[int]]:
        messages, answers = [{"role": "system", "content": system}] if system else [], []
        for text in texts:
            messages.append({"role": "user", "content": text})
            reply = engine.generate(messages=messages, max_tokens=max_tokens)
            messages.append({"role": "assistant", "content": reply.text})
            answers.append(reply.token_ids)
        return answers

    with Engine.load(max_wait=3600, **options) as engine:
        print("null", flush=True)
        for line in sys.stdin:
            users, *others = json.loads(line)
            with ThreadPoolExecutor(len(users)) as pool:
                began = time.perf_counter()
                calls = [pool.submit(converse, texts, *others) for texts in users]
                answers = [answer for call in calls for answer in call.result()]
            print(json.dumps([answers, time.perf_counter() - began]), flush=True)


class Worker(subprocess.Popen[str]):
    def __init__(self, checkout: Path, home: str, **options: Any) -> None:
        paths = [str(checkout / part) for part in (".", "export", "build", "client")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "REMASK_HOME": home}
        command = [sys.executable, __file__, "--work", json.dumps(options)]
        pipe = subprocess.PIPE
        super().__init__(command, stdin=pipe, stdout=pipe, text=True, env=environment)
        self._read()

    def ask(self, *load: Any) -> tuple[list[list[int]], float]:
        print(json.dumps(load), file=self.stdin, flush=True)
        return self._read()

    def _read(self) -> Any:
        assert self.stdout
        return json.loads(self.stdout.readline())


def compare(name: str, ours: Worker, others: list[Worker], loads: list[tuple[Any, ...]]) -> None:
    """The other checkout counts with whichever of its settings is fastest over all loads."""
    workers = [ours, *others]
    runs: dict[Worker, list[Any]] = {worker: [] for worker in workers}
    for turn, load in enumerate(loads):
        for worker in workers[:: -1 if turn % 2 else 1]:
            runs[worker].append(worker.ask(*load))

    def rate(worker: Worker) -> float:
        tokens = sum(len(answer) for answers, _ in runs[worker] for answer in answers)
        return tokens / sum(seconds for _, seconds in runs[worker])

    best = max(others, key=rate)
    pairs = list(zip(runs[ours], runs[best], strict=True))
    ratios = [theirs[1] / own[1] for own, theirs in pairs]
    same = statistics.mean(a == b for x, y in pairs for a, b in zip(x[0], y[0], strict=True))
    cells = [f"{rate(ours):.0f}", " or ".join(f"{rate(other):.0f}" for other in others)]
    cells.append(f"{rate(ours) / rate(best):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"| {name} | {' | '.join(cells)} | {same:.0%} |", flush=True)


def main() -> None:
    from remask.text.input_files.prompt_file import read_prompts

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, required=True, help="a checkout of release 0.1")
    own_prompts = Path(__file__).with_name("prompts.txt")
    parser.add_argument("--prompts", type=Path, default=own_prompts, help="text or JSON Lines")
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=3, help="at 32 streams; fewer get more")
    parser.add_argument("--chat-rounds", type=int, default=1)
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    texts = [prompt.messages[-1]["content"] for prompt in read_prompts(arguments.prompts)]
    chance = random.Random(0)

    def messages(count: int) -> list[str]:
        """Each starts with a number of its own, so that no two share a prefix by chance."""
        return [f"{chance.randrange(10**4)}. {text}" for text in chance.choices(texts, k=count)]

    print("| Load | Tokens/s | The other's | Ratio (range over turns) | Same answers |")
    print("|---|---|---|---|---|")
    with ExitStack() as stack:
        homes = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2)]
        ours = Worker(Path(__file__).parents[1], homes[0], kv_cache_mb=_MEMORY_MB)
        stack.enter_context(ours)

        def other(rows: int, **options: Any) -> Worker:
            return stack.enter_context(Worker(arguments.other, homes[1], max_batch=rows, **options))

        for count in arguments.streams:
            rounds = range(arguments.rounds * max(8 // count, 2 - count // 32))
            loads = [([messages(1) for _ in range(count)], "", 128) for _ in rounds]
            compare(f"{count} at once", ours, [other(max(count, 8))], loads)
        words = " ".join(texts).split()
        chats = [
            (
                [messages(arguments.turns) for _ in range(arguments.users)],
                " ".join(chance.choices(words, k=_SYSTEM_WORDS)),
                64,
            )
            for _ in range(arguments.chat_rounds)
        ]
        if chats:
            splits = [other(rows, prefix_cache_mb=_MEMORY_MB - rows * _ROW_MB) for rows in (8, 4)]
            compare(f"{arguments.users} chats of {arguments.turns} turns", ours, splits, chats)


if __name__ == "__main__":
    work(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--work"] else main()
