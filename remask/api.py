"""The engine as callers see it."""

from collections import abc
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, cast, overload

from remask.config import EngineConfig
from remask.engine.core import EngineCore
from remask.engine.draft_model import DraftSetup
from remask.engine.latency import LatencyModel
from remask.engine.sequence import Sequence
from remask.loading.selection import set_up
from remask.loading.setup import Setup
from remask.tasks import prompt_ids
from remask_client import InvalidRequest, Reply, Request, Update
from remask_client.chat import Message
from remask_client.typed_options import Options
from remask_client.values import read_ids

Prompt = str | abc.Sequence[int]
Chat = abc.Sequence[Message]
P = ParamSpec("P")
R = TypeVar("R")


def _with_parameters_of(
    source: Callable[P, object],
) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """Give a method the parameters of `source`, as editors and type checkers see it."""
    return lambda method: method


class Engine(EngineCore):
    """A model in this process. Thread-safe: concurrent calls share passes."""

    @classmethod
    @_with_parameters_of(EngineConfig)
    def load(cls, model: str | Path | None = None, **keywords: Any) -> "Engine":
        """Load a hub id, a folder or a bundle, exporting it if need be; or the default model.

        The keywords are the fields of `EngineConfig`, which are also the flags of `remask serve`.
        """
        return cls.from_config(EngineConfig(model, **keywords))

    @classmethod
    def from_config(cls, config: EngineConfig) -> Self:
        return cls.from_setup(set_up(config))

    @classmethod
    def from_setup(cls, setup: Setup) -> Self:
        latency = LatencyModel.measure(setup.runtime, setup.bundle.architecture)
        drafter = None
        if setup.drafter:
            runtime = setup.draft_runtime
            own_latency = LatencyModel.measure(runtime, setup.drafter.architecture)
            drafter = DraftSetup(setup.drafter, runtime, own_latency)
        engine = cls(setup.bundle, setup.limits, setup.runtime, latency, drafter)
        engine.tokenizer.warm_up()
        return engine

    def close(self) -> None:
        super().close()
        if self.limits.tensor_parallel_size > 1:
            cast("Any", self._runtime).group.close()

    @overload
    def generate(
        self,
        prompt: Prompt | None = None,
        *,
        messages: Chat | None = None,
        **options: Unpack[Options],
    ) -> Reply: ...

    @overload
    def generate(
        self,
        prompt: list[str] | list[list[int]] | None = None,
        *,
        messages: list[list[Message]] | None = None,
        **options: Unpack[Options],
    ) -> list[Reply]: ...

    def generate(self, prompt: Any = None, *, messages: Any = None, **options: Any) -> Any:
        """The whole answer. A list of prompts or chats gives a list of answers, in its order."""
        inputs = {"prompt": prompt, "messages": messages}
        name = "prompt" if messages is None else "messages"
        many = inputs[name]
        kinds = (str, list, tuple) if name == "prompt" else (list, tuple)
        if not (isinstance(many, list | tuple) and many and isinstance(many[0], kinds)):
            return self._answer(Request.of(**inputs, **options))
        requests = [Request.of(**inputs | {name: each}, **options) for each in many]
        # Only as many as can run are submitted, so that a long list never meets `max_wait`.
        with ThreadPoolExecutor(self.limits.max_batch) as pool:
            return list(pool.map(self._answer, requests))

    def tokenize(
        self,
        prompt: Prompt | None = None,
        *,
        messages: Chat | None = None,
        **options: Unpack[Options],
    ) -> list[int]:
        """The ids that the model would get for this request, also if they exceed the context."""
        return prompt_ids(Request.of(prompt=prompt, messages=messages, **options), self._model)

    def tokenize_bare(self, text: str) -> list[int]:
        """Tokenize text with no chat template, and add no special token."""
        self._model.refuse_uncountable(text)
        return self.tokenizer.encode_suffix(text)

    def detokenize(self, ids: list[int]) -> str:
        """Turn ids into text, with special tokens spelled out."""
        if isinstance(ids, abc.Sized) and len(ids) > (most := self._model.most_counted):
            raise InvalidRequest(f"tokens has {len(ids)} ids, and the limit is {most}")
        return self.tokenizer.spell(read_ids("tokens", ids))

    def stream(
        self,
        prompt: Prompt | None = None,
        *,
        messages: Chat | None = None,
        **options: Unpack[Options],
    ) -> Generator[Update, None, None]:
        """Start now, and yield updates. Closing or dropping the generator cancels the request."""
        updates = _follow(self.submit(Request.of(prompt=prompt, messages=messages, **options)))
        next(updates)
        return cast("Generator[Update, None, None]", updates)

    def _answer(self, request: Request) -> Reply:
        return Reply.join(filter(None, _follow(self.submit(request, streamed=False))))


def _follow(sequence: Sequence) -> Generator[Update | None, None, None]:
    try:
        yield None  # once past this, closing the generator runs the `finally`
        yield from sequence.mailbox.follow()
    finally:
        sequence.cancel()
