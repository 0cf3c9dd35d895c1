"""How long a GPU would wait for the host, measured on a stand-in whose passes take a fixed time.

The host does all that it does for a real GPU, up to the packed buffer that it would upload. The
text is scripted, and so is how many tokens of a draft are right.

Streams are read in full, on the same cores. `--pass-ms 0` gives the host's own time for a step.
"""

import argparse
import gc
import io
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from remask import Engine
from remask.bundle.bundle import Bundle
from remask.config import GPU, EngineConfig
from remask.engine.draft_model import DraftSetup
from remask.engine.latency import LatencyModel
from remask.engine.limits import Limits
from remask.forward import MOST_REPEATS, ForwardBatch
from remask.loading.drafters import prepare_drafter
from remask.loading.models import prepare_bundle
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu import buckets, step_inputs
from remask.runtimes.gpu.attention_plan import AttentionPlanner
from remask.runtimes.kernels import results
from remask.sampling import Action, DeviceText, SamplingRequest, SamplingResult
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
from benchmarks.host import instant_engine
from remask.serving.generator import Generator
from remask.bundle.bundle import Bundle

class TritonPythonModel(Generator):
    def _load_engine(self, args):
        return instant_engine(Bundle.open(os.environ["REMASK_MODEL"]), {pass_seconds})[0]
"""

_CONTEXT = 8192
_RIGHT_DRAFTS, _MATCH = 5, 8  # of each draft, and the n-gram that it is said to be found by
_CONFIDENT_MASKS = 3  # of each pass


@dataclass
class Timeline:
    """When the device works. Like a GPU, it starts a pass once the one before has ended."""

    free_at: float = 0
    passes: list[tuple[float, float]] = field(default_factory=list)  # each one's start and end

    def queue(self, seconds: float) -> float:
        start = max(self.free_at, time.perf_counter())
        self.free_at = start + seconds
        self.passes.append((start, self.free_at))
        return self.free_at

    def take_idle_share(self) -> float:
        """Between the first pass since the last call, and the last."""
        passes, self.passes = self.passes, []
        return 1 - sum(end - start for start, end in passes) / (passes[-1][1] - passes[0][0])


class InstantRuntime:
    name, kernels = "instant", "none"
    is_asynchronous = runs_ahead = True
    most_repeats, features = MOST_REPEATS, None

    def __init__(
        self, bundle: Bundle, limits: RuntimeLimits, timeline: Timeline, pass_seconds: float
    ) -> None:
        self.limits, self.timeline, self._pass_seconds = limits, timeline, pass_seconds
        self.layout = bundle.architecture.program.layout
        self._vocab, self._seats = bundle.architecture.vocab, step_inputs.Seats(limits)
        self._planner = AttentionPlanner(32, 8, 264)  # an 8B model on an H100
        self._last: WeakKeyDictionary[DeviceText, int] = WeakKeyDictionary()
        self._text = np.zeros((_CONTEXT + 128, results.SOFT_EMBEDDING), np.float32)
        self._text[:, 0] = 65 + np.arange(len(self._text)) % 26
        self._text[1:, results.INPUT], self._text[:, results.OUTCOME] = self._text[:-1, 0], _MATCH
        self._masks = self._text.copy()
        self._masks[_CONFIDENT_MASKS:, 1], self._masks[_CONFIDENT_MASKS:, results.OUTCOME] = -5, 0

    def run(self, batch: ForwardBatch) -> None:
        buckets.check(batch, self.limits)
        plan, rows = self._planner.plan(batch), len(batch.logit_indices)
        shape = step_inputs.StepShape(len(batch.input_ids), len(plan.work[0]), rows, 0)
        step_inputs.pack(batch, plan, shape, self._vocab, self._seats)
        self._runs = 0
        self.repeat()

    def repeat(self) -> None:
        self._ready, self._runs = self.timeline.queue(self._pass_seconds), self._runs + 1

    def sample(self, logits: None, requests: Sequence[SamplingRequest]) -> list[SamplingResult]:
        return self.sample_later(requests)()

    def sample_later(
        self, requests: Sequence[SamplingRequest]
    ) -> Callable[[], list[SamplingResult]]:
        ready = self._ready
        tables = [np.concatenate([*map(self._rows_for, requests)]) for _ in range(self._runs)]

        def collect() -> list[SamplingResult]:
            time.sleep(max(ready - time.perf_counter(), 0))
            return results.split_tables(tables, requests)

        return collect

    def copy_page(self, source: int, target: int) -> None:
        pass

    def clear_pages(self, pages: Sequence[int]) -> None:
        pass

    def _rows_for(self, request: SamplingRequest) -> np.ndarray:
        carry, rows = request.carry, len(request.noise_keys)
        if not carry or carry.action != Action.VERIFY:
            return self._masks[:rows]
        last = self._last[carry.text] if carry.slack else carry.last
        self._last[carry.text] = last + min(rows, 1 + _RIGHT_DRAFTS)
        table = self._text[last : last + rows].copy()
        table[1 + _RIGHT_DRAFTS :, results.INPUT] = 1
        return table


def instant_engine(
    bundle: Bundle, pass_seconds: float = 0, drafter: Bundle | None = None
) -> tuple[Engine, Timeline]:
    """A drafter's pass takes a third of the target's time."""
    limits = Limits(
        _CONTEXT, _STREAMS[-1], prefix_cache_mb=1, max_wait=3600, threads=1, batch_invariant=True
    )
    sizes, timeline = limits.for_runtime(bundle, GPU.token_budget), Timeline()
    drafting = None
    if drafter:
        own = InstantRuntime(drafter, sizes, timeline, pass_seconds / 3)
        drafting = DraftSetup(drafter, own, LatencyModel({1: 0.001, 1024: 0.0015}))
    runtime = InstantRuntime(bundle, sizes, timeline, pass_seconds)
    latency = LatencyModel({1: 0.003, 1024: 0.0045})
    return Engine(bundle, limits, runtime, latency, drafting), timeline


def step_ms(source: Engine | Client, streams: int, tokens: int, options: dict[str, Any]) -> float:
    """The time from one of a request's passes to its next."""

    def ask(number: int) -> int:
        updates = source.stream([8 + number] * 32, max_tokens=tokens, ignore_eos=True, **options)
        return Reply.join(updates).passes

    with ThreadPoolExecutor(streams) as pool:
        began = time.perf_counter()
        passes = max(pool.map(ask, range(streams)))
    return 1000 * (time.perf_counter() - began) / passes


def in_process(name: str, passes: int, pass_seconds: float) -> str:
    model, drafter, options = _WORKLOADS[name]
    bundle = prepare_bundle(_GOLDEN / model)
    draft_bundle = prepare_drafter(_GOLDEN / drafter, bundle, on_cpu=True) if drafter else None
    engine, timeline = instant_engine(bundle, pass_seconds, draft_bundle)
    cells, tokens = [], passes * (1 if name == "plain" else 1 + _RIGHT_DRAFTS)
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
    parser.add_argument("--passes", type=int, default=960, help="about so many for each answer")
    parser.add_argument("--pass-ms", type=float, default=3)
    parser.add_argument("--only", nargs="+", choices=[*_WORKLOADS, "triton"])
    arguments = parser.parse_args()
    passes, seconds = arguments.passes, arguments.pass_ms / 1000
    print(f"| Idle (and a step's time), median of {_RUNS} | 1 stream | 32 |\n|---|---|---|")
    for name in arguments.only or [*_WORKLOADS, "triton"]:
        is_served = name == "triton"
        print(through_triton(passes, seconds) if is_served else in_process(name, passes, seconds))


if __name__ == "__main__":
    main()
