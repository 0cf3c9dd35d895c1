"""What serving a model here would take, from its config and its list of files alone."""

from collections.abc import Mapping
from pathlib import Path

from remask.bundle.bundle import Bundle
from remask.errors import ModelError
from remask.loading.devices import open_device
from remask.loading.models import default_precision, fitting_precision, pinned
from remask.loading.selection import Choice, batch_invariant, choices_for
from remask.runtimes.machine import usable_memory
from remask.runtimes.native.library import load_library
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.detect import Recognised
from remask_export.checkpoint.disk import check_room, first_start_needs


class _Seen(ModelError):
    """Ends the opening of a checkpoint before its weights."""


def verdict_on(model: str, revision: str | None, family: str | None) -> dict[str, str]:
    """Raises `ModelError`, with the remedy, if it is unsupported or does not fit."""
    if Bundle.is_at(model):
        bundle = Bundle.open(model)
        choice = _first_choice(bundle.recipe.precision)
        return {"Family": bundle.family, "Verdict": f"a bundle, for {choice}"}

    def stop(recognised: Recognised, download: Mapping[Path, int]) -> None:
        raise _Seen(recognised, download)

    try:
        Checkpoint.open(model, pinned(model, revision), family, vet_download=stop)
    except _Seen as seen:
        recognised, download = seen.args
    choice = _first_choice(None)
    memory = open_device(choice.gpu).free_memory() if choice.gpu else usable_memory()
    first = default_precision(recognised, choice.precision)
    precision = fitting_precision(model, recognised, first, memory, not choice.gpu)
    size, a = recognised.bytes_in(precision), recognised.architecture
    if missing := sum(download.values()):
        check_room(model, first_start_needs(recognised, precision, download, with_engines=False))
    facts = {"Family": recognised.family.name, "Parameters": f"{a.parameters / 1e9:.2f} billion"}
    if a.experts:
        facts["Parameters"] += f", of which a position uses {a.active_parameters / 1e9:.2f}"
    if recognised.quantisation:
        facts["Published in"] = str(recognised.quantisation)
    return facts | {
        "Disk": f"{missing / 1e9:.1f} GB to download, and a bundle of {size / 1e9:.1f} GB",
        "Memory": f"{size / 1e9:.1f} GB of weights, of {memory / 1e9:.1f} GB",
        "Verdict": f"supported, and it fits: {choice._replace(precision=precision)}",
    }


def _first_choice(precision: str | None) -> Choice:
    return next(filter(_has_libraries, batch_invariant(choices_for("auto", None, precision))))


def _has_libraries(choice: Choice) -> bool:
    try:
        if choice.runtime == "native":
            load_library()
        if choice.gpu:
            open_device(choice.gpu).kernels()
    except (ModelError, RuntimeError):
        return False
    return True
