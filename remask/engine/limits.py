"""An engine's limits: the size of its KV cache, its context, and how many requests run at once."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from remask.bundle.bundle import Bundle
from remask.bundle.precisions import INT8_CACHE_BYTES, PRECISIONS, takes_int8_cache
from remask.config import CPU, DEFAULT_WAIT, GPU, EngineConfig, SettingError
from remask.engine.cache.manager import RESERVED_CHUNK, most_pages, pages_for
from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask.program.caches import PAGE_SIZE, SPARE_POSITIONS
from remask.program.sharding import shard
from remask.runtimes.base import Runtime, RuntimeLimits
from remask.runtimes.hardware import usable_cores, usable_memory
from remask.runtimes.memory import share_of_a_rank, weight_bytes

MB = 2**20

# The prefix cache fills its pool in time, and a CPU's memory is shared with other programs.
_USUAL_CPU_TOKENS = 24_576
_LONGEST_FULL_CONTEXT = 8192  # by default: under full attention, every pass has all of it
_SAMPLING_COPIES = 4  # of the logits: they and their scores, for a target and for a drafter
_SCRATCH_BYTES = 2 << 30
# Of the spare memory, what recurrent states take by default: those in use, and their snapshots.
_RUNNING_SHARE, _SNAPSHOT_SHARE = 0.4, 0.15
_MOST_SNAPSHOTS, _USUAL_CPU_SNAPSHOT_BYTES, _FEW_SNAPSHOTS = 256, 2 << 30, 12


@dataclass(frozen=True)
class Limits:
    max_context: int  # tokens a request: prompt and answer
    max_batch: int  # requests that run at once
    prefix_cache_mb: float  # of the pool, for pages that no request uses; with 0 none is shared
    max_wait: float  # seconds that a request may wait for its first pass
    threads: int
    kv_cache_mb: float | None = None  # None: `max_batch` whole contexts, and the prefix cache
    kv_cache_dtype: str = "auto"  # that of the activations, "fp8" or "int8"
    batch_invariant: bool = False  # logits don't depend on the batch; a GPU's default is True
    scheduling_policy: str = "fair"  # with "priority", `priority` and `user` count across tenants
    max_num_batched_tokens: int | None = None  # a step's token budget; None: the runtime's own
    enforce_eager: bool = False  # no CUDA graphs are captured
    snapshots: int = 0  # of recurrent states, that the prefix cache can keep
    state_bytes: int = 0  # for all recurrent states, beside `kv_cache_mb`
    tensor_parallel_size: int = 1  # all sizes in bytes are those of one rank
    allowed_media_domains: Sequence[str] | None = None

    @classmethod
    def plan(
        cls,
        bundle: Bundle,
        gpu_memory: int | None = None,
        config: EngineConfig | None = None,
        *,
        drafter: Bundle | None = None,
        taken: int | None = None,
        **changes: Any,
    ) -> "Limits":
        """Fill in what isn't given from the model and the machine, and check that it all fits.

        `taken` is the memory for all but the KV cache. Without it, that is estimated.
        `changes` replace fields of `config`.
        """
        a, is_cpu = bundle.architecture, gpu_memory is None
        config = replace(config or EngineConfig(), **changes)
        max_context, max_batch = config.max_context, config.max_batch
        ranks = config.tensor_parallel_size or 1
        runtime = config.runtime or ("native" if is_cpu else "tensorrt")
        is_gated = runtime == "native" and bundle.passed_int8_cache
        dtype = config.kv_cache_dtype or ("int8" if is_gated else "auto")
        if dtype == "int8" and not takes_int8_cache(a.program):
            raise SettingError(
                "an int8 KV cache needs heads whose size is a multiple of 64, and no convolutions"
            )
        usual, page = CPU if is_cpu else GPU, page_bytes(a, bundle.recipe.precision, dtype, ranks)
        context = max_context or _longest_context(bundle)
        if context > a.max_positions:
            raise SettingError(
                f"max_context is {context}, but the model's limit is {a.max_positions}"
            )
        batch, prefix_mb = max_batch or usual.batch, config.prefix_cache_mb or 0
        memory = usable_memory() // ranks if gpu_memory is None else gpu_memory
        if taken is None:
            taken = model_bytes(bundle, drafter, runtime, not is_cpu, ranks)
            taken += 0 if is_cpu else gpu_reserve(a)
        a_state = _state_bytes(bundle, is_cpu, ranks) + (
            _state_bytes(drafter, is_cpu) if drafter else 0
        )
        batch, snapshots = _plan_states(a_state, max(memory - taken, 0), batch, config, is_cpu)
        state_bytes = a_state * RuntimeLimits(0, 0, batch, 0, 0, snapshots=snapshots).states
        taken += state_bytes
        spare: float = memory - taken
        if drafter:  # it has a page for each of the target's
            own = "fp8" if dtype == "fp8" and takes_fp8_cache(drafter) else "auto"
            spare *= page / (page + page_bytes(drafter.architecture, drafter.recipe.precision, own))

        program = a.on_a_rank(ranks)
        if drafter and drafter.taps:
            program = shard(a.trace(taps=drafter.taps), 0, ranks)
        windows = program.layout.windows
        pages_of = partial(_pages_of_context, bundle, windows)
        least_pages = pages_of(max_context or 2)
        pool = spare * usual.cache_share
        if is_cpu:
            contexts = batch if max_batch and max_context else 1
            wanted = max(contexts * pages_of(context), pages_for(_USUAL_CPU_TOKENS) * len(windows))
            pool = min(pool, wanted * page + prefix_mb * MB)
        usual_mb = max(pool // page, least_pages) * page / MB
        pool_mb = usual_mb if config.kv_cache_mb is None else config.kv_cache_mb
        if pool_mb * MB > spare:
            # If the weights are what doesn't fit, another runtime may hold them in less.
            is_setting = spare > 0 and (config.kv_cache_mb or max_context)
            raise (SettingError if is_setting else ModelError)(
                f"not enough memory: the model takes {taken / 1e9:.1f} GB and the KV cache "
                f"{pool_mb * MB / 1e9:.1f} GB, of {memory / 1e9:.1f} GB. "
                "Lower kv_cache_mb or max_context, or use a smaller precision"
            )
        if max_batch and batch * page * len(windows) > spare:
            raise SettingError(
                f"not enough memory: max_batch is {batch}, and each request takes a page of "
                f"{page * len(windows) / MB:.4g} MB or more, of {spare / 1e9:.1f} GB"
            )
        if (pages := _pages_in(pool_mb, bundle, dtype, ranks)) < least_pages:
            which = (
                f"one context of {max_context} tokens" if max_context else "the shortest context"
            )
            raise SettingError(
                f"kv_cache_mb is {pool_mb:g}, but {which} takes {least_pages * page / MB:.4g} MB. "
                f"Raise kv_cache_mb{', or lower max_context' if max_context else ''}"
            )
        return cls(
            bisect_right(range(1, context + 1), pages, key=pages_of),
            batch,
            pool_mb if config.prefix_cache_mb is None else prefix_mb,
            DEFAULT_WAIT if config.max_wait is None else config.max_wait,
            config.threads or (usable_cores() if is_cpu else 1),
            pool_mb,
            dtype,
            bool(config.batch_invariant),
            config.scheduling_policy or "fair",
            config.max_num_batched_tokens,
            bool(config.enforce_eager),
            snapshots,
            state_bytes,
            ranks,
            config.allowed_media_domains,
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The fields of an `EngineConfig` from which another process plans the same limits."""
        return {name: value for name, value in vars(self).items() if hasattr(EngineConfig, name)}

    def for_runtime(self, bundle: Bundle, token_budget: int) -> RuntimeLimits:
        pages, slots = self._pages(bundle), _slots_of(self.max_context)
        # Otherwise the widest pass is the largest block, led by the block before it.
        is_full = bundle.decoding.attention == "full"
        widest = slots if is_full else min(slots, 2 * GPU.token_budget + SPARE_POSITIONS)
        dtype = self.kv_cache_dtype
        modes = (
            dtype == "fp8",
            self.batch_invariant,
            self.snapshots,
            dtype == "int8",
            self.tensor_parallel_size,
        )
        return RuntimeLimits(pages, slots, min(self.max_batch, pages), token_budget, widest, *modes)

    def most_cached_pages(self, bundle: Bundle) -> int:
        return self._pages_in(min(self.prefix_cache_mb, 1 << 40), bundle)

    def context_advice(self, bundle: Bundle) -> str:
        """What an error about a prompt's length says of the limit."""
        windows = bundle.architecture.on_a_rank(self.tensor_parallel_size).layout.windows
        is_bound = _pages_of_context(bundle, windows, self.max_context + 1) > self._pages(bundle)
        if is_bound and self.kv_cache_mb and self.max_context < _longest_context(bundle):
            return f"that is all the KV cache's {self.kv_cache_mb:.4g} MB hold: see --kv-cache-mb"
        return "see --max-context"

    def _pages(self, bundle: Bundle) -> int:
        if self.kv_cache_mb is None:
            groups = len(bundle.architecture.on_a_rank(self.tensor_parallel_size).layout.windows)
            contexts = self.max_batch * groups * pages_for(_slots_of(self.max_context))
            return contexts + self.most_cached_pages(bundle)
        return self._pages_in(self.kv_cache_mb, bundle)

    def _pages_in(self, megabytes: float, bundle: Bundle) -> int:
        return _pages_in(megabytes, bundle, self.kv_cache_dtype, self.tensor_parallel_size)


def model_bytes(
    bundle: Bundle, drafter: Bundle | None, runtime: str, on_gpu: bool, ranks: int
) -> int:
    """The weights on rank 0, which has all of the drafter's."""
    own = share_of_a_rank(bundle.architecture, ranks) * weight_bytes(bundle, runtime, on_gpu)
    return int(own) + (weight_bytes(drafter, runtime, on_gpu) if drafter else 0)


def takes_fp8_cache(bundle: Bundle) -> bool:
    """A convolution's inputs share the pool with the keys and values, and are never in FP8."""
    return all(each.parts > 1 for each in bundle.architecture.program.layout.places)


def _state_bytes(bundle: Bundle, is_cpu: bool, ranks: int = 1) -> int:
    size = 4 if is_cpu else PRECISIONS[bundle.recipe.precision].dtype.bitwidth // 8
    state = bundle.architecture.on_a_rank(ranks).layout.state
    return state.bytes_a_state(size) if state else 0


def _plan_states(
    a_state: int, spare: int, batch: int, config: EngineConfig, is_cpu: bool
) -> tuple[int, int]:
    """How many requests can run at once, with two recurrent states each, and how many snapshots."""
    if not a_state:
        return batch, 0
    if not config.max_batch:
        batch = max(min(batch, int(_RUNNING_SHARE * spare / (2 * a_state))), 1)
    elif 0 < spare < 2 * batch * a_state:
        raise SettingError(
            f"not enough memory: max_batch is {batch}, and each request takes "
            f"{2 * a_state / MB:.4g} MB for its recurrent state, of {spare / 1e9:.1f} GB"
        )
    usual = max(_USUAL_CPU_SNAPSHOT_BYTES // a_state, _FEW_SNAPSHOTS) if is_cpu else _MOST_SNAPSHOTS
    left = spare - 2 * batch * a_state - (config.kv_cache_mb or 0) * MB
    fitting = int(min(_SNAPSHOT_SHARE * spare, left / 2) / a_state)
    return batch, 0 if config.prefix_cache_mb == 0 else max(min(usual, fitting, _MOST_SNAPSHOTS), 0)


def gpu_reserve(architecture: Architecture) -> int:
    """Memory for activations, logits and sampling."""
    return _SCRATCH_BYTES + _SAMPLING_COPIES * GPU.token_budget * architecture.vocab * 4


def page_bytes(
    architecture: Architecture, precision: str, kv_cache_dtype: str = "auto", ranks: int = 1
) -> int:
    usual = PRECISIONS[precision].cache_dtype.bitwidth // 8
    size = {"fp8": 1, "int8": INT8_CACHE_BYTES}.get(kv_cache_dtype, usual)
    return int(size * architecture.on_a_rank(ranks).layout.values_a_page)


def _pages_in(megabytes: float, bundle: Bundle, dtype: str, ranks: int) -> int:
    page = page_bytes(bundle.architecture, bundle.recipe.precision, dtype, ranks)
    return int(megabytes * MB // page)


def cache_tokens(bundle: Bundle, runtime: Runtime) -> int:
    """The tokens that a runtime's pool holds, if every request has the longest context."""
    pages, slots = runtime.limits.pages, runtime.limits.slots
    context = slots - SPARE_POSITIONS
    return pages * slots // _pages_of_context(bundle, runtime.layout.windows, context)


def _slots_of(context: int) -> int:
    """Whole pages, with room after the text for drafts and masks."""
    return pages_for(context + SPARE_POSITIONS) * PAGE_SIZE


def _pages_of_context(bundle: Bundle, windows: Sequence[int], context: int) -> int:
    """The most pages that one request needs. `windows` are those of the cache's groups."""
    decoding, widest = bundle.decoding, RESERVED_CHUNK  # more than any draft or scored chunk
    if decoding.attention == "full":
        widest = _slots_of(context)
    elif decoding.mask_id is not None or decoding.renoising:
        widest = 2 * GPU.token_budget  # the largest block, led by the block before it
    if bundle.vision:
        widest = max(widest, bundle.vision.widest_two_way)
    return most_pages(windows, _slots_of(context), widest)


def _longest_context(bundle: Bundle) -> int:
    longest = bundle.architecture.max_positions
    return min(longest, _LONGEST_FULL_CONTEXT) if bundle.decoding.attention == "full" else longest
