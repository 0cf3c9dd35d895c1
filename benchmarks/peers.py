"""Remask and llama.cpp in turn, on the same weights, prompts and threads. Decoding is greedy.

It needs `make peers`, which compiles llama.cpp for this machine.
"""

import argparse
import bisect
import colorsys
import heapq
import inspect
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contest import STREAMS, Apart, Remask, Run
from benchmarks.llama_peer import Llama, write_gguf
from remask.loading.models import DEFAULT_MODEL, pinned, prepare_bundle
from remask.runtimes.machine import usable_cores
from remask.text.prompt_file import read_prompts
from remask.text.tokenizer import Tokenizer
from remask_export import Checkpoint

EXACT, INT8, F16, Q8 = "Remask fp32", "Remask int8", "llama.cpp F16", "llama.cpp Q8_0"
LOOKUP = "llama.cpp Q8_0, prompt lookup"
LEAST_AGREEMENT = 0.97

_TITLES = {"one_stream": "One stream", "eight_streams": "8 streams, in all", "edit": "A rewrite"}
_REWRITES = [
    (bisect, "bisect_right", "mid", "middle"),
    (colorsys, "rgb_to_hsv", "maxc", "largest"),
    (heapq, "_siftdown", "newitem", "item"),
    (colorsys, "hls_to_rgb", "m2", "upper"),
    (heapq, "_siftup", "childpos", "child"),
]

Rates = dict[str, dict[str, list[float]]]  # by workload and contestant, for each turn


def rewrites(tokenizer: Tokenizer) -> list[tuple[list[int], str]]:
    """Prompts that ask for a rename in a standard function, and the old text as the prediction."""
    made = []
    for module, name, old, new in _REWRITES:
        source = inspect.getsource(module)
        code = source[source.index(f"def {name}(") :].split("\n\ndef ")[0].split("\n\n#")[0].strip()
        ask = f"Write this function again, with `{old}` renamed to `{new}`.\n```python\n{code}\n```"
        prompt = tokenizer.encode_chat([{"role": "user", "content": ask}], "```python\ndef")
        made.append((prompt, code.removeprefix("def") + "\n```"))
    return made


def measure(
    players: Mapping[str, Apart], tokenizer: Tokenizer, prompts: Sequence[list[int]], most: int
) -> tuple[Rates, dict[str, dict[str, float]]]:
    rates: Rates = {workload: defaultdict(list) for workload in _TITLES}
    firsts, agreed = defaultdict[str, list[float]](list), defaultdict[str, list[bool]](list)
    for player in players.values():
        player.ask("generate", prompts[:1], 16)
    for number, prompt in enumerate(prompts, 1):
        print(f"prompt {number} of {len(prompts)}", file=sys.stderr)
        runs: dict[str, Run] = {n: p.ask("generate", [prompt], most) for n, p in players.items()}
        if (
            len(answer := runs[EXACT].answers[0])
            and min(len(r.answers[0]) for r in runs.values()) > 1
        ):
            for name, run in runs.items():
                rates["one_stream"][name].append(run.decoding_rate)
                firsts[name].append(run.first_token_seconds)
                tops = players[name].ask("top_tokens", prompt + answer[:-1], len(answer))
                agreed[name] += np.equal(tops, answer).tolist()
    for start in range(0, len(prompts), STREAMS):
        group = [prompts[(start + n) % len(prompts)] for n in range(STREAMS)]
        for name, player in players.items():
            rates["eight_streams"][name].append(player.ask("generate", group, most).total_rate)
    for prompt, old in rewrites(tokenizer):
        ways: dict[str, tuple[str, dict[str, Any]]] = {
            n: (n, {"prediction": old}) for n in (EXACT, INT8)
        }
        ways |= {F16: (F16, {}), Q8: (Q8, {}), LOOKUP: (Q8, {"looks_up": True})}
        for name, (who, options) in ways.items():
            run = players[who].ask(
                "generate", [prompt], len(tokenizer.encode_literal(old)), **options
            )
            rates["edit"][name].append(run.decoding_rate)
    facts = {
        name: {
            "first_token_ms": 1000 * float(np.median(firsts[name])),
            "peak_gb": player.peak_bytes() / 1e9,
            "agreement": float(np.mean(agreed[name])),
        }
        for name, player in players.items()
    }
    return rates, facts


def summarise(rates: Rates, facts: dict[str, dict[str, float]]) -> dict[str, Any]:
    """A ratio is the median over turns, each of which met the same machine."""
    eligible = [name for name in (EXACT, INT8) if facts[name]["agreement"] >= LEAST_AGREEMENT]
    fastest = max(eligible, key=lambda name: float(np.median(rates["one_stream"][name])))
    pairs = {
        "exact_vs_f16": ("one_stream", EXACT, F16),
        "fastest_vs_q8": ("one_stream", fastest, Q8),
        "eight_streams_vs_q8": ("eight_streams", fastest, Q8),
        "edit_vs_q8": ("edit", EXACT, Q8),
    }
    turns = {
        key: np.divide(rates[w][ours], rates[w][peer]) for key, (w, ours, peer) in pairs.items()
    }
    return {
        "ratios": {key: float(np.median(each)) for key, each in turns.items()},
        "ratio_quartiles": {key: _quartiles(each) for key, each in turns.items()},
        "fastest": fastest,
        "tokens_per_second": {
            w: {n: _quartiles(r) for n, r in by.items()} for w, by in rates.items()
        },
        "contestants": facts,
    }


def print_tables(results: Mapping[str, Any]) -> None:
    def spread(quartiles: Sequence[float] | None, form: str) -> str:
        return "{1:{f}} ({0:{f}} to {2:{f}})".format(*quartiles, f=form) if quartiles else ""

    print(f"| | {' | '.join(_TITLES.values())} | First token, ms | Peak GB | Top token as fp32 |")
    print("|---" * 7 + "|")
    for name in (*results["contestants"], LOOKUP):
        cells = [spread(by.get(name), ".0f") for by in results["tokens_per_second"].values()]
        facts = results["contestants"].get(name)
        rest = (
            "{first_token_ms:.0f} | {peak_gb:.2f} | {agreement:.1%}".format(**facts)
            if facts
            else "| |"
        )
        print(f"| {name} | {' | '.join(cells)} | {rest} |")
    print(f"\nTokens/s: the median, and the quartiles. The fastest is {results['fastest']}.")
    for key, quartiles in results["ratio_quartiles"].items():
        print(f"{key}: {spread(quartiles, '.2f')}")


def plot(results: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.6), layout="constrained")
    names = list(results["tokens_per_second"]["edit"])
    for axes, (workload, title) in zip(
        figure.subplots(1, 3, sharey=True), _TITLES.items(), strict=True
    ):
        for name, (low, middle, high) in results["tokens_per_second"][workload].items():
            colour = "#6c5ce7" if name.startswith("Remask") else "#9aa0a6"
            axes.barh(
                -names.index(name), middle, xerr=[[middle - low], [high - middle]], color=colour
            )
        axes.set(
            title=title, xlabel="tokens/s", yticks=range(0, -len(names), -1), yticklabels=names
        )
    figure.savefig(path, dpi=100)


def _quartiles(values: Any) -> list[float]:
    return np.percentile(values, [25, 50, 75]).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="text or JSON Lines")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama model's hub id or folder")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--every", type=int, default=1, help="take every n-th prompt only")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    model, threads = arguments.model, arguments.threads
    checkpoint = Checkpoint.open(model, pinned(model, None))
    tokenizer = Tokenizer(checkpoint.vocabulary)
    prompts = [tokenizer.encode_chat(each.messages) for each in read_prompts(arguments.prompts)]
    with ExitStack() as stack:
        makers: dict[str, Callable[[], Any]] = {}
        for name, precision in ((EXACT, "fp32"), (INT8, "int8")):
            bundle = str(prepare_bundle(model, precision=precision).path)
            makers[name] = partial(Remask, bundle, threads=threads, max_batch=STREAMS)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, kind in ((F16, "F16"), (Q8, "Q8_0")):
            write_gguf(checkpoint, kind, scratch / kind)
            makers[name] = partial(Llama, scratch / kind, threads, checkpoint.vocabulary.stop_ids)
        players = {name: stack.enter_context(Apart(make)) for name, make in makers.items()}
        results = summarise(
            *measure(players, tokenizer, prompts[:: arguments.every], arguments.max_tokens)
        )
    if arguments.plot:
        plot(results, arguments.plot)
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        print_tables(results)


if __name__ == "__main__":
    main()
