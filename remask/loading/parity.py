"""Runs two runtimes on the same passes, and compares their top tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from remask.engine.limits import Limits
from remask.forward import ForwardBatch
from remask.loading.exercise import TASKS, exercise
from remask.runtimes.buffered import BufferedRuntime
from remask.sampling import SamplingRequest, SamplingResult
from remask_build import BuildError
from remask_export import Bundle

# How far below the reference's best logit a top token may be, and still count as a near tie.
MARGINS = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.5, "fp8": 1.0}
LEAST_AGREEMENT = 0.98


class Agreement(NamedTuple):
    # For each row, the reference's best logit minus its logit for the candidate's top token.
    gaps: np.ndarray

    def within(self, margin: float) -> float:
        return float(np.mean(self.gaps <= margin))


class _Mirror:
    """Runs each batch on both runtimes, and samples from the reference's logits."""

    def __init__(self, reference: BufferedRuntime, candidate: BufferedRuntime) -> None:
        self._reference, self._candidate = reference, candidate
        self.name, self.limits, self.is_asynchronous = candidate.name, candidate.limits, False
        self.gaps: list[np.ndarray] = []

    def run(self, batch: ForwardBatch) -> Any:
        expected, found = self._reference.run(batch), self._candidate.run(batch)
        device = self._reference.device
        with device.active():
            gaps = expected.amax(-1) - expected.gather(1, found.argmax(-1, keepdim=True))[:, 0]
            self.gaps.append(device.download(gaps.where(found.isfinite().all(-1), np.inf)).copy())
        return expected

    def sample(self, logits: Any, requests: Sequence[SamplingRequest]) -> list[SamplingResult]:
        return self._reference.sample(logits, requests)

    def copy_page(self, source: int, target: int) -> None:
        self._reference.copy_page(source, target)
        self._candidate.copy_page(source, target)

    def clear_pages(self, pages: Sequence[int]) -> None:
        self._reference.clear_pages(pages)
        self._candidate.clear_pages(pages)


def compare(
    bundle: Bundle,
    limits: Limits,
    reference: BufferedRuntime,
    candidate: BufferedRuntime,
    tasks: Sequence[str] = TASKS,
) -> Agreement:
    """Over the reference's own answers. Both must be on one device."""
    mirror = _Mirror(reference, candidate)
    exercise(bundle, limits, mirror, tasks)
    return Agreement(np.concatenate(mirror.gaps))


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
