"""How much an engine holds and takes on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from remask.runtimes.base import Extent
from remask.runtimes.machine import usable_cores, usable_memory
from remask_export import PRECISIONS, Architecture, Bundle, ModelError
from remask_export.graph import SPARE_POSITIONS, WEIGHTS_FILE

DEFAULT_WAIT = 30.0


class Defaults(NamedTuple):
    context: int
    batch: int
    prefix_cache_mb: float
    positions: int  # in a batch
    cache_share: float  # of the spare memory


CPU = Defaults(2048, 8, 256.0, 256, 0.5)
GPU = Defaults(8192, 32, 2048.0, 1024, 0.9)

_SAMPLING_COPIES = 10  # of the logits, at the peak of a sort for `top_p`
_SCRATCH_BYTES = 2 << 30


@dataclass(frozen=True)
class Limits:
    max_context: int  # tokens a request: prompt and answer
    max_batch: int  # requests at once, each in a cache row
    prefix_cache_mb: float
    max_wait: float  # seconds of estimated wait, beyond which a request is refused
    threads: int

    @classmethod
    def plan(
        cls,
        bundle: Bundle,
        gpu_memory: int | None = None,
        *,
        max_context: int | None = None,
        max_batch: int | None = None,
        prefix_cache_mb: float | None = None,
        max_wait: float | None = None,
        threads: int | None = None,
    ) -> "Limits":
        """Fill in what isn't given from the model and the machine, and check that it all fits."""
        a, usual = bundle.architecture, CPU if gpu_memory is None else GPU
        # Under full attention a whole context goes through every pass.
        roomy = CPU.context if bundle.decoding.attention == "full" else usual.context
        context = _given("max_context", max_context, min(roomy, a.max_positions), least=2)
        if context > a.max_positions:
            raise ModelError(
                f"max_context is {context}, but the model's limit is {a.max_positions}"
            )
        prefix_mb = _given("prefix_cache_mb", prefix_cache_mb, usual.prefix_cache_mb, least=0)
        memory = usable_memory() if gpu_memory is None else gpu_memory
        weights = (bundle.path / WEIGHTS_FILE).stat().st_size
        spare = memory - weights - prefix_mb * 2**20 - (0 if gpu_memory is None else gpu_reserve(a))
        row = row_bytes(a, bundle.recipe.precision, context)
        rows = _given("max_batch", max_batch, rows_that_fit(spare, row, usual), least=1)
        if rows * row > spare:
            raise ModelError(
                f"not enough memory: the weights take {weights / 1e9:.1f} GB and a cache for "
                f"{rows} x {context} tokens {rows * row / 1e9:.1f} GB, of {memory / 1e9:.1f} GB. "
                "Lower max_context or max_batch, or use a smaller precision"
            )
        wait = _given("max_wait", max_wait, DEFAULT_WAIT, least=0)
        cores = usable_cores() if gpu_memory is None else 1
        return cls(context, rows, prefix_mb, wait, _given("threads", threads, cores, least=1))

    def extent(self, bundle: Bundle, positions: int) -> Extent:
        capacity = _capacity(self.max_context)
        # Otherwise the widest pass is the last chunk of a prompt with the widest block.
        is_full = bundle.decoding.attention == "full"
        widest = capacity if is_full else min(capacity, 2 * GPU.positions + SPARE_POSITIONS)
        return Extent(self.max_batch, capacity, positions, widest)


def gpu_reserve(architecture: Architecture) -> int:
    """Memory for activations, logits and sampling."""
    return _SCRATCH_BYTES + _SAMPLING_COPIES * GPU.positions * architecture.vocab * 4


def row_bytes(architecture: Architecture, precision: str, context: int) -> int:
    size = PRECISIONS[precision].dtype.bitwidth // 8
    return size * architecture.cache_values_per_token * _capacity(context)


def rows_that_fit(spare: float, row: int, usual: Defaults) -> int:
    """A power of two, so that a little more or less free memory doesn't mean a new engine."""
    fitting = max(1, min(usual.batch, int(spare * usual.cache_share / row)))
    return 1 << (fitting.bit_length() - 1)


def _capacity(context: int) -> int:
    """Slots a row: masks and padding go after the text, and each row starts aligned."""
    return context + -context % 64 + SPARE_POSITIONS


def _given(name: str, value: Any, default: float, least: int) -> Any:
    if value is None:
        return default
    if not isinstance(value, int | type(default)) or not value >= least:
        noun = "an integer" if isinstance(default, int) else "a number"
        raise ModelError(f"{name} must be {noun} of at least {least}, not {value!r}")
    return value
