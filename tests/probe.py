"""An engine whose passes a test can see, hold up and spoil."""

import threading
from contextlib import contextmanager

from remask import Engine
from remask.engine.draft_model import DraftSetup
from remask.engine.latency import LatencyModel
from remask.engine.limits import MB, Limits, page_bytes
from remask.loading.choices import Choice
from remask.loading.setup import Setup
from remask.models.families import CAUSAL
from remask.runtimes.native.runtime import NativeRuntime
from tests import tiny
from tests.passes import LIMITS

# Wide passes are nearly free, so drafts are as long as they can be.
FIXED_LATENCY = LatencyModel({1: 0.020, 32: 0.040})
DRAFTER_LATENCY = LatencyModel({1: 0.001, 32: 0.002})


class ProbedRuntime:
    def __init__(self, inner):
        self.inner, self.batches = inner, []
        self.may_run = threading.Event()
        self.may_run.set()
        self.before_pass = lambda batch: None

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def run(self, batch):
        assert self.may_run.wait(60)
        self.batches.append(batch)
        self.before_pass(batch)
        return self.inner.run(batch)


def native_runtime(bundle, threads=3):
    return NativeRuntime(bundle, LIMITS, threads)


def poison_page(native, page):
    native._cache[page] = float("nan")


def megabytes_of(bundle, pages):
    return pages * page_bytes(bundle.architecture, bundle.recipe.precision) / MB


def probed_engine(bundle, runtime="native", pages=None, drafter=None, **limits):
    """On the default runtime unless another is named. `pages` sizes the KV cache."""
    if pages:
        limits["kv_cache_mb"] = megabytes_of(bundle, pages)
    plan = Limits.plan(bundle, threads=1, **limits)
    setup = Setup(Choice(runtime, "fp32", None), bundle, plan, drafter=drafter)
    probed = ProbedRuntime(setup.runtime)
    probed.of_drafter = drafter and ProbedRuntime(setup.draft_runtime)
    drafting = drafter and DraftSetup(drafter, probed.of_drafter, DRAFTER_LATENCY)
    return Engine(bundle, plan, probed, FIXED_LATENCY, drafting), probed


def start_together(engine, requests):
    """Streams of requests that are all queued before the scheduler sees any."""
    with held(engine):
        return [engine.stream(**request) for request in requests]


@contextmanager
def held(engine):
    """Keeps the loop between two steps, where it answers a probe."""
    is_held, may_go_on = threading.Event(), threading.Event()
    engine.probe(lambda: (is_held.set(), may_go_on.wait(60)))
    assert is_held.wait(60)
    try:
        yield
    finally:
        may_go_on.set()


def most_sequences(runtime):
    """In any one batch so far."""
    return max(len(batch.lengths) for batch in runtime.batches)


def random_request(chance, context):
    shared = tiny.random_ids(chance.randrange(60), seed=chance.randrange(2))
    own = tiny.random_ids(chance.randint(1, context - 61), seed=chance.randrange(1000))
    return {
        "prompt": shared + own,
        "max_tokens": chance.randint(1, 80),
        "strategy": chance.choice(CAUSAL.decoding.strategies),
        "threshold": 0.02,
        "temperature": chance.choice([0, 0.4]),
        "repetition_penalty": chance.choice([1, 0.5]),
        "width": chance.choice([None, None, 32]),
        "seed": chance.randrange(100),
        "diffusing": chance.random() < 0.2,
    }
