"""The engine as callers see it."""

from collections.abc import Generator
from pathlib import Path
from typing import Any, Self, cast

from remask.engine.core import EngineCore
from remask.engine.draft_model import DraftSetup
from remask.engine.latency import LatencyModel
from remask.engine.sequence import Sequence
from remask.loading.selection import choose
from remask.tasks import prompt_ids
from remask.text.tokenizer import Tokenizer
from remask_client import Reply, Request, Update
from remask_client.values import read_ids


class Engine(EngineCore):
    """A model in this process. Thread-safe: concurrent calls share passes."""

    @classmethod
    def load(cls, model: str | Path | None = None, **options: Any) -> Self:
        """Load a hub id, a folder or a bundle, exporting it if need be; or the default model.

        The options are `precision`, `runtime`, `device`, `revision`, `family`, `adapter` (a path,
        or False for none), `drafter` (a hub id, a folder, or False), and the fields of `Limits`.
        """
        setup = choose(model, **options)
        latency = LatencyModel.measure(setup.runtime, setup.bundle.architecture)
        drafter = None
        if setup.drafter:
            runtime = setup.draft_runtime
            own_latency = LatencyModel.measure(runtime, setup.drafter.architecture)
            drafter = DraftSetup(setup.drafter, runtime, own_latency)
        engine = cls(setup.bundle, setup.limits, setup.runtime, latency, drafter)
        engine.tokenizer.warm_up()
        return engine

    @property
    def codec(self) -> Tokenizer:
        """The name that `tokenizer` was released under."""
        return self.tokenizer

    def generate(self, prompt: Any = None, **options: Any) -> Reply:
        """The whole answer. The options are those of `remask_client.Request`."""
        sequence = self.submit(Request.of(prompt=prompt, **options), streamed=False)
        return Reply.join(filter(None, _follow(sequence)))

    def tokenize(self, prompt: Any = None, **options: Any) -> list[int]:
        """The ids that the model would get for this request, also if they exceed the context."""
        return prompt_ids(Request.of(prompt=prompt, **options), self._model)

    def detokenize(self, ids: list[int]) -> str:
        """With special tokens spelled out."""
        return self.tokenizer.spell(read_ids("tokens", ids))

    def stream(self, prompt: Any = None, **options: Any) -> Generator[Update, None, None]:
        """Start now, and yield updates. Closing or dropping the generator cancels the request."""
        updates = _follow(self.submit(Request.of(prompt=prompt, **options)))
        next(updates)
        return cast("Generator[Update, None, None]", updates)


def _follow(sequence: Sequence) -> Generator[Update | None, None, None]:
    try:
        yield None  # once past this, closing the generator runs the `finally`
        yield from sequence.mailbox.follow()
    finally:
        sequence.cancel()
