"""What the GPU runtimes share: the page pool, the upload of a batch, and CUDA graphs."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor

from remask.forward import ForwardBatch
from remask.runtimes import buckets, device_sampling
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.device import ALIGNMENT, Device, Launch
from remask.runtimes.network import DTYPES
from remask.sampling import SamplingRequest, SamplingResult
from remask_export import Bundle
from remask_export.attention import PAGE_SIZE

_MAX_BUCKETS = 256


@dataclass
class _Bucket:
    buffer: Tensor  # all inputs on the device, at the addresses that the CUDA graph holds
    launch: Launch
    uses: int = 0


class BufferedRuntime(ABC):
    name: str
    is_asynchronous = True
    captures = True  # whether it uses CUDA graphs

    def __init__(
        self, bundle: Bundle, limits: RuntimeLimits, device: Device, taps: Sequence[int] = ()
    ) -> None:
        a = self._architecture = bundle.architecture
        self.limits, self.device, self._taps = limits, device, taps
        self._buckets: OrderedDict[object, _Bucket] = OrderedDict()
        pages = limits.pages + 1  # the last one takes what padding positions write
        shape = (2 * a.layers, pages, PAGE_SIZE, a.kv_heads, a.head_dim)
        with device.active():
            self._pages = self._allocate(shape, DTYPES[bundle.recipe.precision])
            self._logits = self._allocate((limits.token_budget, a.vocab), torch.float32)
            self._features = self._logits[:0]
            if taps:  # it never moves, since CUDA graphs write to it
                shape_of_taps = buckets.max_positions(limits), len(taps) * a.hidden
                self._features = self._allocate(shape_of_taps, self._pages.dtype)
        self.features = self._features[:0]
        self._pool = self._pages.flatten(1, 2)  # the same memory, by slot

    @abstractmethod
    def _forward(self, inputs: Mapping[str, Tensor], logits: Tensor) -> None:
        """Queue a pass that fills `logits` and any taps. The inputs go by the graph's names."""

    @torch.inference_mode()
    def run(self, batch: ForwardBatch) -> Tensor:
        """Does not wait for the device. The logits are valid until the next call."""
        inputs, is_bucketed = buckets.pad(batch, self.limits)
        offsets, packed = _pack(inputs)
        key = tuple(array.shape for array in inputs.values())
        with self.device.active():
            bucket = self._buckets.pop(key, None) or self._make_bucket(inputs, offsets, len(packed))
            bucket.buffer.copy_(self.device.pin(packed), non_blocking=True)
            bucket.launch()
            if is_bucketed and self.captures:
                self._keep(key, bucket)
        if self._taps:
            self.features = self._features[: len(batch.input_ids)]
        return self._logits[: len(batch.logit_indices)]

    @torch.inference_mode()
    def sample(self, logits: Tensor, requests: Sequence[SamplingRequest]) -> list[SamplingResult]:
        with self.device.active():
            return device_sampling.sample(self.device, logits, requests)

    def copy_page(self, source: int, target: int) -> None:
        with self.device.active():
            self._pages[:, target] = self._pages[:, source]

    def clear_pages(self, pages: Sequence[int]) -> None:
        with self.device.active():
            self._pages.index_fill_(1, self.device.upload(np.array(pages, np.int64)), 0)

    def _tap(self, layer: int, residual: Tensor) -> None:
        """Keep the residual stream after `layer`, if a draft head reads it."""
        for index, tap in enumerate(self._taps):
            if tap == layer:
                self._features.chunk(len(self._taps), 1)[index][: len(residual)].copy_(residual)

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.device.zeros(prod(shape) * dtype.itemsize).view(dtype).view(*shape)

    def _make_bucket(
        self, inputs: Mapping[str, np.ndarray], offsets: Sequence[int], size: int
    ) -> _Bucket:
        buffer, tensors = self.device.zeros(size), {}
        for (name, array), offset in zip(inputs.items(), offsets, strict=True):
            dtype = getattr(torch, array.dtype.name)
            tensors[name] = buffer[offset : offset + array.nbytes].view(dtype).view(array.shape)
        logits = self._logits[: len(inputs["logit_indices"])]
        return _Bucket(buffer, partial(self._forward, tensors, logits))

    def _keep(self, key: object, bucket: _Bucket) -> None:
        """Capture a shape at its second use, and drop the least recently used one."""
        bucket.uses += 1
        if bucket.uses == 2:
            bucket.launch = self.device.capture(bucket.launch)
        self._buckets[key] = bucket
        if len(self._buckets) > _MAX_BUCKETS:
            self._buckets.popitem(last=False)


def _pack(inputs: Mapping[str, np.ndarray]) -> tuple[list[int], np.ndarray]:
    """Each input's aligned offset in one buffer, so that one copy uploads them all."""
    offsets = [0]
    for array in inputs.values():
        offsets.append(offsets[-1] + array.nbytes + -array.nbytes % ALIGNMENT)
    packed = np.zeros(offsets.pop(), np.uint8)
    for array, offset in zip(inputs.values(), offsets, strict=True):
        packed[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
    return offsets, packed
