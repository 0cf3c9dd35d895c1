"""What the GPU runtimes share: the page pool, and a step as one upload, graph and download."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from math import prod
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary, finalize

import numpy as np
import torch
from torch import Tensor

from remask.bundle.bundle import Bundle
from remask.errors import ModelError
from remask.forward import CAUSAL_GRID, ForwardBatch, ImageInputs, prefill_pass
from remask.program import ops
from remask.program.caches import PAGE_SIZE, Cache
from remask.program.sharding import shard
from remask.runtimes.autograd import dtype_of
from remask.runtimes.base import DeviceFault, RuntimeLimits
from remask.runtimes.gpu import buckets, step_inputs
from remask.runtimes.gpu.attention_plan import AttentionPlan, AttentionPlanner
from remask.runtimes.gpu.collectives import Group
from remask.runtimes.gpu.device import Device, Launch
from remask.runtimes.gpu.images import ImageBuffers
from remask.runtimes.gpu.products import COUNTERS, Products
from remask.runtimes.gpu.ranks import Leader
from remask.runtimes.gpu.selection import Selector
from remask.runtimes.gpu.step_inputs import Seats, StepShape
from remask.runtimes.gpu.weights import DeviceWeights
from remask.runtimes.kernels import arguments, results
from remask.runtimes.kernels.arguments import FP8, StepInputs
from remask.sampling import Sampler, SamplingRequest, SamplingResult
from remask_client import Request

# A target and its drafter share one copy of the texts, through which the drafts pass.
_TEXTS: WeakKeyDictionary[Device, dict[tuple[int, int], tuple[Seats, Tensor]]] = WeakKeyDictionary()


OpenWeights = Callable[[Bundle, Device, ops.Program], DeviceWeights]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _on_every_rank(method: _Method) -> _Method:
    @wraps(method)
    def call(self: "GpuRuntime", *arguments: Any) -> Any:
        with self._on_device(), self.group.together(method.__name__, arguments):
            return method(self, *arguments)

    return cast("_Method", call)


class GpuRuntime(ABC):
    """A step is padded to a bucket once `capture_graphs` has run. Before, it has its own shape.

    With several `limits.ranks`, it is rank 0 unless it is given a `group`. All ranks run the model,
    and rank 0 alone samples.
    """

    name: str
    is_asynchronous = runs_ahead = True
    has_fp32_logits = True  # otherwise they have the type of the activations
    images: ImageBuffers | None = None

    def __init__(
        self,
        bundle: Bundle,
        limits: RuntimeLimits,
        device: Device,
        taps: Sequence[int] = (),
        weights: OpenWeights = DeviceWeights,
        group: Group | None = None,
    ) -> None:
        if limits.fp8_cache:
            check_fp8_cache(bundle)
        a = self._architecture = bundle.architecture
        self.limits, self.device = limits, device
        self.program = shard(bundle.program(taps), group.rank if group else 0, limits.ranks)
        self.group = group or Group()
        if self.group.size < limits.ranks:
            same = partial(type(self), bundle, limits, taps=taps, weights=weights)
            self.group = Leader(limits.ranks, device, same)
            finalize(self, self.group.close)
        self.layout, self._groups = self.program.layout, len(self.program.layout.windows)
        self._kernels, self._dtype = device.kernels(), dtype_of(bundle)
        self.kernels, self.most_repeats = self._kernels.name, device.most_repeats
        # A draft head writes its context here, from the features, inside the target's step.
        self.after_pass: Callable[[StepInputs, Tensor], None] = lambda inputs, features: None
        # All layers share a plan, so its tiles must fit the layer with the most queries a KV head.
        shapes = [op.shape for op in self.program.ops if isinstance(op, ops.Attention)]
        widest = max(shapes, key=lambda shape: shape.heads // shape.kv_heads)
        self._planner = AttentionPlanner(widest.heads, widest.kv_heads, device.programs)
        self._graphs: dict[StepShape, Launch] = {}
        self._last: tuple[Tensor, StepShape, int]  # the last batch's words, its shape and its rows
        self._waits: list[Callable[[], np.ndarray]]  # for the result of each run of that batch
        most, rows = buckets.max_positions(limits), limits.token_budget
        words = self._shape_of(buckets.Bucket(most, rows)).words
        words += step_inputs.heap_words(limits, a.vocab, self._groups)
        counters = self._planner.most_shared * max(shape.kv_heads for shape in shapes)
        with device.active():  # none of these ever moves, since CUDA graphs hold their addresses
            self._allocate_pools()
            self._inputs = self._allocate([words], torch.int32)
            self.cache_scales: Tensor | None = None  # [layers, heads, 2]: of keys and of values
            if limits.fp8_cache:
                self.cache_scales = self._allocate((a.layers, a.heads, 2), torch.float32).fill_(1)
            logits_dtype = torch.float32 if self.has_fp32_logits else self._dtype
            width = self.program.outputs[ops.LOGITS].width
            self._logits = self._allocate((rows, width), logits_dtype)
            soft = sum(each.width for each in self.program.inputs)
            self._table = self._allocate((rows, results.SOFT_EMBEDDING + soft), torch.float32)
            self._seats, self._texts = self._shared_texts()
            self.weights = weights(bundle, device, self.program)
            selection = self.program.selection
            self._select = selection and Selector(selection, self.weights, self._kernels, a.vocab)
            self.attention_arrivals = self._allocate([max(counters, 1)], torch.int32)
            arrivals = self._allocate([COUNTERS], torch.int32)
            self.products = Products(self._kernels, limits.batch_invariant, arrivals)
            self._conditioning = self._features = self.features = self._logits[:0]
            if soft:
                self._conditioning = self._allocate((most, soft), torch.float32)
            if bundle.vision:
                self.images = ImageBuffers(self._allocate, most, a.hidden)
            if taps:
                self._features = self._allocate((most, len(taps) * a.hidden), self._dtype)

    @abstractmethod
    def _forward(self, inputs: StepInputs) -> None:
        """Queue a pass that fills `_logits`, and `_features` if there are taps."""

    @torch.inference_mode()
    @_on_every_rank
    def capture_graphs(self) -> int:
        """Compile and capture every bucket, the largest first so that the rest fit its memory."""
        if not self.device.has_graphs:
            return 0
        idle = prefill_pass(0, [0], CAUSAL_GRID, Sampler(Request(prompt=[0]), 0))
        batch, graphs = ForwardBatch.of([idle], [[0] * self._groups], self._groups), {}
        self.products.timer = self.device.fastest  # each bucket runs once before it is captured
        for shape in map(self._shape_of, reversed(buckets.buckets_for(self.limits))):
            self._upload(batch, self._planner.plan(batch), shape)
            step = partial(self._step, step_inputs.views_of(self._inputs, shape))
            graphs[shape] = self.device.capture(step)
        self._graphs = dict(reversed(graphs.items()))
        return len(graphs)

    @torch.inference_mode()
    def run(self, batch: ForwardBatch) -> Tensor:
        """Queue the pass and its sampling. The logits are valid until the next call."""
        buckets.check(batch, self.limits, self._groups)
        count, rows = len(batch.input_ids), len(batch.logit_indices)
        plan = self._planner.plan(batch)
        fitting = (each for each in self._graphs if each.positions >= count and each.rows >= rows)
        sizes = count, len(plan.work[0]), max(rows, 1), int(plan.splits.sum()), self._groups
        shape = next(fitting, None) or StepShape(*sizes, self._sequences(len(batch.lengths)))
        with self._on_device():
            self._last = self._upload(batch, plan, shape), shape, rows
            self._waits = [self._launch(shape, rows)]
        self.features = self._features[:count]
        return self._logits[:rows]

    @torch.inference_mode()
    def repeat(self) -> None:
        """The inputs are uploaded again, since the `resolve` kernel has changed them in place."""
        words, shape, rows = self._last
        with self._on_device():
            self._inputs[: len(words)].copy_(words, non_blocking=True)
            self._waits.append(self._launch(shape, rows))

    def sample(self, logits: Tensor, requests: Sequence[SamplingRequest]) -> list[SamplingResult]:
        return self.sample_later(requests)()

    def sample_later(
        self, requests: Sequence[SamplingRequest]
    ) -> Callable[[], list[SamplingResult]]:
        """The step has sampled already. The returned function waits for its results."""
        waits = self._waits

        def collect() -> list[SamplingResult]:
            with self._on_device(), self.group.waiting():
                tables = [wait() for wait in waits]
            return results.split_tables(tables, requests)

        return collect

    @_on_every_rank
    def resize(self, limits: RuntimeLimits) -> None:
        """Take empty pools of `limits.pages` and `limits.states`. No other limit may grow.

        The graphs hold the old pool's address, so `capture_graphs` must run before the next step.
        """
        self.limits = limits
        self._allocate_pools()

    def lanes(self, cache: Cache) -> Tensor:
        """One layer's part of the pool, [lanes, slots, width]. It is valid until `resize`."""
        own = self.layout.places[cache].lanes
        return self._pages[own.start : own.stop].flatten(1, 2)

    def kv_cache(self, op: ops.Attention) -> arguments.Cache:
        heads, size, scales = op.shape.kv_heads, op.shape.size, self.cache_scales
        keys, values = self.lanes(op.cache)[:, :, : heads * size].unflatten(2, (heads, size))
        own = None if scales is None else scales[op.cache.layer, op.first_kv_head :][:heads]
        return arguments.Cache(keys, values, own)

    @_on_every_rank
    def set_cache_scales(self, scales: np.ndarray) -> None:
        """Call it while the FP8 pool is still empty."""
        assert self.cache_scales is not None
        self.cache_scales.copy_(torch.from_numpy(scales))

    @_on_every_rank
    def copy_page(self, source: int, target: int) -> None:
        self._pages[:, target] = self._pages[:, source]

    @_on_every_rank
    def clear_pages(self, pages: Sequence[int]) -> None:
        at = self.device.upload(np.array(pages, np.int64))
        self._pages.view(torch.uint8).index_fill_(1, at, 0)

    @_on_every_rank
    def _launch(self, shape: StepShape, rows: int) -> Callable[[], np.ndarray]:
        if self._graphs:
            self._graphs[shape]()
        else:
            self._step(step_inputs.views_of(self._inputs, shape))
        return self.device.start_download(self._table[:rows])

    def _step(self, inputs: StepInputs) -> None:
        logits = self._logits[: len(inputs.by_row.is_live)]
        if is_first := not self.group.rank:
            self._kernels.resolve(inputs, self._texts, self._architecture.vocab)
        self.group.broadcast(self._inputs[: -len(inputs.heap)])  # the tables, as it has left them
        self._forward(inputs)
        self.after_pass(inputs, self._features[: len(inputs.by_position.slots)])
        table = self._table[: len(logits)]
        if self._architecture.self_conditioning and not self._select:
            logits *= inputs.by_row.logit_scales[:, None]
            table[:, results.SOFT_EMBEDDING :] = self._mean_embeddings(logits)
        if not is_first:
            return
        if self._select:
            self._select(logits.to(self._dtype), inputs, table)
        else:
            self._kernels.sampling(logits, inputs.by_row, inputs.heap, table)
        self._kernels.accept(inputs, self._texts, table)

    def _mean_embeddings(self, logits: Tensor) -> Tensor:
        shares, embedding = logits.softmax(-1).to(self._dtype), self.weights["embedding.weight"]
        if self.group.size == 1:
            return self.products.plain(shares, embedding.T)
        own = shares[:, self.group.rank * len(embedding) :][:, : len(embedding)].contiguous()
        part = self.products.plain(own, embedding[: own.shape[1]].T)
        return self.group.summed(part, self.limits.batch_invariant)

    def _shared_texts(self) -> tuple[Seats, Tensor]:
        by_size = _TEXTS.setdefault(self.device, {})
        size = self.limits.sequences, self.limits.slots
        if size not in by_size:
            seats = Seats(self.limits)
            by_size[size] = seats, self._allocate([seats.words], torch.int32)
        return by_size[size]

    def _upload(self, batch: ForwardBatch, plan: AttentionPlan, shape: StepShape) -> Tensor:
        vocab, states = self._architecture.vocab, self.limits.states
        words, earlier = step_inputs.pack(batch, plan, shape, vocab, self._seats, states), None
        if self._architecture.self_conditioning:
            earlier = batch.conditioning_or_zeros(self._conditioning.shape[1])
        return self._copy_in(words, earlier, batch.images)

    @_on_every_rank
    def _copy_in(
        self, words: np.ndarray, conditioning: np.ndarray | None, images: ImageInputs | None
    ) -> Tensor:
        if self.images:
            self.images.upload(images, self.device)
        self._inputs[: len(words)].copy_(pinned := self.device.pin(words), non_blocking=True)
        if conditioning is not None:
            own = self._conditioning[: len(conditioning)]
            own.copy_(self.device.pin(conditioning), non_blocking=True)
        return pinned

    def _shape_of(self, bucket: buckets.Bucket) -> StepShape:
        positions, rows = bucket
        work = self._planner.most_work(positions, self.limits.sequences)
        partials, sequences = self._planner.most_partials(positions), self._sequences(positions)
        return StepShape(positions, work, rows, partials, self._groups, sequences)

    def _sequences(self, most: int) -> int:
        return min(most, self.limits.sequences) if self.layout.state else 0

    def _allocate_pools(self) -> None:
        self.states: list[Tensor] = []  # the matrices and the logs, each [layers, states, ...]
        shape = self.layout.lanes, self.limits.pages, PAGE_SIZE, self.layout.width
        self._pages = self._allocate(shape, FP8 if self.limits.fp8_cache else self._dtype)
        if state := self.layout.state:
            lead = state.layers, self.limits.states
            self.states.append(self._allocate((*lead, *state.matrices), torch.float32))
            self.states.append(self._allocate((*lead, *state.log), self._dtype))

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.device.zeros(prod(shape) * dtype.itemsize).view(dtype).view(*shape)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """After some errors, such as an illegal address, every later CUDA call fails as well."""
        try:
            with self.device.active():
                yield
        except DeviceFault:
            raise
        except Exception as error:
            if not self.group.fault and self.device.is_usable():
                raise
            cause = str(error).partition("\n")[0]
            raise DeviceFault(self.group.fault or f"the GPU failed ({cause})") from error
        if self.group.fault:  # a collective that was aborted gives no error
            raise DeviceFault(self.group.fault)


def check_fp8_cache(bundle: Bundle) -> None:
    """A convolution's inputs share the pool with the keys and values, and are never in FP8."""
    if any(isinstance(op, ops.Conv) for op in bundle.architecture.program.ops):
        raise ModelError(
            f"{bundle.recipe.origin.model} has convolution layers, which can't use an fp8 KV "
            "cache: use --kv-cache-dtype auto"
        )
