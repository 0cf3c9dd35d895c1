"""The default strategy against `autoregressive` on the same engine, at each number of streams."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.contest import Remask
from remask.text.prompt_file import read_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="text or JSON Lines")
    parser.add_argument("--model", help="a hub id, a folder or a bundle")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=3, help="at 4 streams; fewer get more")
    parser.add_argument("--temperature", type=float, default=0)
    arguments = parser.parse_args()
    ours = Remask(arguments.model, max_batch=max(arguments.streams))
    prompts = [ours.engine.codec.encode_chat(p.messages) for p in read_prompts(arguments.prompts)]
    chance, options = np.random.default_rng(0), {"temperature": arguments.temperature, "seed": 0}
    print("| Streams | Tokens/s | `autoregressive` | Ratio |\n|---|---|---|---|")
    for streams in arguments.streams:
        rates = []
        for _ in range(arguments.rounds * max(4 // streams, 1)):
            group = [prompts[n] for n in chance.choice(len(prompts), streams)]
            runs = [
                ours.generate(group, 128, strategy=s, **options) for s in (None, "autoregressive")
            ]
            rates.append(
                [runs[0].total_rate, runs[1].total_rate, runs[1].seconds / runs[0].seconds]
            )
        print("| {} | {:.0f} | {:.0f} | {:.2f} |".format(streams, *np.median(rates, 0)), flush=True)


if __name__ == "__main__":
    main()
