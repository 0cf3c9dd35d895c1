"""`remask serve` and its peers take turns over HTTP, on the same checkpoint and threads.

llama-server and OpenVINO each run plain, and with the best speculation of a short sweep on other
prompts. No server reuses a prefix. It needs `make peers`.
"""

import argparse
import shlex
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.launch import serving
from benchmarks.peers import client, llama, openvino, tables
from benchmarks.peers.client import Body, decoding_rate, prefill_rate, total_rate
from benchmarks.peers.contest import OURS, PLAIN, Contest, Peer, Results
from remask.loading.models import DEFAULT_MODEL, pinned
from remask.loading.pairs import pair_of
from remask.runtimes.hardware import usable_cores
from remask.text.tokenizer import Tokenizer
from remask_export.checkpoint.checkpoint import Checkpoint

LLAMA, OPENVINO, OTHER = "llama-server", "OpenVINO", "Other checkout"
PEERS, WORKLOADS = (LLAMA, OPENVINO), ("one", "sampled", "eight", "rewrite", "long")

_STREAMS, _SWEEP_TOKENS = 8, 48
_TRIALS = "How do tides work?", "Write a Python function that flattens nested lists."
_SERVING = "--prefix-cache-mb=0", "--kv-cache-mb=2048", "--max-wait=900"


def _named(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_named = partial(add, type=_named, action="append", default=[])
    add("--model", default=DEFAULT_MODEL, help="a hub id or a folder")
    add("--precision", choices=llama.QUANTISATIONS, default="int8")
    add("--prompts", type=Path, default=client.OWN_PROMPTS)
    add("--every", type=int, default=1, help="one stream takes every n-th prompt")
    add("--slow", nargs="+", default=[], metavar="PLAYER", help="as the table names them")
    add("--slow-every", type=int, default=6, help="slow players take every n-th of those prompts")
    add("--max-tokens", type=int, default=128)
    add("--rounds", type=int, default=1, help="turns of 8 streams, and of the long prompt")
    add("--rewrites", type=int, choices=(1, 2, 3), default=3)
    add("--workloads", nargs="*", choices=WORKLOADS, default=WORKLOADS, help="none only sweeps")
    add("--threads", type=int, default=usable_cores())
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--other", type=Path, metavar="CHECKOUT", help="another checkout of Remask plays too")
    add_named("--llama-server", metavar="NAME=COMMAND", help="another build, with its flags")
    add_named("--speculation", metavar="PEER=SETTING", help="skips a sweep; `none` plays plain")
    return parser.parse_args()


def prepare_peers(arguments: argparse.Namespace) -> dict[str, Peer]:
    model, precision, threads = arguments.model, arguments.precision, arguments.threads
    has_draft, peers = DEFAULT_MODEL in pair_of(model).heads, {}
    gguf = partial(llama.gguf, model, llama.QUANTISATIONS[precision])
    if LLAMA in arguments.peers:
        settings = llama.speculations(llama.gguf(DEFAULT_MODEL, "Q8_0") if has_draft else None)
        peers[LLAMA] = Peer(partial(llama.server_command, gguf(), threads), settings)
    for name, command in arguments.llama_server:
        if name in (*peers, OPENVINO, OTHER) or name.startswith(OURS) or "," in name:
            sys.exit(f"--llama-server needs a name of its own, without a comma, and not {name!r}")
        build = shlex.split(command)
        peers[name] = Peer(partial(llama.server_command, gguf(), threads, build=build), {})
    if OPENVINO in arguments.peers:
        draft = openvino.exported(DEFAULT_MODEL, "int8") if has_draft else None
        command = partial(openvino.server_command, openvino.exported(model, precision), threads)
        peers[OPENVINO] = Peer(command, openvino.speculations(draft))
    return peers


def check_names(arguments: argparse.Namespace, peers: Mapping[str, Peer]) -> None:
    players = [PLAIN, OTHER, *peers, *(f"{name}, speculative" for name in peers)]
    if not set(arguments.slow) <= set(players):
        sys.exit(f"--slow takes: {'; '.join(players)}")
    known = [(name, way) for name, peer in peers.items() for way in (*peer.speculations, "none")]
    if not set(arguments.speculation) <= set(known):
        sys.exit(f"--speculation takes: {'; '.join(map('='.join, known))}")


def best_speculations(contest: Contest, arguments: argparse.Namespace) -> list[dict[str, str]]:
    """Each peer's setting for chats, and then for rewrites if there are any."""
    most, given = min(arguments.max_tokens, _SWEEP_TOKENS), dict(arguments.speculation)
    groups = [[client.chat(text, most) for text in _TRIALS]]
    if "rewrite" in arguments.workloads:
        groups.append([client.rewrites(most)[0][0]])
    best = {
        name: [given[name]] * len(groups) if name in given else contest.sweep(name, groups)
        for name, peer in contest.peers.items()
        if peer.speculations and given.get(name) != "none"
    }
    for name, ways in best.items():
        print(f"{name} speculates with: {'; for rewrites: '.join(ways)}", flush=True)
    return [{name: ways[n] for name, ways in best.items()} for n in range(len(groups))]


def main() -> None:
    arguments = parse()
    model, most, wanted = arguments.model, arguments.max_tokens, arguments.workloads
    tokenizer = Tokenizer(Checkpoint.open(model, pinned(model, None)).vocabulary)
    chats, peers = client.chats(arguments.prompts, most), prepare_peers(arguments)
    check_names(arguments, peers)
    strides = dict.fromkeys(arguments.slow, arguments.slow_every)
    contest = Contest(peers, lambda text: len(tokenizer.encode_literal(text)), strides)
    settings, columns, rounds = best_speculations(contest, arguments), {}, arguments.rounds
    if not wanted:
        return

    def record(title: str, results: Results, rate: tables.Rate = decoding_rate) -> None:
        columns[title] = tables.rates(results, rate)
        tables.show(title, {"Tokens/s (Remask's ratio)": columns[title]} | tables.checks(results))

    flags = f"--precision={arguments.precision}", f"--threads={arguments.threads}", *_SERVING
    with ExitStack() as stack:
        server = stack.enter_context(serving(model, *flags))
        remasks: dict[str, tuple[str, Body]] = {
            OURS: (server.url, {}),
            PLAIN: (server.url, {"strategy": "autoregressive"}),
        }
        if arguments.other:
            other = stack.enter_context(serving(model, *flags, checkout=arguments.other))
            remasks[OTHER] = other.url, {}
        run, singles = partial(contest.run, remasks), [[body] for body in chats[:: arguments.every]]
        if "one" in wanted:
            record("One stream", run(singles, settings[0]))
            print(f"\nRemask's processes hold {server.memory_bytes() / 1e9:.2f} GB")
        if "sampled" in wanted:
            sampled = [[body | {"temperature": 0.75, "seed": 0}] for (body,) in singles]
            record("At temperature 0.75", run(sampled, None))
        if "eight" in wanted:
            group = [chats[n * len(chats) // _STREAMS] for n in range(_STREAMS)]
            longest = max(len(tokenizer.encode_chat(body["messages"])) for body in group)
            context = 256 * ((longest + most + 32) // 256 + 1)  # Peers allocate all of it.
            results = run([group] * rounds, settings[0], context=context)
            record("8 streams", results, partial(total_rate, streams=_STREAMS))
        if "rewrite" in wanted:
            rewrites = client.rewrites(most)[1 : 1 + arguments.rewrites]
            turns, olds = [[body] for body, _ in rewrites], [old for _, old in rewrites]
            record("Rewrites", run(turns, settings[1], olds))
        if "long" in wanted:
            results = run(
                [[client.long_prompt(tokenizer, most)]] * rounds, settings[0], context=2560
            )
            columns["Prefill of 2,000 tokens"] = tables.rates(results, prefill_rate)
            record("After 2,000 tokens", results)
    tables.show("Tokens a second, and in brackets Remask's ratio on the same prompts", columns)


if __name__ == "__main__":
    main()
