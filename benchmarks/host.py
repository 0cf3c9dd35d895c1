"""How long a GPU would wait for the host, measured on a stand-in whose passes take a fixed time.

Streams are read in full, on the same cores. `--pass-ms 0` gives the host's own time for a step.
"""

import argparse
import gc
import io
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from benchmarks.support.instant import instant_engine
from remask import Engine
from remask.config import EngineConfig
from remask.loading.drafters import prepare_drafter
from remask.loading.models import prepare_bundle
from remask.serving.addresses import Addresses
from remask.serving.installation import model_repository
from remask.serving.server import TritonServer
from remask_client import Client, Reply

_GOLDEN = Path(__file__).parents[1] / "tests" / "golden"
_CAUSAL = "dflash/target"
# A tiny checkpoint, which only sets the decoder; its drafter; and the request's options.
_WORKLOADS: dict[str, tuple[str, str | None, dict[str, Any]]] = {
    "plain": (_CAUSAL, None, {"strategy": "autoregressive"}),
    "lookup": (_CAUSAL, None, {}),
    "head": (_CAUSAL, "dflash/drafter", {"copy_guesses": False}),
    "draft-model": (_CAUSAL, _CAUSAL, {"copy_guesses": False}),
    "own-masks": ("nemotron", None, {"block_size": 16}),
    "blocks": ("sdar", None, {"strategy": "threshold", "block_size": 32}),
}
_STREAMS, _RUNS = (1, 32), 3

_MODEL_PY = """
import os
from benchmarks.support.instant import instant_engine
from remask.serving.generator import Generator
from remask_export import Bundle

class TritonPythonModel(Generator):
    def _load_engine(self, args):
        return instant_engine(Bundle.open(os.environ["REMASK_MODEL"]), {pass_seconds})[0]
"""


def step_ms(source: Engine | Client, streams: int, tokens: int, options: dict[str, Any]) -> float:
    """The time from one of a request's passes to its next."""

    def ask(number: int) -> int:
        updates = source.stream([8 + number] * 32, max_tokens=tokens, ignore_eos=True, **options)
        return Reply.join(updates).passes

    with ThreadPoolExecutor(streams) as pool:
        began = time.perf_counter()
        passes = max(pool.map(ask, range(streams)))
    return 1000 * (time.perf_counter() - began) / passes


def in_process(name: str, tokens: int, pass_seconds: float) -> str:
    model, drafter, options = _WORKLOADS[name]
    bundle = prepare_bundle(_GOLDEN / model)
    draft_bundle = prepare_drafter(_GOLDEN / drafter if drafter else False, bundle, on_cpu=True)
    engine, timeline = instant_engine(bundle, pass_seconds, draft_bundle)
    cells = []
    gc.freeze()  # as the server does
    with engine:
        for streams in _STREAMS:
            runs = [
                (step_ms(engine, streams, tokens, options), timeline.take_idle_share())
                for _ in range(_RUNS)
            ]
            times, idle = map(statistics.median, zip(*runs, strict=True))
            cells.append(f"{idle:.1%} ({times:.2f} ms)")
    return f"| {name} | {' | '.join(cells)} |"


def through_triton(tokens: int, pass_seconds: float) -> str:
    """Plain decoding, whose idle share follows from the time of a step."""
    model, _, options = _WORKLOADS["plain"]
    with tempfile.TemporaryDirectory() as scratch:
        models = shutil.copytree(model_repository(), Path(scratch) / "models")
        code = _MODEL_PY.format(pass_seconds=pass_seconds)
        (models / "generator" / "1" / "model.py").write_text(code, encoding="utf-8")
        addresses = Addresses("127.0.0.1", 18000, 18001, 18002)
        with redirect_stderr(io.StringIO()), TritonServer(addresses, models) as server:  # its log
            server.start(EngineConfig(prepare_bundle(_GOLDEN / model).path))
            with Client(server.addresses.url("grpc")) as client:
                times = [
                    statistics.median(step_ms(client, n, tokens, options) for _ in range(_RUNS))
                    for n in _STREAMS
                ]
    cells = (f"{1 - 1000 * pass_seconds / each:.1%} ({each:.2f} ms)" for each in times)
    return f"| plain, through Triton | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-tokens", type=int, default=960)
    parser.add_argument("--pass-ms", type=float, default=3)
    parser.add_argument("--only", nargs="+", choices=[*_WORKLOADS, "triton"])
    arguments = parser.parse_args()
    tokens, seconds = arguments.max_tokens, arguments.pass_ms / 1000
    print(f"| Idle (and a step's time), median of {_RUNS} | 1 stream | 32 |\n|---|---|---|")
    for name in arguments.only or [*_WORKLOADS, "triton"]:
        is_served = name == "triton"
        print(through_triton(tokens, seconds) if is_served else in_process(name, tokens, seconds))


if __name__ == "__main__":
    main()
