"""How long `remask serve` takes to start again, and its memory with every cache row full."""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.launch import serving
from remask.engine import Limits
from remask.models import prepare
from remask_client import Client

_ANSWER_TOKENS = 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id, a folder or a bundle")
    arguments = parser.parse_args()
    bundle = prepare(arguments.model)  # so that the start below is a second one
    limits = Limits.plan(bundle)
    rows, context = limits.max_batch, limits.max_context

    def fill(client: Client, seed: int) -> int:
        ids = random.Random(seed).choices(
            range(bundle.architecture.vocab), k=context - _ANSWER_TOKENS
        )
        return client.generate(ids, temperature=1, seed=seed).completion_tokens

    with (
        serving(arguments.model) as server,
        Client(server.addresses.url("grpc")) as client,
        ThreadPoolExecutor(rows) as pool,
    ):
        for seed in range(rows):  # these fill the prefix store
            fill(client, seed)
        # The last of them is still stored, so now every row is full at once.
        calls, peak = [pool.submit(fill, client, rows - 1) for _ in range(rows)], 0
        while not all(call.done() for call in calls):
            peak = max(peak, server.resident_bytes())
            time.sleep(0.05)
    print(f"answer lengths: {[call.result() for call in calls]}")
    print(f"peak with {rows} rows of {context} tokens: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
