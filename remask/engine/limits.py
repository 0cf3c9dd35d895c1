"""How much an engine holds and takes on."""

from dataclasses import dataclass
from typing import Any

from remask.runtimes.machine import usable_cores, usable_memory
from remask_export import Bundle, ModelError
from remask_export.graph import SPARE_POSITIONS, WEIGHTS_FILE

DEFAULT_CONTEXT = 2048
DEFAULT_BATCH = 8
DEFAULT_PREFIX_CACHE_MB = 256
DEFAULT_WAIT = 30.0


@dataclass(frozen=True)
class Limits:
    max_context: int  # tokens a request: prompt and answer
    max_batch: int  # requests at once, each in a cache row
    prefix_cache_mb: float
    max_wait: float  # seconds of estimated wait, beyond which a request is refused
    threads: int

    @property
    def capacity(self) -> int:
        """Slots a row: masks and padding are written after the text."""
        return self.max_context + SPARE_POSITIONS

    @classmethod
    def plan(
        cls,
        bundle: Bundle,
        *,
        max_context: int | None = None,
        max_batch: int | None = None,
        prefix_cache_mb: float | None = None,
        max_wait: float | None = None,
        threads: int | None = None,
    ) -> "Limits":
        """Fill in what isn't given from the model and the machine, and check that it all fits."""
        longest = bundle.architecture.max_positions
        context = _given("max_context", max_context, min(DEFAULT_CONTEXT, longest), least=2)
        if context > longest:
            raise ModelError(f"max_context is {context}, but the model's limit is {longest}")
        prefix_mb = _given("prefix_cache_mb", prefix_cache_mb, float(DEFAULT_PREFIX_CACHE_MB), 0)
        memory, weights = usable_memory(), (bundle.path / WEIGHTS_FILE).stat().st_size
        spare = memory - weights - prefix_mb * 2**20
        row = 4 * bundle.architecture.cache_values_per_token * (context + SPARE_POSITIONS)
        fitting = max(1, min(DEFAULT_BATCH, int(spare / 2 / row)))
        rows = _given("max_batch", max_batch, fitting, least=1)
        if rows * row > spare:
            raise ModelError(
                f"not enough memory: the weights take {weights / 1e9:.1f} GB and a cache for "
                f"{rows} x {context} tokens {rows * row / 1e9:.1f} GB, of {memory / 1e9:.1f} GB. "
                "Lower max_context or max_batch, or use int8"
            )
        wait = _given("max_wait", max_wait, DEFAULT_WAIT, least=0)
        return cls(context, rows, prefix_mb, wait, _given("threads", threads, usable_cores(), 1))


def _given(name: str, value: Any, default: float, least: int) -> Any:
    if value is None:
        return default
    if not isinstance(value, int | type(default)) or not value >= least:
        noun = "an integer" if isinstance(default, int) else "a number"
        raise ModelError(f"{name} must be {noun} of at least {least}, not {value!r}")
    return value
