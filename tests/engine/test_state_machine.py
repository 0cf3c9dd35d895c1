"""Admits, cancels, fails and preempts at random, with real decoders and a pool of a few pages."""

from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from remask.decoding.strategies import Strategies
from remask.engine import Mailbox, Sequence
from remask.engine.cache.manager import KVCache
from remask.engine.scheduler import Scheduler
from remask.engine.step_runner import StepRunner
from remask.forward import ForwardBatch
from remask.loading.models import prepare_bundle
from remask.program.caches import PAGE_SIZE
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.native.runtime import NativeRuntime
from remask.tasks import prepare
from remask_client import Cancelled, InternalError, Reply, Request
from tests import tiny
from tests.goldens import ROOT
from tests.probe import FIXED_LATENCY, ProbedRuntime, poison_page

CONTEXT, PAGES = 160, 9
LIMITS = RuntimeLimits(PAGES, CONTEXT + 64, sequences=4, token_budget=64, widest_pass=256)


class Ledger:
    """A runtime that notes, for each slot, the text that its keys and values were computed from."""

    def __init__(self, inner):
        self.inner, self.copies_fail = inner, False
        self.slots = np.zeros((PAGES, PAGE_SIZE), np.int64)
        inner.clear_pages(range(PAGES))

    def copy_page(self, source, target):
        if self.copies_fail:
            raise MemoryError
        self.slots[target] = self.slots[source]
        self.inner.copy_page(source, target)

    def clear_pages(self, pages):
        self.slots[pages] = 0
        self.inner.clear_pages(pages)

    def check_and_write(self, sequence, forward_pass):
        pages, context = sequence.table.pages, forward_pass.context
        if sequence.table.grid is None:  # under full attention, nothing is shared
            marks = [id(sequence)] * forward_pass.end
        else:
            text = [*sequence.tokens[:context], *forward_pass.ids]
            kind = sequence.request.tenant, sequence.table.grid
            marks = [hash((kind, *text[: n + 1])) for n in range(len(text))]
        assert self.slots[pages].ravel()[:context].tolist() == marks[:context]
        for slot in range(context, forward_pass.end):
            self.slots[pages[slot // PAGE_SIZE], slot % PAGE_SIZE] = marks[slot]


def machine_for(engine, seen, runs_ahead):
    bundle, native = engine.bundle, NativeRuntime(engine.bundle, LIMITS, threads=1)
    alone = cache(lambda request: engine.generate(**dict(request)).token_ids)
    has_masks = bundle.masks or bundle.decoding.mask_id is not None
    strategies = [each for each in bundle.decoding.strategies if has_masks or each != "threshold"]
    stems = [tuple(8 + id_ % 240 for id_ in tiny.random_ids(130, seed=n)) for n in range(3)]

    class Machine(RuleBasedStateMachine):
        @initialize(most_cached=st.sampled_from([PAGES, PAGES, 2, 0]))
        def start(self, most_cached):
            self.set_up(most_cached)

        def set_up(self, most_cached):
            self.ledger, self.strategies = Ledger(native), Strategies(bundle)
            self.cache = KVCache(self.ledger, PAGES, most_cached)
            self.scheduler = Scheduler(self.cache, FIXED_LATENCY, LIMITS, max_wait=float("inf"))
            self.submitted, self.harmed = [], set()

        @rule(
            stem=st.sampled_from(stems),
            length=st.sampled_from([1, 20, 32, 33, 64, 70, 130]),
            own=st.lists(st.integers(8, 10), max_size=2),
            copies=st.integers(1, 3),
            options=st.fixed_dictionaries(
                {
                    "max_tokens": st.sampled_from([1, 9, 70]),
                    "strategy": st.sampled_from(strategies),
                    "block_size": st.sampled_from([4, 24]),
                    "user": st.sampled_from([None, "a", "b"]),
                    "priority": st.sampled_from([0, 0, -1]),
                }
            ),
        )
        def submit(self, stem, length, own, copies, options):
            for copy in range(copies):
                given = {"prompt": (*stem[:length], *own), "temperature": 0.7, "seed": copy}
                given["tenant"] = "other" if copy == 1 else None
                request = Request.of(**given, **options)
                prepared, bytes_of = prepare(request, engine._model), engine.tokenizer.bytes_of
                sequence = Sequence(request, prepared, self.strategies, bytes_of, Mailbox(), False)
                sequence.advance(None)
                self.scheduler.add(sequence)
                self.submitted.append((sequence, (*given.items(), *options.items())))

        @rule(count=st.sampled_from([1, 2, 12]), copies_fail=st.sampled_from([False] * 3 + [True]))
        def steps(self, count, copies_fail):
            self.ledger.copies_fail = copies_fail
            for _ in range(count):
                self.step()

        @precondition(lambda self: self.scheduler.has_work)
        @rule(pick=st.integers(0, 99))
        def cancel(self, pick):
            sequences = self.scheduler.sequences()
            self.harmed.add(sequence := sequences[pick % len(sequences)])
            sequence.cancel()

        @precondition(lambda self: self.scheduler.running)
        @rule(pick=st.integers(0, 99))
        def preempt(self, pick):
            self.preempt_one(pick)

        def preempt_one(self, pick):
            running = self.scheduler.running
            self.scheduler._preempt(running[pick % len(running)], 0)

        @rule(pick=st.integers(0, 99))
        def fail_a_pass(self, pick):
            self.step(failing=pick)

        def step(self, failing=None):
            if not (batch := self.scheduler.schedule(0)):
                assert not self.scheduler.has_work
                return
            holders = Counter(p for each in self.scheduler.running for p in each.table.pages)
            for sequence, forward_pass, _ in batch:
                written = sequence.table.pages[forward_pass.context // PAGE_SIZE :]
                assert all(holders[page] == 1 for page in written)
                self.ledger.check_and_write(sequence, forward_pass)
            passes = [each.forward_pass for each in batch]
            logits = native.run(ForwardBatch.of(passes, [s.table.pages for s, _, _ in batch]))
            results = native.sample(logits, [each.sampling for each in passes])
            if failing is not None:
                sequence = batch[failing % len(batch)].sequence
                results[failing % len(batch)] = InternalError("the pass failed")
                poison_page(native, sequence.table.pages[-1])
                self.harmed.add(sequence)
            self.scheduler.update(batch, results, 0)
            seen["shared"] += max(holders.values()) > 1
            self.each_page_is_in_one_state()

        @invariant()
        def each_page_is_in_one_state(self):
            cache, sequences = self.cache, [sequence for sequence, _ in self.submitted]
            holders = Counter(page for each in sequences for page in each.table.pages)
            assert cache._references == [holders[page] for page in range(PAGES)]
            assert sorted([*holders, *cache._free, *cache._cached]) == list(range(PAGES))
            held = {(each.tenant, page) for each in sequences for page in each.table.pages}
            assert cache.pages_in_use == Counter(tenant for tenant, _ in held)
            assert not any(page in cache._prefixes for page in cache._free)
            assert {s for s in sequences if s.table.pages} == set(self.scheduler.running)

        def teardown(self):
            if not hasattr(self, "scheduler"):
                return
            for _ in range(20_000):
                if self.scheduler.has_work:
                    self.step()
            assert self.cache.num_available == PAGES
            seen["preemptions"] += self.scheduler.preemptions
            for sequence, request in self.submitted:
                assert sequence.ended
                try:
                    assert Reply.join(sequence.mailbox.follow()).token_ids == alone(request)
                except (Cancelled, InternalError) as error:
                    assert sequence in self.harmed
                    seen[error.code] += 1

    class AheadMachine(Machine):
        """Between any two rules a step is queued on the device, with pages reserved for it."""

        def set_up(self, most_cached):
            self.runtime = ProbedRuntime(on_device)
            self.strategies = Strategies(bundle, trees=False, runs_ahead=True)
            self.cache, self.ledger = KVCache(on_device, PAGES, most_cached), SimpleNamespace()
            self.scheduler = Scheduler(self.cache, FIXED_LATENCY, LIMITS, max_wait=float("inf"))
            self.runner = StepRunner(self.runtime, self.scheduler, FIXED_LATENCY)
            self.submitted, self.harmed = [], set()

        def preempt_one(self, pick):
            """The scheduler itself preempts only while nothing is queued."""
            if not self.runner._ahead:
                super().preempt_one(pick)

        def step(self, failing=None):
            running = self.scheduler.running
            victim = running[failing % len(running)] if running and failing is not None else None

            def before_pass(batch):
                carries = [each.carry for each in batch.samplings if each.carry]
                seen["ahead"] += any(each.is_ahead for each in carries)
                if (
                    victim
                    and failing % 2
                    and any(each is victim.next_pass.sampling for each in batch.samplings)
                ):
                    self.harmed.add(victim)
                    raise MemoryError
                if victim and any(each.is_ahead for each in carries):
                    seen["failed ahead"] += 1
                    raise MemoryError

            self.runtime.before_pass = before_pass
            self.runner.step()
            holders = Counter(p for each in running for p in each.table.pages)
            seen["shared"] += max(holders.values(), default=0) > 1
            self.each_page_is_in_one_state()

    on_device = runs_ahead and TorchRuntime(bundle, LIMITS, Device())
    return AheadMachine if runs_ahead else Machine


@pytest.mark.parametrize(
    ("family", "runs_ahead"),
    [
        *((family, False) for family in ("causal", "sdar", "a2d-bd3lm", "fast-dllm-v2", "llada")),
        *((family, True) for family in ("dflash/target", "nemotron", "sdar", "llada")),
    ],
)
@pytest.mark.default_cases("causal-False", "sdar-False", "dflash/target-True")
def test_no_page_leaks_and_no_sequence_reads_anothers(probed, tiny_bundle, family, runs_ahead):
    bundle = tiny_bundle if family == "causal" else prepare_bundle(ROOT / family)
    engine, _ = probed(bundle, max_context=CONTEXT, prefix_cache_mb=0)
    seen = Counter()
    run_state_machine_as_test(
        seed(12)(machine_for(engine, seen, runs_ahead)),
        settings=settings(
            max_examples=8 if runs_ahead else 15,
            stateful_step_count=30,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert seen["preemptions"] and seen[Cancelled.code] and seen[InternalError.code]
    assert bool(seen["shared"]) == (family != "llada")
    assert bool(seen["ahead"] and seen["failed ahead"]) == runs_ahead
