"""The model's settings reach it through Triton's environment, as `REMASK_MODEL` and so on."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from remask_export import ModelError

# While the file of this name exists, new requests are refused. Once it has text, those in flight
# end too, with the error `STOPPED`.
DRAIN_FILE = "REMASK_DRAIN_FILE"
STOPPED = "the server was stopped before the answer ended"
INSTANCES_FOLDER = "REMASK_INSTANCES_FOLDER"  # see instances.py
IN_FLIGHT_METRIC = "remask_requests_in_flight"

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
    "batch_invariant": lambda text: text.lower() not in ("0", "false"),
    "max_wait": float,
    "scheduling_policy": str,
    "threads": int,
}


def to_environment(settings: Mapping[str, Any]) -> dict[str, str]:
    if settings.get("drafter") is False:
        settings = {**settings, "drafter": "none"}
    return {f"REMASK_{name.upper()}": str(settings.get(name, "")) for name in _SETTINGS}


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
