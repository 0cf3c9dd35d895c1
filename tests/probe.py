"""An engine whose passes a test can see, hold up and spoil."""

import threading

from remask import Engine
from remask.engine import Limits
from remask.engine.costs import Costs
from remask.runtimes.base import Extent
from remask.runtimes.onnx_cpu import OnnxCpuRuntime

# Wide passes are nearly free, so batches and guesses are as wide as they can be.
FIXED_COSTS = Costs({1: 0.020, 32: 0.040}, 256)


class ProbedRuntime(OnnxCpuRuntime):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.batches = []
        self.may_run = threading.Event()
        self.may_run.set()
        self.before_pass = lambda batch: None

    def run(self, batch):
        assert self.may_run.wait(60)
        self.batches.append(batch)
        self.before_pass(batch)
        return super().run(batch)


def cpu_runtime(bundle, rows):
    return OnnxCpuRuntime(bundle, Extent(rows, 128, 256, 128), threads=1)


def probed_engine(bundle, **limits):
    plan = Limits.plan(bundle, threads=1, **limits)
    runtime = ProbedRuntime(bundle, plan.extent(bundle, 256), plan.threads)
    return Engine(bundle, plan, runtime, FIXED_COSTS), runtime


def start_together(engine, runtime, requests):
    """Streams of requests that are all queued before any pass has run."""
    runtime.may_run.clear()
    streams = [engine.stream(**request) for request in requests]
    runtime.may_run.set()
    return streams
