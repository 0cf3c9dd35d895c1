"""The throughput of a batch that mixes three LoRAs and the base model, against the base's alone."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.peers.client import OWN_PROMPTS
from remask import Engine
from remask.bundle.loras import LowRank
from remask.loading.models import DEFAULT_MODEL, pinned
from remask.text.input_files.prompt_file import read_prompts
from remask_client import Reply
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.peft import write_lora

_NAMES = "first", "second", "third"


def write_random(folder: Path, checkpoint: Checkpoint, rank: int, seed: int) -> None:
    """In fp32, on every matrix of the layers, and small enough to leave the answers sensible."""
    chance, modules = np.random.default_rng(seed), {}
    for name, (_, inputs) in checkpoint.architecture.layer_matrices.items():
        for part, rows in checkpoint.weights.parts(f"{name}.weight").items():
            shapes = (rank, inputs), (rows.stop - rows.start, rank)
            factors = (chance.normal(0, 0.03, shape).astype(np.float32) for shape in shapes)
            modules[part.removesuffix(".weight")] = LowRank(*factors)
    write_lora(folder, modules, {"base_model_name_or_path": checkpoint.origin.model})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    checkpoint = Checkpoint.open(arguments.model, pinned(arguments.model, None))
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in _NAMES}
        for seed, folder in enumerate(folders.values()):
            write_random(folder, checkpoint, arguments.rank, seed)
        engine = Engine.load(
            arguments.model, precision=arguments.precision, lora_modules=folders, prefix_cache_mb=0
        )
    chats, most = [each.messages for each in read_prompts(OWN_PROMPTS)], arguments.max_tokens

    def rate(streams: int, loras: tuple[str | None, ...]) -> float:
        began = time.perf_counter()
        running = [
            engine.stream(
                messages=chats[n % len(chats)],
                lora=loras[n % len(loras)],
                min_tokens=most,
                max_tokens=most,
            )
            for n in range(streams)
        ]
        tokens = sum(Reply.join(each).completion_tokens for each in running)
        return tokens / (time.perf_counter() - began)

    print("| Streams | Base, tokens/s | Mixed, tokens/s | Ratio |\n|---|---|---|---|")
    with engine:
        for streams in arguments.streams:
            turns = range(arguments.rounds)
            pairs = [(rate(streams, (None,)), rate(streams, (*_NAMES, None))) for _ in turns]
            base, mixed = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(second / first for first, second in pairs)
            print(f"| {streams} | {base:.0f} | {mixed:.0f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
