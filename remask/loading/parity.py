"""Records a runtime's passes on its own text, and compares another's top tokens on those passes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from remask.bundle.bundle import Bundle
from remask.forward import ForwardBatch
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.runtime import GpuRuntime
from remask_build import BuildError

# How far below the reference's best logit a top token may be, and still count as a near tie.
MARGINS = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.5, "fp8": 1.0}
LEAST_AGREEMENT = 0.98

_KEPT = 32  # best tokens are kept for each row. Any other counts as infinitely far below them


class Agreement(NamedTuple):
    # For each row, the reference's best logit minus its logit for the candidate's top token.
    gaps: np.ndarray
    # False for a mask whose top token has under half of the probability: it is seldom kept.
    is_decisive: np.ndarray

    def within(self, margin: float) -> float:
        return float(np.mean(self.gaps <= margin))

    @property
    def same_tokens(self) -> float:
        """The share of decisive rows with the reference's top token, or one tied with it."""
        return float(np.mean(self.gaps[self.is_decisive] == 0)) if self.is_decisive.any() else 0.0


class _Pass(NamedTuple):
    batch: ForwardBatch
    ids: np.ndarray  # [rows, _KEPT]
    logprobs: np.ndarray


class Recorder:
    """A runtime that keeps each batch, with its best tokens. Its engine must share no prefixes."""

    runs_ahead = False  # a batch is replayed later, so it must hold its real tokens

    def __init__(self, reference: GpuRuntime, bundle: Bundle) -> None:
        self.reference: Any = reference
        self._mask_id = bundle.decoding.mask_id
        self._passes: list[_Pass] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.reference, name)

    @property
    def batches(self) -> list[ForwardBatch]:
        return [each.batch for each in self._passes]

    def run(self, batch: ForwardBatch) -> Any:
        logits = self.reference.run(batch)
        self._passes.append(_record(batch, logits, self.reference.device))
        return logits

    def release(self) -> None:
        """Let go of the runtime, so that the next one has its memory. The record stays."""
        self.reference = None

    def compare(self, candidate: GpuRuntime) -> Agreement:
        """Replay the batches on `candidate`, which needs as many pages as the reference."""
        tops = []
        for batch in self.batches:
            logits = candidate.run(batch)
            with candidate.device.active():
                top = logits.argmax(-1).where(logits.isfinite().all(-1), -1)
                tops.append(candidate.device.start_download(top)().copy())
        return self._agreement(tops)

    def replace_reference(self, logits: Iterable[Tensor], device: Device) -> Agreement:
        """Record these logits for the batches instead, and compare the earlier top tokens."""
        tops = [each.ids[:, 0] for each in self._passes]
        pairs = zip(self.batches, logits, strict=True)
        self._passes = [_record(batch, own, device) for batch, own in pairs]
        return self._agreement(tops)

    def _agreement(self, tops: list[np.ndarray]) -> Agreement:
        gaps, is_decisive = [], []
        for (batch, ids, logprobs), top in zip(self._passes, tops, strict=True):
            is_top = ids == top[:, None]
            gaps.append(logprobs[:, 0] - logprobs.max(1, where=is_top, initial=-np.inf))
            is_mask = (batch.is_mask | (batch.input_ids == self._mask_id))[batch.logit_indices]
            is_decisive.append(~is_mask | (logprobs[:, 0] >= np.log(0.5)))
        return Agreement(np.concatenate(gaps), np.concatenate(is_decisive))


def _record(batch: ForwardBatch, logits: Tensor, device: Device) -> _Pass:
    with device.active():
        best = logits.float().log_softmax(-1).topk(min(_KEPT, logits.shape[1]))
        logprobs, ids = (device.start_download(each)().copy() for each in best)
    return _Pass(batch, ids, logprobs)


def judge(agreement: Agreement, precision: str) -> str:
    """Says how well an engine agrees with PyTorch, or raises if that isn't enough."""
    margin = MARGINS[precision]
    verdict = (
        f"of {len(agreement.gaps)} top tokens, {agreement.within(0):.1%} are PyTorch's and "
        f"{agreement.within(margin):.1%} are within {margin} of its best logit"
    )
    if agreement.within(margin) < LEAST_AGREEMENT:
        raise BuildError(
            f"the {precision} engine was rejected: {verdict}, not {LEAST_AGREEMENT:.0%}"
        )
    return verdict
