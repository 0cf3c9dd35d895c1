"""The model ids that a gateway answers to."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any

from remask.gateway.errors import ApiError
from remask.gateway.routing.backends import Backend, Wrapper
from remask_client import Request, Update

# These stand for the first model, so that a program needs nothing changed but its base URL.
_ALIASES = re.compile(
    r"remask|(inception/)?mercury(-(\d[\d.]*|small|coder|coder-small|edit|edit-\d+))?"
    r"|(chat)?gpt-\d.*|o\d(-.*)?|claude-.*"
)
_SAMPLING = ["temperature", "top_p", "top_k", "stop", "seed", "logprobs"]
_SAMPLING += ["presence_penalty", "frequency_penalty", "repetition_penalty"]
_FEATURES = ["tools", "json_mode", "structured_outputs"]
_ENDPOINTS = [f"{name}.completions" for name in ("chat", "fim", "edit", "apply")]


class _WithLora(Wrapper):
    def __init__(self, backend: Backend, name: str, parent: str) -> None:
        super().__init__(backend)
        self._name, self.parent = name, parent

    def call(self, request: Request, stream: bool) -> AsyncGenerator[Update, None]:
        return self._backend.call(replace(request, lora=self._name), stream)


class Catalogue:
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self.backends = dict(backends)
        self._created = int(time.time())
        self._facts: dict[Backend, dict[str, Any]] = {}  # of those that have described themselves

    async def learn_of(self, body: Any) -> None:
        """If a body's model may be a LoRA that is not yet known, ask the backends for theirs."""
        model = body.get("model") if isinstance(body, dict) else None
        if not isinstance(model, str) or not model or model in self.backends or model in self.loras:
            return
        is_alias = _ALIASES.fullmatch(model)
        asked = (each for each in self.distinct() if not (is_alias and each in self._facts))
        await asyncio.gather(*map(self._describe, asked), return_exceptions=True)

    async def reads_images(self, model: str | None) -> bool:
        _, backend = self.find(model)
        backend = self.backends[backend.parent] if isinstance(backend, _WithLora) else backend
        facts = self._facts.get(backend) or await self._describe(backend)
        return "image" in facts.get("input_modalities", ())

    @property
    def loras(self) -> dict[str, _WithLora]:
        """Where two have one name, the first model's counts."""
        return {
            name: _WithLora(backend, name, parent)
            for backend, parent in reversed(self.distinct().items())
            for name in self._facts.get(backend, {}).get("loras", ())
            if name not in self.backends
        }

    def find(self, model: str | None) -> tuple[str, Backend]:
        """The model id for the reply, and the backend that serves it."""
        first = next(iter(self.backends))
        if not model or model in self.backends:
            return model or first, self.backends[model or first]
        if model in (loras := self.loras):
            return model, loras[model]
        if _ALIASES.fullmatch(model):
            return model, self.backends[first]
        message = f"there is no model {model!a:.80}: use {', '.join([*self.backends, *loras])}"
        raise ApiError(404, message, "model_not_found", "model")

    async def entries(self) -> list[dict[str, Any]]:
        """Of the models that can be reached, and then of their LoRAs. It fails if there is none."""
        asked = await asyncio.gather(*map(self.entry, self.backends), return_exceptions=True)
        found = {entry["id"]: entry for entry in asked if isinstance(entry, dict)}
        if not found and isinstance(asked[0], BaseException):
            raise asked[0]
        loras = [(name, each.parent) for name, each in self.loras.items() if each.parent in found]
        return [*found.values(), *(_lora_entry(found[parent], name) for name, parent in loras)]

    async def entry(self, model: str) -> dict[str, Any]:
        await self.learn_of({"model": model})
        id_, backend = self.find(model)
        if isinstance(backend, _WithLora):
            return _lora_entry(await self.entry(backend.parent), id_)
        facts = await self._describe(backend)
        return {
            "id": id_,
            "object": "model",
            "created": self._created,
            "owned_by": "remask",
            "name": facts["model"],
            "context_length": facts["max_context"],
            "max_model_len": facts["max_context"],
            "max_output_length": facts["max_output"],
            "max_batch": facts["max_batch"],
            "unused_options": facts.get("unused_options", {}),
            "input_modalities": facts.get("input_modalities", ["text"]),
            "output_modalities": ["text"],
            "pricing": {"prompt": "0", "completion": "0"},
            "supported_sampling_parameters": _SAMPLING,
            "supported_features": _FEATURES + ["reasoning"] * facts.get("thinks", False),
            "supported_endpoints": _ENDPOINTS,
            **{name: facts[name] for name in ("family", "strategies", "runtime", "precision")},
            # Anthropic's clients read these.
            "type": "model",
            "display_name": id_,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created)),
            "lifecycle": "active",
            "max_input_tokens": facts["max_context"],
            "max_tokens": facts["max_output"],
        }

    def distinct(self) -> dict[Backend, str]:
        """Each backend once, with the first of its names."""
        names: dict[Backend, str] = {}
        for name, backend in self.backends.items():
            names.setdefault(backend, name)
        return names

    async def close(self) -> None:
        for backend in self.distinct():
            await backend.close()

    async def _describe(self, backend: Backend) -> dict[str, Any]:
        self._facts[backend] = facts = await backend.describe()
        return facts


def _lora_entry(parent: dict[str, Any], name: str) -> dict[str, Any]:
    return parent | {"id": name, "name": name, "display_name": name, "parent": parent["id"]}
