"""Exports a head in the reading of its config that drafts best, and remembers which that is."""

import hashlib
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from remask.bundle.bundle import Bundle, open_intact
from remask.bundle.files import home
from remask_export.draft_head import disputed_points, export_head
from remask_export.writer import EXPORTER_VERSION

log = logging.getLogger(__name__)

_CLEARLY_BETTER = 1.1

Measure = Callable[[Bundle], float]  # gives a head's tokens a pass with its target


def remembered_head(model: str | Path, target: Bundle, precision: str) -> Bundle | None:
    """What `export_best_reading` last gave. Finding it needs neither the hub nor a measurement."""
    marks = home().glob(f"heads/*/{_mark(model, target, precision)}")
    return next(filter(None, (open_intact(mark.parent) for mark in marks)), None)


def export_best_reading(
    model: str | Path, target: Bundle, precision: str, measure: Measure
) -> Bundle:
    """The disputed points are settled one by one, so at most two readings are on the disk."""
    best, flipped = export_head(model, target, precision), list[str]()
    points = disputed_points(model, target)
    most = measure(best) if points else 0
    for point in points:
        other = export_head(model, target, precision, [*flipped, point])
        is_better = (tokens := measure(other)) > _CLEARLY_BETTER * most
        message = "%s, %s: %.2f tokens a pass in the usual reading, %.2f in the other. Keeping %s"
        log.info(message, model, point, most, tokens, "the other" if is_better else "the usual")
        shutil.rmtree(best.path if is_better else other.path)
        if is_better:
            best, most, flipped = other, tokens, [*flipped, point]
    (best.path / _mark(model, target, precision)).touch()
    return best


def _mark(model: str | Path, target: Bundle, precision: str) -> str:
    """The name of an empty file in the chosen bundle. It changes with a local head's files."""
    files = sorted(Path(model).expanduser().resolve().glob("*"))
    source = [(str(each), each.lstat().st_mtime_ns) for each in files] or str(model)
    facts = repr((EXPORTER_VERSION, source, target.recipe, precision))
    return f"chosen-{hashlib.sha256(facts.encode()).hexdigest()[:12]}"
