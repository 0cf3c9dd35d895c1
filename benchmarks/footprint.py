"""How long `remask serve` takes to start again, and its memory with the KV cache full."""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.launch import serving
from remask.loading.models import prepare_bundle
from remask_client import Client

_PROMPT_TOKENS, _ANSWER_TOKENS = 2000, 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id, a folder or a bundle")
    arguments = parser.parse_args()
    bundle = prepare_bundle(arguments.model)  # so that the start below is a second one
    with serving(arguments.model) as server, Client(server.addresses.url("grpc")) as client:
        facts, chance = client.describe(), random.Random(0)
        length = min(_PROMPT_TOKENS, facts["max_context"] - _ANSWER_TOKENS)
        prompts = [
            chance.choices(range(bundle.architecture.vocab), k=length)
            for _ in range(facts["kv_cache_tokens"] // length + 1)
        ]
        with ThreadPoolExecutor(2) as pool:
            calls = [pool.submit(client.generate, p, max_tokens=_ANSWER_TOKENS) for p in prompts]
            peak = 0
            while not all(call.done() for call in calls):
                peak = max(peak, server.memory_bytes())
                time.sleep(0.05)
    tokens = sum(call.result().prompt_tokens for call in calls)
    print(
        f"peak after {tokens} tokens, in a pool of {facts['kv_cache_tokens']}: {peak / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main()
