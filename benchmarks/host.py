"""The host's time a step, in process and through Triton, with a runtime that computes nothing.

Streams are read in full, on the same cores, so the readers' work is in the figures too. With
`--pass-ms`, a pass takes that long, and the figures are what the host adds: a GPU's idle time.
"""

import argparse
import io
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path

from benchmarks.instant import instant_engine
from benchmarks.random_checkpoint import write_random_checkpoint
from remask import Engine
from remask.loading.models import prepare_bundle
from remask.serving.addresses import Addresses
from remask.serving.installation import model_repository
from remask.serving.server import TritonServer
from remask_client import Client, Reply

_MODEL_PY = """
import os
from benchmarks.instant import instant_engine
from remask.serving.generator import Generator
from remask_export import Bundle

class TritonPythonModel(Generator):
    def _load_engine(self, args):
        return instant_engine(Bundle.open(os.environ["REMASK_MODEL"]), {pass_seconds})
"""


def step_ms(source: Engine | Client, streams: int, tokens: int, streamed: bool) -> float:
    """Every request is in every step, so the steps are one request's passes."""

    def ask(number: int) -> int:
        if streamed:
            return Reply.join(source.stream([number] * 64, max_tokens=tokens)).passes
        return source.generate([number] * 64, max_tokens=tokens).passes

    with ThreadPoolExecutor(streams) as pool:
        began = time.perf_counter()
        passes = max(pool.map(ask, range(streams)))
    return 1000 * (time.perf_counter() - began) / passes


def report(name: str, source: Engine | Client, tokens: int, pass_ms: float) -> None:
    for streamed in (False, True):
        runs = ([step_ms(source, n, tokens, streamed) - pass_ms for _ in range(5)] for n in (1, 32))
        cells = (f"{statistics.median(t):.2f} ({min(t):.2f} to {max(t):.2f})" for t in runs)
        print(f"| {name}, {'streamed' if streamed else 'whole answers'} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-tokens", type=int, default=2048)
    parser.add_argument("--pass-ms", type=float, default=0)
    arguments = parser.parse_args()
    tokens, pass_ms = arguments.max_tokens, arguments.pass_ms
    print("| ms a step, over 5 runs | 1 request | 32 |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        bundle = prepare_bundle(
            write_random_checkpoint(scratch, "nemotron-toy"), output=scratch / "bundle"
        )
        with instant_engine(bundle, pass_ms / 1000) as engine:
            report("In process", engine, tokens, pass_ms)

        models = shutil.copytree(model_repository(), scratch / "models")
        code = _MODEL_PY.format(pass_seconds=pass_ms / 1000)
        (models / "generator" / "1" / "model.py").write_text(code, encoding="utf-8")
        addresses = Addresses("127.0.0.1", 18000, 18001, 18002)
        with redirect_stderr(io.StringIO()), TritonServer(addresses, models) as server:  # its log
            server.start({"model": bundle.path})
            with Client(server.addresses.url("grpc")) as client:
                report("Through Triton", client, tokens, pass_ms)


if __name__ == "__main__":
    main()
