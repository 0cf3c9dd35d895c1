"""Admits, cancels, fails and preempts at random, with real decoders and a pool of a few pages."""

from collections import Counter
from functools import cache
from itertools import accumulate, product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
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
from remask.engine.cache.manager import KVCache, most_pages, pages_for
from remask.engine.mailbox import Mailbox
from remask.engine.scheduler import Scheduler
from remask.engine.sequence import Sequence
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

# Tiny checkpoints whose caches have several groups, or only a window.
WINDOWED = {
    "windows": tiny.WINDOWED,
    "only windows": {"body": "Mistral", "sliding_window": 20},
}


class Ledger:
    """A runtime that notes, for each slot, the text that its keys and values were computed from."""

    def __init__(self, inner):
        self.inner, self.copies_fail = inner, False
        self.slots = np.zeros((inner.limits.pages, PAGE_SIZE), np.int64)
        inner.clear_pages(range(inner.limits.pages))

    def copy_page(self, source, target):
        if self.copies_fail:
            raise MemoryError
        self.slots[target] = self.slots[source]
        self.inner.copy_page(source, target)

    def clear_pages(self, pages):
        self.slots[pages] = 0
        self.inner.clear_pages(pages)

    def check_and_write(self, sequence, forward_pass):
        table, context, end = sequence.table, forward_pass.context, forward_pass.end
        windows = self.inner.layout.windows
        if table.grid is None:  # under full attention, nothing is shared
            marks = np.full(end, id(sequence))
        else:
            text, kind = [*sequence.tokens[:context], *forward_pass.ids], sequence.request.tenant
            chained = accumulate(text, lambda *pair: hash(pair), initial=hash((kind, table.grid)))
            marks = np.array(list(chained)[1:])
        for group, window in enumerate(windows):
            pages = np.array(table.pages[group :: len(windows)][: pages_for(end)])
            assert set(pages) <= set(table.held())
            slots = (pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()
            read = slice(max(context - window + 1, 0) if window else 0, context)
            assert np.array_equal(self.slots.flat[slots[read]], marks[read] ^ group)
            self.slots.flat[slots[context:end]] = marks[context:] ^ group


def machine_for(engine, seen, runs_ahead):
    bundle, slots = engine.bundle, engine.limits.max_context + 64
    windows = bundle.architecture.program.layout.windows
    pages = most_pages(windows, slots, widest_pass=64) + 2 * len(windows)
    limits = RuntimeLimits(pages, slots, sequences=4, token_budget=64, widest_pass=256)
    native, longest = NativeRuntime(bundle, limits, threads=1), engine.limits.max_context - 30
    alone = cache(lambda request: engine.generate(**dict(request)).token_ids)
    has_masks = bundle.masks or bundle.decoding.mask_id is not None
    strategies = [each for each in bundle.decoding.strategies if has_masks or each != "threshold"]
    stems = [tuple(8 + id_ % 240 for id_ in tiny.random_ids(longest, seed=n)) for n in range(3)]

    class Machine(RuleBasedStateMachine):
        @initialize(most_cached=st.sampled_from([pages, pages, 2, 0]))
        def start(self, most_cached):
            self.set_up(most_cached)

        def set_up(self, most_cached):
            self.ledger, self.strategies = Ledger(native), Strategies(bundle)
            self.cache = KVCache(self.ledger, windows, pages, most_cached)
            self.scheduler = Scheduler(self.cache, FIXED_LATENCY, limits, max_wait=float("inf"))
            self.submitted, self.harmed = [], set()

        @rule(
            stem=st.sampled_from(stems),
            length=st.sampled_from([1, 20, 32, 33, 64, 70, 130, longest]),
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
            holders = Counter(p for each in self.scheduler.running for p in each.table.held())
            for sequence, forward_pass, _ in batch:
                rows = forward_pass.context // PAGE_SIZE, pages_for(forward_pass.end)
                written = sequence.table.pages[rows[0] * len(windows) : rows[1] * len(windows)]
                assert all(holders[page] == 1 for page in written)
                self.ledger.check_and_write(sequence, forward_pass)
            passes = [each.forward_pass for each in batch]
            tables = [each.sequence.table.pages for each in batch]
            logits = native.run(ForwardBatch.of(passes, tables, len(windows)))
            results = native.sample(logits, [each.sampling for each in passes])
            if failing is not None:
                sequence = batch[failing % len(batch)].sequence
                results[failing % len(batch)] = InternalError("the pass failed")
                poison_page(native, sequence.table.held()[-1])
                self.harmed.add(sequence)
            self.scheduler.update(batch, results, 0)
            seen["shared"] += max(holders.values()) > 1
            self.each_page_is_in_one_state()

        @invariant()
        def each_page_is_in_one_state(self):
            pool, sequences = self.cache.pool, [sequence for sequence, _ in self.submitted]
            holders = Counter(page for each in sequences for page in each.table.held())
            assert pool.references == [holders[page] for page in range(pages)]
            cached = [*pool._evicted_first, *pool._evicted_last]
            assert sorted([*holders, *pool._free, *cached]) == list(range(pages))
            seen["freed"] += any(rows.start for each in sequences for rows in each.table.rows)
            held = {(each.tenant, page) for each in sequences for page in each.table.held()}
            assert pool.pages_in_use == Counter(tenant for tenant, _ in held)
            assert not any(page in pool.prefixes for page in pool._free)
            assert {s for s in sequences if s.table.pages} == set(self.scheduler.running)

        def teardown(self):
            if not hasattr(self, "scheduler"):
                return
            for _ in range(20_000):
                if self.scheduler.has_work:
                    self.step()
            assert self.cache.pool.num_available == pages
            seen["preemptions"] += self.scheduler.preemptions
            for sequence, request in self.submitted:
                assert sequence.ended
                try:
                    assert Reply.join(sequence.mailbox.follow()).token_ids == alone(request)
                except (Cancelled, InternalError) as error:
                    assert sequence in self.harmed
                    seen[error.code] += 1

        def meet_each_event(self):
            """A fixed run, so that what the test covers doesn't depend on hypothesis's draws."""
            self.set_up(most_cached=pages)
            options = {"max_tokens": 70, "strategy": strategies[0], "block_size": 4}
            options["ignore_eos"] = True
            self.submit(stem=stems[0], length=66, own=[], copies=3, options=options)
            self.steps(count=8, copies_fail=False)
            self.submit(stem=stems[1], length=20, own=[], copies=1, options=options)
            self.submitted[-1][0].cancel()
            self.harmed.add(self.submitted[-1][0])
            while runs_ahead and not seen["failed ahead"]:
                assert self.scheduler.has_work
                self.step(failing=0)
            self.preempt_one(0)
            while not any(each.ended for each in self.harmed - {self.submitted[-1][0]}):
                assert self.scheduler.has_work
                self.step(failing=1)
            self.teardown()

    class AheadMachine(Machine):
        """Between any two rules a step is queued on the device, with pages reserved for it."""

        def set_up(self, most_cached):
            self.runtime = ProbedRuntime(on_device)
            self.runtime.most_repeats = 3
            self.strategies = Strategies(bundle, trees=False, runs_ahead=True)
            self.cache = KVCache(on_device, windows, pages, most_cached)
            self.ledger = SimpleNamespace()
            self.scheduler = Scheduler(self.cache, FIXED_LATENCY, limits, max_wait=float("inf"))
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
            seen["repeats"] += self.runner.further_runs
            holders = Counter(p for each in running for p in each.table.held())
            seen["shared"] += max(holders.values(), default=0) > 1
            self.each_page_is_in_one_state()

    on_device = runs_ahead and TorchRuntime(bundle, limits, Device())
    return AheadMachine if runs_ahead else Machine


@pytest.mark.parametrize(
    ("family", "runs_ahead"),
    [
        *product(["causal", "sdar", "a2d-bd3lm", "fast-dllm-v2", "llada"], [False]),
        *product(["diffusion-gemma", *WINDOWED], [False]),
        *product(["dflash/target", "nemotron", "sdar", "llada", "windows"], [True]),
    ],
)
@pytest.mark.default_cases("causal-False", "sdar-False", "windows-False", "dflash/target-True")
def test_no_page_leaks_and_no_sequence_reads_anothers(
    probed, tiny_bundle, tmp_path, family, runs_ahead
):
    if family in WINDOWED:
        bundle = prepare_bundle(tiny.write_checkpoint(tmp_path, **WINDOWED[family]))
    else:
        bundle = tiny_bundle if family == "causal" else prepare_bundle(ROOT / family)
    has_windows = bool(bundle.architecture.windows)
    can_repeat = runs_ahead and bundle.decoding.mask_id is None
    context = 448 if has_windows or can_repeat else 160
    engine, _ = probed(bundle, max_context=context, prefix_cache_mb=0)
    machine = machine_for(engine, seen := Counter(), runs_ahead)

    machine().meet_each_event()
    assert seen["preemptions"] and seen[Cancelled.code] and seen[InternalError.code]
    assert bool(seen["shared"]) == (family != "llada")
    assert bool(seen["freed"]) == has_windows
    assert bool(seen["ahead"]) == runs_ahead

    run_state_machine_as_test(
        seed(12)(machine),
        settings=settings(
            max_examples=5 if runs_ahead else 8,
            stateful_step_count=20,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert bool(seen["repeats"]) == can_repeat
