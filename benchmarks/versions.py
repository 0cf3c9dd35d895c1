"""This checkout's engine against another's, with the same model and the same KV cache.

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

_KV_CACHE_MB = 1000
_SYSTEM_WORDS = 750  # about 1,000 tokens


def work(options: dict[str, Any]) -> None:
    """The worker process. Each input line has conversations to run concurrently."""
    import remask

    def converse(texts: list[str], system: str, max_tokens: int) -> list[list[int]]:
        messages, answers = [{"role": "system", "content": system}] if system else [], []
        for text in texts:
            messages.append({"role": "user", "content": text})
            reply = engine.generate(messages=messages, max_tokens=max_tokens)
            messages.append({"role": "assistant", "content": reply.text})
            answers.append(reply.token_ids)
        return answers

    with remask.Engine.load(max_wait=3600, **options) as engine:
        print(json.dumps(remask.__file__), flush=True)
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
        if not Path(self._read()).resolve().is_relative_to(checkout.resolve()):
            sys.exit(f"{checkout} is not a checkout of Remask")

    def ask(self, *load: Any) -> tuple[list[list[int]], float]:
        print(json.dumps(load), file=self.stdin, flush=True)
        return self._read()

    def _read(self) -> Any:
        assert self.stdout
        return json.loads(self.stdout.readline())


def compare(name: str, workers: list[Worker], loads: list[tuple[Any, ...]]) -> None:
    """Print a row of the table. The first worker is ours."""
    runs: list[list[Any]] = [[], []]
    for turn, load in enumerate(loads):
        for index in (turn % 2, 1 - turn % 2):
            runs[index].append(workers[index].ask(*load))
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
        workers = []
        for checkout in (Path(__file__).parents[1], arguments.other):
            home = stack.enter_context(tempfile.TemporaryDirectory())
            worker = Worker(checkout, home, model=arguments.model, kv_cache_mb=_KV_CACHE_MB)
            workers.append(stack.enter_context(worker))
        for count in arguments.streams:
            rounds = range(arguments.rounds * max(8 // count, 2 if count < 32 else 1))
            loads = [([messages(1) for _ in range(count)], "", 128) for _ in rounds]
            compare(f"{count} at once", workers, loads)
        words, chats = " ".join(texts).split(), []
        for _ in range(arguments.chat_rounds):
            users = [messages(arguments.turns) for _ in range(arguments.users)]
            chats.append((users, " ".join(chance.choices(words, k=_SYSTEM_WORDS)), 64))
        if chats:
            compare(f"{arguments.users} chats of {arguments.turns} turns", workers, chats)


if __name__ == "__main__":
    work(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--work"] else main()
