"""`remask serve` and `llama-server` take turns over HTTP, on the same checkpoint and threads.

llama-server runs plain, and with the best speculation of a short sweep on other prompts. Neither
server reuses a prefix. It needs `make peers`.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from os.path import commonprefix
from pathlib import Path

from benchmarks.launch import GATEWAY, serving
from benchmarks.peers import client, llama
from benchmarks.peers.client import Answer, Body, ask, ask_together, decoding_rate, total_rate
from remask.loading.models import DEFAULT_MODEL, pinned
from remask.loading.pairs import pair_of
from remask.runtimes.hardware import usable_cores
from remask.text.tokenizer import Tokenizer
from remask_export.checkpoint.checkpoint import Checkpoint

OURS, PLAIN, PREDICTED = "Remask", "Remask, autoregressive", "Remask, with prediction"
PEER, PEER_BEST = "llama-server", "llama-server, speculative"
WORKLOADS = ("one", "sampled", "eight", "rewrite", "long")

_STREAMS, _SWEEP_TOKENS = 8, 48
_NO_CACHE = {"cache_prompt": False}

Results = dict[str, list[Answer]]


class Contest:
    def __init__(self, model: str, precision: str, threads: int) -> None:
        self.tokenizer = Tokenizer(Checkpoint.open(model, pinned(model, None)).vocabulary)
        self._gguf, self._threads = llama.gguf(model, llama.QUANTISATIONS[precision]), threads
        small = DEFAULT_MODEL if DEFAULT_MODEL in pair_of(model).heads else None
        self._speculations = llama.speculations(llama.gguf(small, "Q8_0") if small else None)

    def sweep(self, groups: Sequence[Sequence[Body]]) -> list[str]:
        """For each group of requests, the name of the peer's fastest speculation."""
        rates = {}
        for name, flags in self._speculations.items():
            with self._peer(18091, flags, 1, 1024) as url:
                rates[name] = [
                    decoding_rate([ask(url, {**body, **_NO_CACHE}, self._count) for body in group])
                    for group in groups
                ]
            print(f"sweep, {name}:", *(f"{rate:.1f}" for rate in rates[name]), file=sys.stderr)
        return [max(rates, key=lambda name: rates[name][n]) for n in range(len(groups))]

    def run(
        self,
        turns: Sequence[Sequence[Body]],
        speculation: str | None,
        predictions: Sequence[str] = (),
        context: int = 1024,
    ) -> Results:
        """A turn's requests are sent together. The peer starts afresh, since it learns n-grams."""
        with ExitStack() as stack:
            players: dict[str, tuple[str, Body]] = {
                OURS: (GATEWAY, {}),
                PLAIN: (GATEWAY, {"strategy": "autoregressive"}),
            }
            if speculation:
                ways = {PEER: [], PEER_BEST: self._speculations[speculation]}
                for port, (name, flags) in enumerate(ways.items(), 18091):
                    peer = self._peer(port, flags, len(turns[0]), context)
                    players[name] = stack.enter_context(peer), _NO_CACHE
            for url, extra in players.values():
                ask(url, {**client.chat("Say hello.", 4), **extra}, self._count)
            results: Results = {}
            for turn, bodies in enumerate(turns):
                if predictions:
                    given = {"type": "content", "content": predictions[turn]}
                    players[PREDICTED] = GATEWAY, {"prediction": given}
                for name, (url, extra) in list(players.items())[:: -1 if turn % 2 else 1]:
                    answers = ask_together(url, [{**body, **extra} for body in bodies], self._count)
                    results.setdefault(name, []).extend(answers)
        return results

    def _peer(
        self, port: int, flags: Sequence[str], slots: int, context: int
    ) -> AbstractContextManager[str]:
        command = llama.server_command(self._gguf, self._threads, slots, context)
        return client.running([*command, *flags], port)

    def _count(self, text: str) -> int:
        return len(self.tokenizer.encode_literal(text))


def report(
    title: str, results: Mapping[str, list[Answer]], rate: Callable[[list[Answer]], float]
) -> None:
    """Each answer is checked against plain decoding on its own server, and against ours."""
    print(f"\n{title}\n")
    print("| | Tokens/s | Remask's ratio | First chunk, s | Tokens | As its plain text | As ours |")
    print("|---" * 7 + "|")
    for name, answers in results.items():
        pairs = list(zip(answers, results[PLAIN], strict=True))
        if any(one.prompt_tokens != other.prompt_tokens for one, other in pairs):
            sys.exit(f"{name} rendered another prompt than Remask")
        plain = results[PEER if name.startswith(PEER) else PLAIN]
        same = sum(one.text == other.text for one, other in zip(answers, plain, strict=True))
        shared = sum(len(commonprefix([one.text, other.text])) for one, other in pairs)  # noqa: RUF071
        cells = [
            f"{rate(answers):.1f}",
            f"{rate(results[OURS]) / rate(answers):.2f}",
            f"{statistics.mean(each.first_chunk_seconds for each in answers):.2f}",
            str(sum(each.tokens for each in answers)),
            f"{same} of {len(answers)}",
            f"the first {shared / sum(len(other.text) for _, other in pairs):.0%}",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder")
    parser.add_argument("--precision", choices=llama.QUANTISATIONS, default="int8")
    parser.add_argument("--prompts", type=Path, default=client.OWN_PROMPTS)
    parser.add_argument("--every", type=int, default=1, help="one stream takes every n-th prompt")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--rewrites", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    most, wanted = arguments.max_tokens, arguments.workloads
    contest = Contest(arguments.model, arguments.precision, arguments.threads)
    chats = client.chats(arguments.prompts, most)
    practice, *rewrites = client.rewrites(most)[: 1 + arguments.rewrites]
    trials = ["How do tides work?", "Write a Python function that flattens nested lists."]
    for_chat, for_rewrite = contest.sweep(
        [
            [client.chat(text, _SWEEP_TOKENS) for text in trials],
            [practice[0] | {"max_tokens": _SWEEP_TOKENS}],
        ]
    )
    flags = f"--precision={arguments.precision}", f"--threads={arguments.threads}"
    with serving(arguments.model, *flags, "--prefix-cache-mb=0", "--max-wait=900") as server:
        singles = [[body] for body in chats[:: arguments.every]]
        if "one" in wanted:
            report(f"One stream ({for_chat})", contest.run(singles, for_chat), decoding_rate)
            print(f"\nRemask's processes hold {server.memory_bytes() / 1e9:.2f} GB")
        if "sampled" in wanted:
            sampled = [[body | {"temperature": 0.75, "seed": 0}] for (body,) in singles]
            report("One stream at temperature 0.75", contest.run(sampled, None), decoding_rate)
        if "eight" in wanted:
            group = [chats[n * len(chats) // _STREAMS] for n in range(_STREAMS)]
            report(f"8 streams ({for_chat})", contest.run([group], for_chat), total_rate)
        if "rewrite" in wanted:
            turns, olds = [[body] for body, _ in rewrites], [old for _, old in rewrites]
            report(
                f"A rewrite ({for_rewrite})", contest.run(turns, for_rewrite, olds), decoding_rate
            )
        if "long" in wanted:
            long = [[client.long_prompt(contest.tokenizer, most)]]
            results = contest.run(long, for_chat, context=2560)
            report(f"A 2,000-token prompt ({for_chat})", results, decoding_rate)


if __name__ == "__main__":
    main()
