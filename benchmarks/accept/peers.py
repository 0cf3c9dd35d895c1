"""Remask, vLLM and SGLang serve one checkpoint in turn over HTTP, each with its own defaults.

A peer runs if its command is on PATH. Give it its best flags in `VLLM_FLAGS` or `SGLANG_FLAGS`.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import httpx

from benchmarks.peers import workloads
from benchmarks.peers.client import ask, ask_together, decoding_rate, total_rate
from remask.text.tokenizer import Tokenizer
from remask_export.checkpoint.checkpoint import Checkpoint

_PORT, _STREAMS, _START_SECONDS = 18080, 32, 3600
_URL = f"http://127.0.0.1:{_PORT}"


def commands(model: str) -> dict[str, list[str]]:
    ours = [sys.executable, "-c", "import sys, remask.cli as c; sys.exit(c.main())", "serve", model]
    peers = {"vllm": ["vllm", "serve", model], "sglang": ["sglang", "serve", "--model-path", model]}
    return {"remask": ours} | {
        name: command + shlex.split(os.environ.get(f"{name.upper()}_FLAGS", ""))
        for name, command in peers.items()
        if shutil.which(name)
    }


def measure(command: list[str], max_tokens: int, count: Callable[[str], int]) -> str:
    """A table row's cells."""
    address = ["--host", "127.0.0.1", "--port", str(_PORT)]
    with subprocess.Popen([*command, *address], stdout=sys.stderr) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (name := _served_name()):
                if process.poll() is not None or time.monotonic() > deadline:
                    return "did not start | |"
                time.sleep(0.5)
            chats = [
                c | {"model": name} for c in workloads.chats(workloads.OWN_PROMPTS, max_tokens)
            ]
            ask(_URL, workloads.chat("Say hello.", 8) | {"model": name}, count)
            alone = [ask(_URL, body, count) for body in chats]
            crowd = ask_together(_URL, [chats[n % len(chats)] for n in range(_STREAMS)], count)
        finally:
            process.terminate()
    first = sum(each.first_chunk_seconds for each in alone) / len(alone)
    return f"{decoding_rate(alone):.0f} | {total_rate(crowd):.0f} | {1e3 * first:.0f}"


def _served_name() -> str | None:
    with suppress(httpx.HTTPError):
        httpx.get(f"{_URL}/health", trust_env=False).raise_for_status()
        return str(httpx.get(f"{_URL}/v1/models", trust_env=False).json()["data"][0]["id"])
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a hub id or a folder")
    parser.add_argument("--max-tokens", type=int, default=256)
    arguments = parser.parse_args()
    if len(servers := commands(arguments.model)) == 1:
        print("Neither vllm nor sglang is on PATH")
        return
    encode = Tokenizer(Checkpoint.open(arguments.model).vocabulary).encode_literal
    print(f"| | Tokens/s, one stream | {_STREAMS} streams | First chunk, ms |\n|---|---|---|---|")
    for name, command in servers.items():
        cells = measure(command, arguments.max_tokens, lambda text: len(encode(text)))
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
