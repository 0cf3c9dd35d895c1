"""The peak memory of `remask export` at a published shape, and whether the bundle then serves."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.launch import serving
from benchmarks.random_checkpoint import SHAPES, write_random_checkpoint
from remask_client import Client

# The kernel's own record of the peak. `getrusage` would count the parent's memory at the fork.
_EXPORT = "import remask.cli; assert not remask.cli.main(); print(open('/proc/self/status').read())"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="sdar-1.7b")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--layers", type=int, default=0, help="default: all")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = write_random_checkpoint(Path(scratch), arguments.shape, arguments.layers)
        bundle = f"{scratch}/bundle"
        flags = ["export", str(folder), "--precision", arguments.precision, "--output", bundle]
        began = time.perf_counter()
        status = subprocess.check_output([sys.executable, "-c", _EXPORT, *flags], text=True)
        seconds = time.perf_counter() - began
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        print(f"exported {size / 1e9:.2f} GB in {seconds:.0f} s, at a peak of {peak / 1e9:.2f} GB")

        with serving(bundle) as server, Client(server.addresses.url("grpc")) as client:
            began = time.perf_counter()
            reply = client.generate("Hello, world", max_tokens=16, steps=16)
            seconds = time.perf_counter() - began
            print(f"{reply.completion_tokens} tokens in {reply.passes} passes and {seconds:.1f} s")


if __name__ == "__main__":
    main()
