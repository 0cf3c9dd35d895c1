"""One stream's speed: Remask beside its own autoregressive decoding and `transformers`.

The contestants take turns on each prompt, so that they meet the same machine.
"""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from remask import Engine
from remask.loading.models import DEFAULT_MODEL, pinned
from remask.text.prompt_file import read_prompts
from remask_client import Reply

OURS, BASELINE, PEER = "Remask", "`autoregressive`, no adapter", "`transformers`"


@dataclass
class Run:
    token_ids: list[int]
    passes: int  # after prefill
    first_token_seconds: float
    seconds: float


Contestant = Callable[[list[int], float, int], Run]  # takes a prompt, a temperature and a seed


def run_engine(
    engine: Engine, prompt: list[int], temperature: float, seed: int, **options: Any
) -> Run:
    began = time.perf_counter()
    stream = engine.stream(prompt, temperature=temperature, seed=seed, **options)
    first = next(stream)
    first_seconds = time.perf_counter() - began
    reply = Reply.join([first, *stream])
    return Run(reply.token_ids, reply.passes - 1, first_seconds, time.perf_counter() - began)


class Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def run_transformers(
    model: Any, stop_ids: list[int], prompt: list[int], temperature: float, seed: int, tokens: int
) -> Run:
    torch.manual_seed(seed)
    ids, watch = torch.tensor([prompt]), Stopwatch()
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    began = time.perf_counter()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=tokens,
        do_sample=bool(temperature),
        streamer=watch,
        **sampling,
    )
    new = output[0, len(prompt) :].tolist()
    answer = [id_ for id_ in new if id_ not in stop_ids]
    return Run(answer, len(new) - 1, watch.times[1] - began, watch.times[-1] - began)


def summarise(runs: list[Run], baseline: list[Run]) -> dict[str, float]:
    tokens = sum(len(run.token_ids) for run in runs)
    seconds = sum(run.seconds for run in runs)
    prefill_seconds = sum(run.first_token_seconds for run in runs)
    return {
        "tokens_per_pass": tokens / sum(run.passes for run in runs),
        "tokens_per_second": (tokens - len(runs)) / (seconds - prefill_seconds),
        "tokens_per_second_with_prefill": tokens / seconds,
        "first_token_ms": 1000 * statistics.median(run.first_token_seconds for run in runs),
        "same_text": sum(a.token_ids == b.token_ids for a, b in zip(runs, baseline, strict=True)),
    }


def measure(
    contestants: dict[str, Contestant], prompts: list[list[int]], temperature: float
) -> dict[str, dict[str, float]]:
    runs: dict[str, list[Run]] = defaultdict(list)
    for seed, prompt in enumerate(prompts):
        print(f"temperature {temperature}: prompt {seed + 1} of {len(prompts)}", file=sys.stderr)
        for name, contestant in contestants.items():
            runs[name].append(contestant(prompt, temperature, seed))
    return {name: summarise(each, runs[BASELINE]) for name, each in runs.items()}


def print_table(temperature: float, results: dict[str, dict[str, float]], prompts: int) -> None:
    print(f"\nTemperature {temperature}\n")
    print("| | Tokens a pass | Tokens/s | With prefill | First token, ms | Same text as baseline |")
    print("|---|---|---|---|---|---|")
    for name, result in results.items():
        print(
            "| {name} | {tokens_per_pass:.2f} | {tokens_per_second:.1f} "
            "| {tokens_per_second_with_prefill:.1f} | {first_token_ms:.0f} "
            "| {same_text} of {prompts} |".format(name=name, prompts=prompts, **result)
        )
    print()
    for other in (BASELINE, PEER):
        ratio = results[OURS]["tokens_per_second"] / results[other]["tokens_per_second"]
        print(f"{OURS} against {other}: {ratio:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="text or JSON Lines")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.75])
    parser.add_argument("--width", type=int, default=12, help="of the runs at a stated width")
    parser.add_argument("--every", type=int, default=1, help="take every n-th prompt only")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    chats = [prompt.messages for prompt in read_prompts(arguments.prompts)][:: arguments.every]

    # No prefix reuse: every contestant computes every prompt whole.
    load = partial(Engine.load, arguments.model, max_batch=1, prefix_cache_mb=0)
    with load() as adapted, load(adapter=False) as plain:
        torch.set_num_threads(adapted.limits.threads)
        peer = transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model, revision=pinned(arguments.model, None), dtype=torch.float32
        )
        tokens, width = arguments.max_tokens, arguments.width
        ours = partial(run_engine, adapted, max_tokens=tokens)
        contestants: dict[str, Contestant] = {
            OURS: ours,
            f"{OURS}, width {width}": partial(ours, width=width),
            f"{OURS}, width {width}, no copying": partial(ours, width=width, copy_guesses=False),
            BASELINE: partial(run_engine, plain, max_tokens=tokens, strategy="autoregressive"),
            PEER: partial(run_transformers, peer, plain.bundle.stop_ids, tokens=tokens),
        }
        prompts = [adapted.tokenizer.encode_chat(chat) for chat in chats]
        contestants[PEER](prompts[0], 0, 0)  # the engines have warmed themselves up
        results = {t: measure(contestants, prompts, t) for t in arguments.temperatures}

    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        for temperature, result in results.items():
            print_table(temperature, result, len(prompts))


if __name__ == "__main__":
    main()
