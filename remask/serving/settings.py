"""The model's settings reach it through Triton's environment, as `REMASK_MODEL` and so on."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from remask.errors import ModelError

# While the file of this name exists, new requests are refused. Once it has text, those in flight
# end too, with the error `STOPPED`.
DRAIN_FILE = "REMASK_DRAIN_FILE"
STOPPED = "the server was stopped before the answer ended"
INSTANCES_FOLDER = "REMASK_INSTANCES_FOLDER"  # see instances.py
SERVER_KEYS_FILE = "REMASK_SERVER_KEYS_FILE"  # a JSON list, which `remask serve` writes
IN_FLIGHT_METRIC = "remask_requests_in_flight"


def is_true(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"must be true or false, not {text!r}")
    return text.lower() in ("1", "true", "yes", "on")


_SETTINGS: dict[str, Callable[[str], Any]] = {
    "model": str,
    "drafter": lambda text: False if text == "none" else text,
    "precision": str,
    "runtime": str,
    "device": str,
    "max_context": int,
    "max_batch": int,
    "prefix_cache_mb": float,
    "kv_cache_mb": float,
    "kv_cache_dtype": str,
    "batch_invariant": is_true,
    "enforce_eager": is_true,
    "max_num_batched_tokens": int,
    "max_wait": float,
    "scheduling_policy": str,
    "threads": int,
}


def to_environment(settings: Mapping[str, Any]) -> dict[str, str]:
    if settings.get("drafter") is False:
        settings = {**settings, "drafter": "none"}
    given = {name: str(value) for name, value in settings.items() if value is not None}
    return {f"REMASK_{name.upper()}": given.get(name, "") for name in _SETTINGS}


def from_environment() -> dict[str, Any]:
    """Arguments for `Engine.load`."""
    settings = {}
    for name, convert in _SETTINGS.items():
        if text := os.environ.get(variable := f"REMASK_{name.upper()}"):
            try:
                settings[name] = convert(text)
            except ValueError:
                raise ModelError(f"{variable} can't be {text!r}") from None
    return settings
