"""Contestants that take turns, each in a process of its own, and Remask as one of them."""

import multiprocessing
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from remask import Engine
from remask.engine.kv_cache import pages_for
from remask.engine.latency import LatencyModel, dummy_pass
from remask.forward import ForwardBatch
from remask.loading.selection import choose
from remask_client import Reply, Request

STREAMS, CONTEXT = 8, 1024

_held: list[Any] = []  # in a contestant's process: the contestant


class Run(NamedTuple):
    answers: list[list[int]]
    first_token_seconds: float
    seconds: float

    @property
    def decoding_rate(self) -> float:
        """One stream's tokens a second, after its first."""
        return (len(self.answers[0]) - 1) / (self.seconds - self.first_token_seconds)

    @property
    def total_rate(self) -> float:
        """Of all streams, their prompts' time included."""
        return sum(map(len, self.answers)) / self.seconds


class Remask:
    def __init__(self, model: str | None, **options: Any) -> None:
        """It reuses no prefix, so that every prompt is computed whole."""
        setup = choose(model, max_context=CONTEXT, prefix_cache_mb=0, max_wait=3600, **options)
        self.runtime = setup.runtime
        latency = LatencyModel.measure(setup.runtime, setup.bundle.architecture)
        self.engine = Engine(setup.bundle, setup.limits, setup.runtime, latency)

    def generate(self, prompts: Sequence[list[int]], most: int, **options: Any) -> Run:
        began = time.perf_counter()
        streams = [self.engine.stream(each, max_tokens=most, **options) for each in prompts]
        opening = next(streams[0])
        first = time.perf_counter() - began
        replies = [Reply.join([opening, *streams[0]]), *map(Reply.join, streams[1:])]
        return Run([reply.token_ids for reply in replies], first, time.perf_counter() - began)

    def top_tokens(self, text: list[int], count: int) -> list[int]:
        step = dummy_pass(0, len(text), Request(prompt=[0]))
        step.ids, step.logit_indices = text, range(len(text) - count, len(text))
        batch = ForwardBatch.of([step], [range(pages_for(len(text)))])
        return self.runtime.run(batch).argmax(1).tolist()


class Apart(ProcessPoolExecutor):
    def __init__(self, make: Callable[[], Any]) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _hold, (make,))

    def ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        return self.submit(_call, method, arguments, options).result()

    def peak_bytes(self) -> int:
        return self.submit(_peak_bytes).result()


def _hold(make: Callable[[], Any]) -> None:
    _held.append(make())


def _call(method: str, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    return getattr(_held[0], method)(*arguments, **options)


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
