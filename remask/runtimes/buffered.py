"""What the GPU runtimes share: fixed buffers, shapes in buckets, and a captured graph for each."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from remask.decoding.predictions import Predictions, Question
from remask.runtimes import device_sampling
from remask.runtimes.base import NARROW, Batch, Extent
from remask.runtimes.device import ALIGNMENT, Device, Launch
from remask.runtimes.network import DTYPES
from remask_export import Bundle
from remask_export.graph import cache_names

_MOST_BUCKETS = 256
_LEAST_WINDOW = 256


class Bucket(NamedTuple):
    """All that a captured pass freezes. Rows are never padded, as the next ones may be live."""

    first_row: int
    rows: int
    new: int
    attended: int
    reads: int


@dataclass
class _Prepared:
    staged: dict[str, np.ndarray]  # views of the pinned buffer
    size: int  # of what they cover
    launch: Launch  # it owns what a captured graph points to, so it is kept beside that
    replay: Launch | None = None
    uses: int = 0


def round_up(size: int) -> int:
    """To a power of two, or to one and a half times one."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if power >= 32 and size <= power * 3 // 4 else power


class BufferedRuntime(ABC):
    captures = True

    name: str

    def __init__(self, bundle: Bundle, extent: Extent, device: Device) -> None:
        a, dtype = bundle.architecture, DTYPES[bundle.recipe.precision]
        self.extent, self.device = extent._replace(runs_ahead=True), device
        self._cache_names = cache_names(a.layers)
        self._prepared: OrderedDict[Bucket, _Prepared] = OrderedDict()
        largest = [
            Bucket(0, extent.rows, NARROW, extent.capacity, extent.positions),
            Bucket(0, 1, extent.widest, extent.capacity, extent.positions),
        ]
        size = max(_lay_out(bucket)[1] for bucket in largest)
        shape = (2 * a.layers, extent.rows, a.kv_heads, extent.capacity, a.head_dim)
        with device.active():
            self._cache = self._allocate(shape, dtype)
            self._logits = self._allocate((extent.positions, a.vocab), torch.float32)
            self._window = self._allocate((extent.capacity,), torch.int64)
            self._window.copy_(torch.arange(extent.capacity))
            self._staging, self._inputs = device.staging(size), device.zeros(size)

    @abstractmethod
    def _bind(self, tensors: Mapping[str, Tensor]) -> Launch:
        """What queues a pass over these tensors, which go by the graph's names."""

    @torch.inference_mode()
    def run(self, batch: Batch) -> Tensor:
        """Doesn't wait. The logits and the staging buffer are in use until `predict` returns."""
        new, reads = batch.input_ids.shape[1], len(batch.read)
        bucket = self._bucket(batch)
        with self.device.active():
            prepared = self._prepare(bucket)
            staged = prepared.staged
            for name in ("input_ids", "positions", "is_mask", "gate"):
                staged[name][:, :new], staged[name][:, new:] = getattr(batch, name), 0
            staged["write_index"][:] = batch.write_index
            if new < bucket.new:
                staged["pattern"][:] = np.eye(bucket.new, dtype=bool)
            staged["pattern"][:, :new, :new] = batch.pattern
            staged["read"][:reads] = batch.read + batch.read // new * (bucket.new - new)
            staged["read"][reads:] = 0
            self._inputs[: prepared.size].copy_(self._staging[: prepared.size], non_blocking=True)
            (prepared.replay or prepared.launch)()
            prepared.uses += 1
            if self.captures and prepared.uses == 2:  # a shape that is seen once isn't worth it
                prepared.replay = self.device.capture(prepared.launch)
        return self._logits[:reads]

    @torch.inference_mode()
    def predict(self, logits: Tensor, questions: Sequence[Question]) -> list[Predictions]:
        with self.device.active():
            return device_sampling.predict(self.device, logits, questions)

    def save(self, row: int, length: int) -> Tensor:
        with self.device.active():
            return self._cache[:, row, :, :length].clone()

    def restore(self, row: int, saved: Tensor, length: int) -> None:
        with self.device.active():
            self._cache[:, row, :, :length] = saved[:, :, :length]

    def clear(self, row: int) -> None:
        with self.device.active():
            self._cache[:, row].zero_()

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.device.zeros(prod(shape) * dtype.itemsize).view(dtype).view(*shape)

    def _bucket(self, batch: Batch) -> Bucket:
        """Padding is written to the cache as well, and TensorRT doesn't check that it fits."""
        extent, (rows, new) = self.extent, batch.input_ids.shape
        start = int(batch.write_index.max())
        widest = min(NARROW if rows > 1 else extent.widest, extent.capacity - start)
        if (
            new > widest
            or batch.first_row + rows > extent.rows
            or len(batch.read) > extent.positions
        ):
            raise ValueError(f"a batch of {rows} x {new} from slot {start} is outside {extent}")
        padded = min(round_up(new), widest)
        attended = min(max(round_up(start + padded), _LEAST_WINDOW), extent.capacity)
        reads = min(round_up(len(batch.read)), extent.positions)
        return Bucket(batch.first_row, rows, padded, attended, reads)

    def _prepare(self, bucket: Bucket) -> _Prepared:
        if bucket in self._prepared:
            self._prepared.move_to_end(bucket)
            return self._prepared[bucket]
        if len(self._prepared) == _MOST_BUCKETS:
            self._prepared.popitem(last=False)
        regions, size = _lay_out(bucket)
        tensors = {name: region.within(self._inputs) for name, region in regions.items()}
        tensors["window"] = self._window[: bucket.attended]
        tensors["logits"] = self._logits[: bucket.reads]
        for (name, updated), cache in zip(self._cache_names, self._cache, strict=True):
            tensors[name] = tensors[updated] = cache[bucket.first_row :][: bucket.rows]
        staged = {name: region.within(self._staging).numpy() for name, region in regions.items()}
        return self._prepared.setdefault(bucket, _Prepared(staged, size, self._bind(tensors)))


class _Region(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.offset + prod(self.shape) * self.dtype.itemsize

    def within(self, buffer: Tensor) -> Tensor:
        return buffer[self.offset : self.end].view(self.dtype).view(self.shape)


def _lay_out(bucket: Bucket) -> tuple[dict[str, _Region], int]:
    """The small inputs lie in one buffer, so that one copy uploads them all."""
    new = (bucket.rows, bucket.new)
    regions, offset = {}, 0
    for name, shape, dtype in (
        ("input_ids", new, torch.int64),
        ("positions", new, torch.int64),
        ("write_index", new[:1], torch.int64),
        ("read", (bucket.reads,), torch.int64),
        ("is_mask", new, torch.bool),
        ("gate", new, torch.bool),
        ("pattern", (*new, bucket.new), torch.bool),
    ):
        regions[name] = region = _Region(offset, shape, dtype)
        offset = region.end + -region.end % ALIGNMENT
    return regions, offset
