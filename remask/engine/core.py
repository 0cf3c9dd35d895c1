"""The loop that owns the model: schedule a batch, run it, and give the results to the decoders."""

import atexit
import json
import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from remask.bundle.bundle import TOWER_FILE, Bundle
from remask.decoding.strategies import Strategies, draft_grid
from remask.engine.cache.manager import KVCache
from remask.engine.cache.states import StatePool
from remask.engine.draft_model import DraftModel, DraftSetup
from remask.engine.draft_pages import DraftPages, OwnPages, TargetPages
from remask.engine.draft_payoff import DraftPayoff
from remask.engine.latency import LatencyModel, Workload
from remask.engine.limits import Limits, cache_tokens
from remask.engine.mailbox import Mailbox
from remask.engine.scheduler import Scheduler
from remask.engine.sequence import Sequence, too_late
from remask.engine.step_runner import StepRunner
from remask.forward import MAX_DRAFT_WIDTH
from remask.images.encoder import ImageEncoder
from remask.images.placement import PromptImages
from remask.models.families import DFLASH
from remask.program.caches import PAGE_SIZE
from remask.runtimes.base import DeviceFault, Runtime
from remask.tasks import PromptBuilder, prepare
from remask.tasks.images import ChatImages
from remask.text.tokenizer import Tokenizer
from remask_client import Cancelled, InternalError, InvalidRequest, Request, Unavailable, Update

log = logging.getLogger(__name__)


class EngineCore:
    """Any thread may call its methods. The loop runs in its own thread, and waits on no client."""

    def __init__(
        self,
        bundle: Bundle,
        limits: Limits,
        runtime: Runtime,
        costs: LatencyModel,
        drafter: DraftSetup | None = None,
    ) -> None:
        self.bundle, self.limits = bundle, limits
        self.tokenizer = Tokenizer(bundle.vocabulary(), bundle.architecture.vocab)
        self._runtime, self._latency, self._drafter = runtime, costs, drafter
        self._strategies = Strategies(
            bundle,
            drafter.bundle if drafter else None,
            trees=not limits.batch_invariant,
            max_context=limits.max_context,
            runs_ahead=runtime.runs_ahead,
        )
        advice = limits.context_advice(bundle)
        self._model = PromptBuilder(bundle, self.tokenizer, limits.max_context, advice)
        self._encoder = None
        if vision := bundle.vision:
            hosts = [each.lower() for each in limits.allowed_media_domains or ()]
            self._model.images = ChatImages(vision, self.tokenizer, hosts)
            self._encoder = ImageEncoder(bundle.path / TOWER_FILE, vision)
        budget = limits.max_num_batched_tokens or runtime.limits.token_budget
        self._step_limits = runtime.limits._replace(token_budget=budget)
        self._slowest_step = self._predict_slowest_step()
        self._cache = self._open_cache(runtime)
        self._draft_model = self._open_draft_model(drafter) if drafter else None
        self._scheduler = Scheduler(
            self._cache,
            costs,
            self._step_limits,
            limits.max_wait,
            self._draft_model,
            limits.scheduling_policy,
        )
        self._runner = StepRunner(runtime, self._scheduler, costs, self._draft_model)
        self._arrivals = threading.Condition()
        self._probes: list[Mailbox] = []
        self._is_closed = False
        self.fault: str | None = None  # why the engine closed itself
        self._thread = threading.Thread(target=self._loop, name="remask-loop", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # the interpreter must not end in the middle of a pass

    def submit(
        self,
        request: Request,
        on_post: Callable[[], None] | None = None,
        streamed: bool = True,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> Sequence:
        """Queue a request. `on_post` is called whenever its mailbox gets mail.

        It waits only for its images to be encoded, and gives that up once it `is_cancelled`.
        """
        lora, prepared = self._number_of(request.lora), prepare(request, self._model)
        deadline, images = time.monotonic() + (request.timeout or math.inf), None

        def check() -> None:
            self._check_open()
            if is_cancelled():
                raise Cancelled("the request was cancelled")
            if time.monotonic() > deadline:
                raise too_late(request)

        if prepared.pictures and self._encoder and self.bundle.vision:
            embeddings = self._encoder.encode(prepared.pictures, request.cache_scope, check)
            images = PromptImages(
                self.bundle.vision, prepared.prompt, prepared.pictures, embeddings
            )
        given = self._strategies, self.tokenizer.bytes_of, Mailbox(on_post), streamed
        sequence = Sequence(request, prepared, *given, lora, images, deadline)
        sequence.advance(None)
        if sequence.ended or sequence.state.finish_reason:  # the model has nothing to write
            sequence.report()
            sequence.close()
            return sequence
        with self._arrivals:
            self._check_open()
            self._scheduler.add(sequence)
            self._arrivals.notify()
        return sequence

    def probe(self, on_post: Callable[[], None] | None = None) -> Mailbox:
        """A health check: the loop posts `describe()` between two steps, even with a full queue."""
        with self._arrivals:
            self._check_open()
            self._probes.append(mailbox := Mailbox(on_post))
            self._arrivals.notify()
        return mailbox

    def describe(self) -> dict[str, Any]:
        """The model and its limits."""
        recipe = self.bundle.recipe
        return {
            "model": _name_of(self.bundle),
            "revision": recipe.origin.revision,
            "family": self.bundle.family,
            "runtime": self._runtime.name,
            "kernels": self._runtime.kernels,
            "precision": recipe.precision,
            "drafter": _name_of(self._drafter.bundle) if self._drafter else None,
            "input_modalities": ["text", "image"] if self.bundle.vision else ["text"],
            "thinks": bool(self.tokenizer.think_ids),
            "loras": list(self.bundle.loras),
            "tensor_parallel_size": self.limits.tensor_parallel_size,
            "strategies": self._strategies.names,
            "unused_options": {
                strategy: self._strategies.unused_options(strategy, bool(self.tokenizer.think_ids))
                for strategy in self._strategies.names
            },
            "max_context": self.limits.max_context,
            "max_output": self._model.longest_answer,
            "max_batch": self.limits.max_batch,
            "kv_cache_tokens": cache_tokens(self.bundle, self._runtime),
            "slowest_step": round(self._slowest_step, 3),
        }

    def load_now(self) -> dict[str, int]:
        """How many requests are `waiting`, and how many `running`."""
        return self._scheduler.load()

    def stats(self) -> dict[str, int]:
        """`load_now`, the KV cache's pages by their state, and totals since the start."""
        pool, scheduler = self._cache.pool, self._scheduler
        return self.load_now() | {
            "kv_cache_pages": pool.size,
            "kv_cache_pages_used": pool.size - pool.num_available,
            "kv_cache_pages_cached": pool.num_cached,
            "prefix_cache_queries": scheduler.prefix_queries,
            "prefix_cache_hits": scheduler.prefix_hits,
            "preemptions": scheduler.preemptions,
            "steps": scheduler.steps + self._runner.further_runs,
            "images_encoded": self._encoder.encoded if self._encoder else 0,
            "drafter_stops": self._draft_model.payoff.stops if self._draft_model else 0,
            **self._strategies.counts.stats(),
        }

    def close(self) -> None:
        """Stop after the current step. Unfinished requests fail with `Unavailable`."""
        atexit.unregister(self.close)
        with self._arrivals:
            self._is_closed = True
            self._arrivals.notify()
        self._thread.join()
        if self._encoder:
            self._encoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _loop(self) -> None:
        try:
            while self._wait_for_work():
                try:
                    self._runner.step()
                except DeviceFault as error:
                    log.exception("The device failed, and only a new process can use it again")
                    self.fault = f"{error}, so the model has to restart"
                    break
                except Exception as error:  # a scheduler bug, which no single request caused
                    log.exception("A step failed")
                    for sequence in self._scheduler.running or self._scheduler.sequences():
                        sequence.fail(InternalError(f"the step failed with {type(error).__name__}"))
        finally:
            with self._arrivals:
                self._is_closed = True
            for sequence in self._scheduler.sequences():
                sequence.fail(
                    Unavailable(self.fault or "the engine was closed before the answer ended")
                )
            for mailbox in self._probes:
                mailbox.post(Unavailable(self.fault or "the engine is closed"))

    def _wait_for_work(self) -> bool:
        """Answer the probes meanwhile. False once the engine is closed."""
        while not self._is_closed:
            if self._probes:
                description = Update(json.dumps(self.describe()), finish_reason="stop")
                while self._probes:
                    self._probes.pop(0).post(description)
            if self._scheduler.has_work:
                return True
            self._runner.reporter.flush()
            with self._arrivals:
                self._arrivals.wait_for(
                    lambda: self._is_closed or self._probes or self._scheduler.has_work
                )
        return False

    def _open_cache(self, runtime: Runtime) -> KVCache:
        most_cached = self.limits.most_cached_pages(self.bundle)
        layout, sizes = runtime.layout, runtime.limits
        states = layout.state and StatePool(sizes.states, sizes.snapshots if most_cached else 0)
        return KVCache(runtime, layout.windows, sizes.pages, most_cached, states)

    def _open_draft_model(self, setup: DraftSetup) -> DraftModel:
        bundle, runtime, _ = setup
        pages: DraftPages = TargetPages(self._cache)
        grid = draft_grid(bundle)
        if bundle.family != DFLASH:
            longest = min(bundle.architecture.max_positions, runtime.limits.slots - MAX_DRAFT_WIDTH)
            pages = OwnPages(self._open_cache(runtime), grid, longest)
        payoff = DraftPayoff(_name_of(bundle), self._latency)
        self._strategies.counts.on_drafter = payoff.credit
        return DraftModel(setup, pages, grid, self._latency, payoff)

    def _number_of(self, lora: str | None) -> int:
        names = ["", *self.bundle.loras]
        if (lora or "") not in names:
            choices = f"use {', '.join(names[1:])}" if names[1:] else "see --lora-modules"
            raise InvalidRequest(f"there is no LoRA {lora!a:.80}: {choices}", "lora")
        return names.index(lora or "")

    def _check_open(self) -> None:
        if self._is_closed:
            raise Unavailable(self.fault or "the engine is closed")

    def _predict_slowest_step(self) -> float:
        limits = self._step_limits
        widest = limits.widest_pass if self._model.has_full_attention else limits.token_budget
        context = min(limits.pages * PAGE_SIZE, limits.sequences * limits.slots)
        return self._latency.predict(Workload(widest, context, widest * limits.slots))


def _name_of(bundle: Bundle) -> str:
    source = Path(bundle.recipe.origin.model)
    return source.name if source.is_absolute() else bundle.recipe.origin.model
