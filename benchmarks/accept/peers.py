"""Remask, vLLM and SGLang serve one checkpoint in turn over HTTP, each with its own defaults.

A peer runs if its command is on PATH. Give it its best flags in `VLLM_FLAGS` or `SGLANG_FLAGS`.
"""

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Callable

import httpx

from benchmarks.peers import client
from remask.text.tokenizer import Tokenizer
from remask_export.checkpoint.checkpoint import Checkpoint

_PORT, _STREAMS = 18080, 32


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
    try:
        with client.running(command, _PORT, log=sys.stderr) as url:
            served = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"]
            model = {"model": served[0]["id"]}
            chats = [chat | model for chat in client.chats(client.OWN_PROMPTS, max_tokens)]
            client.ask(url, client.chat("Say hello.", 8) | model, count)
            alone = [client.ask(url, body, count) for body in chats]
            group = [chats[n % len(chats)] for n in range(_STREAMS)]
            crowd = client.ask_together(url, group, count)
    except ChildProcessError:
        return "did not start | |"
    first = sum(each.first_chunk_seconds for each in alone) / len(alone)
    together = client.total_rate(crowd, len(crowd))
    return f"{client.decoding_rate(alone):.0f} | {together:.0f} | {1e3 * first:.0f}"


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
