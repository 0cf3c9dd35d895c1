"""Runs two runtimes on the same passes, and compares their top tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from remask.decoding.predictions import Predictions, Question
from remask.engine.limits import Limits
from remask.engine.setup.exercise import TASKS, exercise
from remask.runtimes.base import Batch
from remask.runtimes.buffered import BufferedRuntime
from remask_build import BuildError
from remask_export import Bundle

# How far below the reference's best logit a top token may be, and still count as a near tie.
MARGINS = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.5, "fp8": 1.0}
LEAST_AGREEMENT = 0.98


class Agreement(NamedTuple):
    # For each read, how far the candidate's top token is below the reference's, by the latter.
    gaps: np.ndarray

    def within(self, margin: float) -> float:
        return float(np.mean(self.gaps <= margin))


class _Pair(NamedTuple):
    reference: Any
    candidate: Any
    nbytes: int


class _Mirror:
    """A runtime that follows the reference, and has the candidate do all the same."""

    def __init__(self, reference: BufferedRuntime, candidate: BufferedRuntime) -> None:
        self._reference, self._candidate = reference, candidate
        self.name, self.extent = candidate.name, candidate.extent
        self.gaps: list[np.ndarray] = []

    def run(self, batch: Batch) -> Any:
        expected, found = self._reference.run(batch), self._candidate.run(batch)
        device = self._reference.device
        with device.active():
            gaps = expected.amax(-1) - expected.gather(1, found.argmax(-1, keepdim=True))[:, 0]
            self.gaps.append(device.download(gaps.where(found.isfinite().all(-1), np.inf)).copy())
        return expected

    def predict(self, logits: Any, questions: Sequence[Question]) -> list[Predictions]:
        return self._reference.predict(logits, questions)

    def save(self, row: int, length: int) -> _Pair:
        saved = self._reference.save(row, length)
        return _Pair(saved, self._candidate.save(row, length), saved.nbytes)

    def restore(self, row: int, saved: _Pair, length: int) -> None:
        self._reference.restore(row, saved.reference, length)
        self._candidate.restore(row, saved.candidate, length)

    def clear(self, row: int) -> None:
        self._reference.clear(row)
        self._candidate.clear(row)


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
