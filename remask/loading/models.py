"""From what a user names (nothing, a hub id, a folder, a GGUF file or a bundle) to a bundle."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from remask.bundle.bundle import Bundle, Origin
from remask.bundle.files import home, slug
from remask.errors import ModelError
from remask.loading import calibration
from remask.loading.pairs import automatic_drafters
from remask.models.families import DFLASH
from remask.models.head_config import IsDraftHead
from remask_export.adapter import ADAPTER_FILE, Adapter
from remask_export.checkpoint.detect import Recognised
from remask_export.checkpoint.hub import OWN_ADAPTER_FILE, snapshots_of
from remask_export.exporter import export, why_no_adapter
from remask_export.writer import Calibrate

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"

OWN_ADAPTER = Path(OWN_ADAPTER_FILE).parent.name  # the folder for it inside a fine-tuned checkpoint

_SHIPPED_ADAPTERS = Path(__file__).parent.parent / "adapters"
_WEIGHTS_SHARE = 0.75  # of memory, in a precision that we choose: the rest is for the KV cache


class _ExportIn(ModelError):
    """Stops an export before its download. Its argument is the precision to export instead."""


def pinned(model: str | Path, revision: str | None) -> str | None:
    """The default model is held at the revision that its adapter was trained on."""
    return revision or (DEFAULT_REVISION if model == DEFAULT_MODEL else None)


def adapter_home(origin: Origin) -> Path:
    """Where `remask adapt` writes unless told otherwise."""
    return home() / "adapters" / f"{slug(origin.model)}-{origin.fingerprint}"


def head_home(origin: Origin) -> Path:
    """Where `remask adapt --drafter` writes unless told otherwise."""
    return home() / "drafters" / f"{slug(origin.model)}-{origin.fingerprint}"


def find_adapter(origin: Origin) -> Adapter | None:
    """The user's finished adapter for these weights, or the checkpoint's, or the one we ship."""
    made = sorted((home() / "adapters").glob(f"*-{origin.fingerprint}/{ADAPTER_FILE}"))
    folder = Path(origin.model)
    if not folder.is_absolute() and origin.model != DEFAULT_MODEL:  # the hub is slow to import
        folder = snapshots_of(origin.model) / origin.revision
    beside = folder.glob(OWN_ADAPTER_FILE)
    for path in (*made, *beside, *_SHIPPED_ADAPTERS.glob(f"*/{ADAPTER_FILE}")):
        adapter = Adapter.open(path)
        if adapter.base.fingerprint == origin.fingerprint:
            return adapter
    return None


def prepare_bundle(
    model: str | Path | None = None,
    *,
    revision: str | None = None,
    precision: str | None = None,
    adapter: str | Path | bool | None = None,
    family: str | None = None,
    hf_overrides: Mapping[str, Any] | None = None,
    output: Path | None = None,
    memory: int | None = None,
    calibrate: Calibrate | None = None,
    smaller_precisions: Sequence[str] = (),
    may_quantise: bool = False,
    with_engines: bool = False,
    keeps_four_bits: bool = False,
    vet: Callable[[Recognised, str], None] = lambda recognised, precision: None,
) -> Bundle:
    """Open a bundle, or find or export that of a checkpoint.

    `adapter` is a path, False for none, or else the model's own if it has one. A model that
    wouldn't fit in `memory` bytes is refused before it is downloaded. With `may_quantise`, it first
    gets the best of `smaller_precisions` that fits. With `keeps_four_bits`, an AWQ or GPTQ
    checkpoint is not converted to FP8. `vet` can refuse it too, given its final precision.
    """
    model, adapter = model or DEFAULT_MODEL, True if adapter is None else adapter
    if Bundle.is_at(model):
        bundle = Bundle.open(model)
        if bundle.family == DFLASH:
            raise IsDraftHead(model)
        agrees = precision in (None, bundle.recipe.precision) and family in (None, bundle.family)
        if hf_overrides and hf_overrides != json.loads(bundle.recipe.overrides or "{}"):
            agrees = False
        if revision or output or adapter is not True or not agrees:
            raise ModelError(
                f"{model} is a finished {bundle.recipe.precision} bundle: "
                "to export with other options, name the checkpoint"
            )
        return bundle

    named = None if isinstance(adapter, bool) else Adapter.open(adapter)
    export_in = partial(
        export,
        model,
        revision=pinned(model, revision),
        family=family,
        overrides=hf_overrides,
        wants_adapter=adapter is not False,
        calibrate=calibrate,
        measures=calibration,
        adapter_for=find_adapter if adapter is True else lambda origin: named,
        output=output,
        with_engines=with_engines,
    )
    wanted = precision or "fp32"

    def settle_precision(recognised: Recognised) -> None:
        offers_int8 = not precision or (may_quantise and "int8" in smaller_precisions)
        first = wanted
        if keeps_four_bits or not precision:
            first = default_precision(recognised, wanted, offers_int8)
        final = fitting_precision(
            model, recognised, first, memory, smaller_precisions, may_quantise
        )
        if final != first:
            size, room = recognised.bytes_in(first) / 1e9, (memory or 0) / 1e9
            message = "%s takes %.1f GB in %s, which leaves too little of %.1f GB: trying %s"
            log.warning(message, model, size, first, room, final)
        vet(recognised, final)
        if final != wanted:
            raise _ExportIn(final)

    try:
        return export_in(precision=wanted, vet=settle_precision)
    except _ExportIn as instead:
        return export_in(precision=instead.args[0])


def mention_adapt(bundle: Bundle) -> None:
    can_adapt = not why_no_adapter(bundle.architecture, bundle.family)
    has_drafter = automatic_drafters(bundle.recipe.origin.model, bundle.architecture)
    if can_adapt and not (bundle.masks or has_drafter) and bundle.recipe.wants_adapter:
        log.warning(
            "This autoregressive model has no adapter, so it drafts only by n-gram lookup. "
            "Give it a --drafter, or turn it into a denoiser with `remask adapt %s`.",
            bundle.recipe.origin.model,
        )


def default_precision(recognised: Recognised, devices_best: str, offers_int8: bool) -> str:
    """A bf16 bundle keeps a checkpoint's 4-bit weights, where FP8 would nearly double them.

    int8 adds next to no error to a quantised GGUF's, in about a quarter of fp32's memory.
    """
    method = recognised.quantisation and recognised.quantisation.method
    if method == "gguf" and offers_int8:
        return "int8"
    return "bf16" if method not in (None, "fp8") and devices_best == "fp8" else devices_best


def fitting_precision(
    model: str | Path,
    recognised: Recognised,
    first: str,
    memory: int | None,
    smaller: Sequence[str],
    may_quantise: bool,
) -> str:
    """Return `first` or, with `may_quantise`, the best of it and `smaller` that fits in `memory`.

    The error names one of `smaller` only if the model would fit in it.
    """
    if memory is None:
        return first
    if recognised.quantisation and recognised.quantisation.method == "mxfp4":
        may_quantise = False  # int4 would round the experts again, and save under a tenth
    *larger, last = dict.fromkeys((first, *smaller)) if may_quantise else (first,)
    for precision in larger:
        if recognised.bytes_in(precision) <= memory * _WEIGHTS_SHARE:
            return precision
    if (needed := recognised.bytes_in(last)) > memory:
        fitting = [each for each in smaller if recognised.bytes_in(each) < memory]
        other = f"--precision {fitting[0]}, or " if fitting else ""
        other += "a larger --tensor-parallel-size, or " * ("int8" not in smaller and bool(smaller))
        raise ModelError(
            f"not enough memory: {model} takes {needed / 1e9:.1f} GB in {last}, of "
            f"{memory / 1e9:.1f} GB. Try {other}a smaller model"
        )
    return last
