"""The engine as callers see it."""

import atexit
import json
import threading
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, Self, cast

from remask.decoding.guessing import Lore, Odds
from remask.decoding.pairs import Pairs
from remask.decoding.strategies import start_decoder
from remask.engine.admission import Admission
from remask.engine.costs import Costs
from remask.engine.job import Job
from remask.engine.limits import Limits
from remask.engine.loop import Loop
from remask.engine.mailbox import Mailbox
from remask.engine.prefixes import PrefixStore
from remask.engine.rows import Rows
from remask.runtimes.base import NARROW, Runtime
from remask.tasks import Model, lay_canvas
from remask.text.codec import Codec
from remask_client import Reply, Request, Update
from remask_export import Bundle


class Engine:
    """A model in this process. Thread-safe: concurrent calls share passes."""

    def __init__(self, bundle: Bundle, limits: Limits, runtime: Runtime, costs: Costs) -> None:
        self.bundle, self.limits = bundle, limits
        self.codec = Codec(bundle.vocabulary(), bundle.architecture.vocab)
        self._model = Model(bundle, self.codec, limits.max_context)
        self._runtime_name = runtime.name
        extent = runtime.extent
        widest = extent.widest if self._model.sees_ahead else extent.positions
        self._slowest_step = extent.rows * costs.of(widest)
        self._lore = Lore(Pairs(bundle.pairs()), Odds())
        bytes_a_token = runtime.save(0, NARROW).nbytes // NARROW
        prefixes = PrefixStore(runtime, limits.prefix_cache_mb * 2**20, bytes_a_token)
        self._admission = Admission(costs, runtime.extent.rows, limits.max_wait)
        loop = Loop(runtime, costs, Rows(runtime, prefixes), self._admission)
        self._thread = threading.Thread(target=loop.run, name="remask-loop", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # the interpreter must not end in the middle of a pass

    @classmethod
    def load(cls, model: str | Path | None = None, **options: Any) -> Self:
        """Load a hub id, a folder or a bundle, exporting it if need be; or the default model.

        The options are `precision`, `runtime`, `device`, `revision`, `family`, `adapter` (a path,
        or False for none), and the fields of `Limits`.
        """
        from remask.engine.setup.selection import choose  # it runs engines of its own

        setup = choose(model, **options)
        engine = cls(setup.bundle, setup.limits, setup.runtime, Costs.measure(setup.runtime))
        engine.codec.warm_up()
        return engine

    def generate(self, prompt: Any = None, **options: Any) -> Reply:
        """The whole answer. The options are those of `remask_client.Request`."""
        job = self.submit(Request.of(prompt=prompt, **options), streamed=False)
        return Reply.join(filter(None, _follow(job)))

    def stream(self, prompt: Any = None, **options: Any) -> Generator[Update, None, None]:
        """Start now, and yield updates. Closing or dropping the generator cancels the request."""
        updates = _follow(self.submit(Request.of(prompt=prompt, **options)))
        next(updates)
        return cast("Generator[Update, None, None]", updates)

    def submit(
        self, request: Request, on_post: Callable[[], None] | None = None, streamed: bool = True
    ) -> Job:
        """Queue a request without waiting. The loop calls `on_post` when the job has mail."""
        canvas = lay_canvas(request, self._model)
        job = Job(canvas, *start_decoder(canvas, self.bundle, self._lore), Mailbox(on_post))
        job.is_streamed = streamed
        if canvas.finished:
            job.advance_to_end()
        else:
            self._admission.add(job)
        return job

    def describe(self) -> dict[str, Any]:
        """The model and its limits."""
        recipe, decoding = self.bundle.recipe, self.bundle.decoding
        source = Path(recipe.origin.model)
        return {
            "model": source.name if source.is_absolute() else recipe.origin.model,
            "revision": recipe.origin.revision,
            "family": self.bundle.family,
            "runtime": self._runtime_name,
            "precision": recipe.precision,
            "strategies": list(decoding.strategies),
            "max_context": self.limits.max_context,
            "max_output": self._model.longest_answer,
            "max_batch": self.limits.max_batch,
            "slowest_step": round(float(self._slowest_step), 3),
        }

    def load_now(self) -> dict[str, int]:
        """How many requests are `waiting`, and how many `running`."""
        return self._admission.load()

    def probe(self, on_post: Callable[[], None] | None = None) -> Mailbox:
        """The loop itself posts the description, between two steps, however full its queue."""
        mailbox = Mailbox(on_post)
        self._admission.add_probe(
            mailbox, Update(json.dumps(self.describe()), finish_reason="stop")
        )
        return mailbox

    def close(self) -> None:
        """Stop after the step in hand. Unfinished requests fail with `Unavailable`."""
        atexit.unregister(self.close)
        self._admission.close()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _follow(job: Job) -> Generator[Update | None, None, None]:
    try:
        yield None  # once past this, closing the generator runs the `finally`
        while True:
            for update in job.mailbox.take(wait=True):
                yield update
                if update.finish_reason:
                    return
    finally:
        job.cancel()
