"""Qwen3.5-0.8B's shape at 8 bits, in Remask and in llama-bench, which take turns.

The weights are random. Remask's rates include its scheduler and sampling, and llama-bench's don't.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.peers import llama
from benchmarks.random_checkpoint import write_random_checkpoint
from remask import Engine
from remask.engine.latency import dummy_batch, dummy_pass
from remask.forward import StateUpdate
from remask.loading.models import DEFAULT_MODEL, pinned
from remask.loading.selection import choose
from remask.runtimes.base import Runtime
from remask.runtimes.hardware import usable_cores
from remask_client import Request
from remask_export.checkpoint.checkpoint import Checkpoint

_PROMPT, _ANSWER, _VERIFIED = 512, 64, 8


def our_rates(engine: Engine, turn: int) -> list[float]:
    def seconds(prompt: list[int], tokens: int) -> float:
        began = time.perf_counter()
        engine.generate(prompt, max_tokens=tokens, strategy="autoregressive", ignore_eos=True)
        return time.perf_counter() - began

    prompt = list(range(100 + turn, 100 + turn + _PROMPT))
    return [_PROMPT / seconds(prompt, 1), _ANSWER / seconds(prompt[:1], _ANSWER)]


def their_rates(model: Path) -> list[float]:
    """The better of its rates with and without flash attention."""
    flags = ["-m", model, "-p", _PROMPT, "-n", _ANSWER, "-t", usable_cores(), "-fa", "0,1", "-r", 1]
    command = [llama.program("llama-bench"), *flags, "-o", "json"]
    runs = json.loads(subprocess.check_output(list(map(str, command)), stderr=subprocess.DEVNULL))
    return [max(run["avg_ts"] for run in runs if run[key]) for key in ("n_prompt", "n_gen")]


def pass_seconds(runtime: Runtime, width: int) -> float:
    """After a prompt, and after a pass of this width whose drafts were all accepted."""
    step = dummy_pass(_PROMPT, width, Request(prompt=[0]))
    step.state_update = StateUpdate(1, _PROMPT - width, 2, _PROMPT)
    batch, began = dummy_batch(runtime, step), time.perf_counter()
    results = runtime.sample(runtime.run(batch), batch.samplings)
    results[0].tokens(width)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = write_random_checkpoint(Path(name), "qwen3.5-0.8b")
        # llama.cpp's converter takes only the tokenizers that it knows.
        known = Checkpoint.open(DEFAULT_MODEL, pinned(DEFAULT_MODEL, None)).weights.folder
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(known / file, folder / file)
        theirs = llama.gguf(str(folder), "Q8_0", "--no-mtp")
        setup = choose(folder, precision="int8")
        with Engine.from_setup(setup) as engine:
            turns = [(our_rates(engine, turn), their_rates(theirs)) for turn in range(rounds)]
        widths = [[pass_seconds(setup.runtime, n) for n in (1, _VERIFIED)] for _ in range(50)]
        shutil.rmtree(setup.bundle.path)
    print("| Tokens/s | Remask | llama.cpp | Ratio |\n|---|---|---|---|")
    for at, load in enumerate((f"Prefill of {_PROMPT} tokens", "Plain decoding")):
        own, other = (statistics.median(turn[side][at] for turn in turns) for side in (0, 1))
        print(f"| {load} | {own:.1f} | {other:.1f} | {own / other:.2f} |")
    one, wide = map(statistics.median, zip(*widths, strict=True))
    print(f"Verifying {_VERIFIED} positions takes {wide / one:.2f} times one: {1e3 * wide:.1f} ms")


if __name__ == "__main__":
    main()
