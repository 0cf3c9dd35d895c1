"""What serving a model here would take, from its config and its list of files alone."""

from collections.abc import Mapping
from pathlib import Path

from remask.bundle.bundle import Bundle
from remask.config import EngineConfig
from remask.engine.limits import gpu_reserve
from remask.errors import ModelError
from remask.loading.choices import Choice, choices_for
from remask.loading.devices import gpus_for, open_device
from remask.loading.models import default_precision, fitting_precision, pinned
from remask.loading.pairs import automatic_drafters, pair_of
from remask.models.architecture import Architecture
from remask.models.families import Decoding
from remask.program.ops import Program
from remask.runtimes.hardware import usable_memory
from remask.runtimes.memory import share_of_a_rank
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.detect import Recognised
from remask_export.exporter import check_room, first_start_needs

_H100_BYTES, _WEIGHTS_SHARE = 79 << 30, 0.95


class _StopBeforeWeights(ModelError):
    """Carries a checkpoint's description out of `Checkpoint.open`, before any download."""


def verdict_on(model: str, revision: str | None, family: str | None) -> dict[str, str]:
    """Facts to print. Raises `ModelError`, with a remedy, if the model can't be served here."""
    if Bundle.is_at(model):
        bundle = Bundle.open(model)
        choice = _first_choice(bundle.program(), bundle.recipe.precision)
        drafters = _drafters(bundle.recipe.origin.model, bundle.architecture, bundle.decoding)
        return {"Family": bundle.family, **drafters, "Verdict": f"a bundle, for {choice}"}

    def stop(recognised: Recognised, download: Mapping[Path, int]) -> None:
        raise _StopBeforeWeights(recognised, download)

    try:
        Checkpoint.open(model, pinned(model, revision), family, vet_download=stop)
    except _StopBeforeWeights as seen:
        recognised, download = seen.args
    choice = _first_choice(recognised.architecture.program, None)
    memory = open_device(choice.gpu).free_memory() if choice.gpu else usable_memory()
    first = default_precision(recognised, choice.precision, "int8" in choice.smaller_precisions)
    a, ranks = recognised.architecture, 1
    if choice.gpu:
        ranks = _gpus_needed(recognised, first, memory) or 1
        if ranks > (there := len(gpus_for(None))):
            raise ModelError(
                f"not enough memory: {model} takes {recognised.bytes_in(first) / 1e9:.1f} GB in "
                f"{first}, so it needs {ranks} of these GPUs, and this machine has {there}"
            )
        memory *= ranks
    precision = fitting_precision(
        model, recognised, first, memory, choice.smaller_precisions, not choice.gpu
    )
    size, flag = recognised.bytes_in(precision), f", with --tensor-parallel-size {ranks}"
    if missing := sum(download.values()):
        check_room(model, first_start_needs(recognised, precision, download, with_engines=False))
    facts = {"Family": recognised.family.name, "Parameters": f"{a.parameters / 1e9:.2f} billion"}
    if a.experts:
        facts["Parameters"] += f", of which a position uses {a.active_parameters / 1e9:.2f}"
    if state := a.program.layout.state:
        both = 2 * state.bytes_a_state(2 if choice.gpu else 4)
        facts["Recurrent state"] = f"{both / 1e6:.0f} MB for each running request"
    if recognised.quantisation:
        facts["Published in"] = str(recognised.quantisation)
    path = Path(model).expanduser()
    facts |= _drafters(
        str(path.absolute()) if path.exists() else model, a, recognised.family.decoding
    )
    return facts | {
        "GPUs": _on_h100s(recognised),
        "Disk": f"{missing / 1e9:.1f} GB to download, and a bundle of {size / 1e9:.1f} GB",
        "Memory": f"{size / 1e9:.1f} GB of weights, of {memory / 1e9:.1f} GB",
        "Verdict": f"supported, and it fits: {choice._replace(precision=precision)}"
        + flag * (ranks > 1),
    }


def _gpus_needed(recognised: Recognised, precision: str, memory: int) -> int | None:
    """The fewest that divide the model, and leave room for a KV cache."""
    a, room = recognised.architecture, _WEIGHTS_SHARE * memory
    room -= gpu_reserve(a)
    size = recognised.bytes_in(precision)
    return next((n for n in a.tensor_parallel_sizes() if size * share_of_a_rank(a, n) < room), None)


def _on_h100s(recognised: Recognised) -> str:
    precision = default_precision(recognised, "fp8", offers_int8=False)
    count = _gpus_needed(recognised, precision, _H100_BYTES)
    return f"{count or 'no number'} of 80 GB can hold it, in {precision}"


def _drafters(model: str, a: Architecture, decoding: Decoding) -> dict[str, str]:
    if "self_speculation" not in decoding.strategies:
        return {}
    facts = {
        "Drafter": ", or else ".join([*automatic_drafters(model, a), "copying from the context"])
    }
    others = pair_of(model).heads[1:]
    return facts | ({"With --drafter": ", ".join(others)} if others else {})


def _first_choice(program: Program, precision: str | None) -> Choice:
    config, reasons = EngineConfig(precision=precision), []
    for choice in choices_for(config):
        try:
            choice.load_libraries()
            reason = choice.spec.why_not(program, config)
        except (ModelError, RuntimeError) as error:
            reason = str(error)
        if not reason:
            return choice
        reasons.append(reason)
    raise ModelError(f"no runtime can run it: {'; '.join(dict.fromkeys(reasons))}")
