"""A tiny model takes a very long prompt while another stream runs: memory, time, longest pause."""

import argparse
import itertools
import random
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.random_checkpoint import write_random_checkpoint
from remask import Engine
from remask.loading.models import prepare_bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--runtime")
    arguments = parser.parse_args()
    prompt = random.Random(0).choices(range(101, 256), k=arguments.tokens)
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        model = write_random_checkpoint(Path(name), "nemotron-toy")
        bundle = prepare_bundle(model, output=Path(name, "bundle"))
        limits = {"max_context": arguments.tokens + 64, "max_batch": 2}
        with Engine.load(bundle.path, runtime=arguments.runtime, **limits) as engine:
            times = [time.perf_counter()]
            long = pool.submit(engine.generate, prompt, max_tokens=8)
            while not long.done():
                times += (time.perf_counter() for _ in engine.stream([1], max_tokens=64))
            assert long.result().prompt_tokens == arguments.tokens
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    pause = max(later - earlier for earlier, later in itertools.pairwise(times))
    print(f"{arguments.tokens} tokens in {times[-1] - times[0]:.0f} s, at a peak of {peak:.2f} GB")
    print(f"The other stream had {len(times) - 1} updates, at most {1000 * pause:.0f} ms apart")


if __name__ == "__main__":
    main()
