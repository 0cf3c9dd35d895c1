"""A server under overload, beside the same under light load: answers, throughput and memory."""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.launch import GATEWAY, Server, serving

_LOCUSTFILE = Path(__file__).parents[1] / "load_tests" / "locustfile.py"
_SAMPLE_SECONDS = 60


def load(server: Server, users: int, seconds: float, flags: list[str]) -> None:
    command = [sys.executable, "-m", "locust", "-f", str(_LOCUSTFILE), "--headless", "--exact"]
    command += ["-u", str(users), "-r", "8", "-t", f"{seconds:.0f}s", "--host", GATEWAY]
    command += [f"--{via}-url={server.addresses.url(via)}" for via in ("grpc", "http")]
    print(f"\n{users} users for {seconds:.0f} s", flush=True)
    with subprocess.Popen([*command, "--only-summary", "--think=0", *flags]) as locust:
        began = time.monotonic()
        while locust.poll() is None:
            try:
                locust.wait(_SAMPLE_SECONDS)
            except subprocess.TimeoutExpired:
                memory, shared = server.memory_bytes(), shutil.disk_usage("/dev/shm").used
                print(
                    f"{time.monotonic() - began:.0f} s: {memory / 1e6:.0f} MB, "
                    f"and {shared / 1e6:.1f} MB of /dev/shm",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to Locust.")
    parser.add_argument("--model", help="a hub id, a folder or a bundle")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--users", type=int, default=64)
    arguments, flags = parser.parse_known_args()
    with serving(arguments.model) as server:
        load(server, 8, 12 * arguments.minutes, flags)
        load(server, arguments.users, 60 * arguments.minutes, flags)
        print(f"Restarts: {server.log.read_text().count('Restarting Triton')}")


if __name__ == "__main__":
    main()
