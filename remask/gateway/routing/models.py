"""The model ids that a gateway answers to."""

import re
import time
from collections.abc import Mapping
from typing import Any

from remask.gateway.errors import ApiError
from remask.gateway.routing.backends import Backend

# These stand for the first model, so that a program needs nothing changed but its base URL.
_ALIASES = re.compile(
    r"remask|(inception/)?mercury(-(\d[\d.]*|small|coder|coder-small|edit|edit-\d+))?"
    r"|(chat)?gpt-\d.*|o\d(-.*)?|claude-.*"
)
_SAMPLING = ["temperature", "top_p", "top_k", "stop", "seed", "logprobs"]
_SAMPLING += ["presence_penalty", "frequency_penalty", "repetition_penalty"]
_ENDPOINTS = [f"{name}.completions" for name in ("chat", "fim", "edit", "apply")]


class Catalogue:
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self.backends = dict(backends)
        self._created = int(time.time())

    def find(self, model: str | None) -> tuple[str, Backend]:
        """The model id for the reply, and the backend that serves it."""
        first = next(iter(self.backends))
        if not model or model in self.backends:
            return model or first, self.backends[model or first]
        if _ALIASES.fullmatch(model):
            return model, self.backends[first]
        message = f"there is no model {model!a:.80}: use {', '.join(self.backends)}"
        raise ApiError(404, message, "model_not_found", "model")

    async def entry(self, model: str) -> dict[str, Any]:
        id_, backend = self.find(model)
        facts = await backend.describe()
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
            "input_modalities": ["text"],
            "output_modalities": ["text"],
            "pricing": {"prompt": "0", "completion": "0"},
            "supported_sampling_parameters": _SAMPLING,
            "supported_features": ["tools", "json_mode", "structured_outputs"],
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
