"""How long `remask serve` takes to start again, and its memory with every cache row full."""

import argparse
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from remask.engine import Limits
from remask.models import prepare
from remask.serving.addresses import Addresses
from remask_client import Client

_ANSWER_TOKENS = 48


def resident_bytes(process: psutil.Process) -> int:
    """Pages that the processes share count once for each, so this errs on the high side."""
    return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])


def fill_rows(client: Client, limits: Limits, vocab: int, launcher: psutil.Process) -> int:
    """Take every row to the end of the context at once. Returns the peak of resident bytes."""

    def fill(seed: int) -> int:
        prompt = random.Random(seed).choices(range(vocab), k=limits.max_context - _ANSWER_TOKENS)
        return client.generate(prompt, temperature=1, seed=seed).completion_tokens

    peak = 0
    with ThreadPoolExecutor(limits.max_batch) as pool:
        calls = [pool.submit(fill, seed) for seed in range(limits.max_batch)]
        while not all(call.done() for call in calls):
            peak = max(peak, resident_bytes(launcher))
            time.sleep(0.05)
    print(f"answer lengths: {[call.result() for call in calls]}")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id, a folder or a bundle")
    parser.add_argument("--port", type=int, default=18000, help="the first of three")
    arguments = parser.parse_args()
    bundle = prepare(arguments.model)  # so that the start below is a second one
    limits = Limits.plan(bundle)
    addresses = Addresses("127.0.0.1", *range(arguments.port, arguments.port + 3))
    command = [str(Path(sys.executable).with_name("remask")), "serve"]
    command += [arguments.model] if arguments.model else []
    command += [f"--{protocol}-port={port}" for protocol, port in addresses.ports.items()]

    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while not addresses.is_ready():
                if server.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(0.05)
            launcher = psutil.Process(server.pid)
            seconds = time.perf_counter() - began
            print(f"ready in {seconds:.1f} s, in {resident_bytes(launcher) / 1e9:.2f} GB")
            with Client(addresses.url("grpc")) as client:
                peak = fill_rows(client, limits, bundle.architecture.vocab, launcher)
            print(f"peak with {limits.max_batch} rows of {limits.max_context}: {peak / 1e9:.2f} GB")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
