"""A batch's `ImageInputs` on a GPU, at addresses that a CUDA graph can hold."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from remask.forward import ImageInputs
from remask.runtimes.gpu.device import Device


class ImageBuffers:
    """They hold zeros for text, so steps without images upload nothing."""

    def __init__(
        self, allocate: Callable[[Sequence[int], torch.dtype], Tensor], positions: int, hidden: int
    ) -> None:
        self._rows = allocate([positions], torch.int64)
        self._shifts = allocate([positions, 3], torch.int64)
        self._embeddings = allocate([1 + positions, hidden], torch.float32)
        self._are_zero = True

    def upload(self, images: ImageInputs | None, device: Device) -> None:
        if not self._are_zero:
            self._rows.zero_()
            self._shifts.zero_()
        self._are_zero = images is None
        for buffer, array in zip(
            (self._rows, self._shifts, self._embeddings), images or (), strict=False
        ):
            buffer[: len(array)].copy_(device.pin(array), non_blocking=True)

    def put_into(self, x: Tensor) -> Tensor:
        """The embeddings of text, with those of the images in their places."""
        rows = self._rows[: len(x)]
        return torch.where(rows[:, None] > 0, self._embeddings.index_select(0, rows).to(x.dtype), x)

    def rope_rows(self, positions: Tensor, axes: Tensor) -> Tensor:
        """[positions, pairs]: the row of rope's tables that each pair reads."""
        return positions[:, None] + self._shifts[: len(positions)].index_select(1, axes)
