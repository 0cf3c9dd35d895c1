"""From what a user names (nothing, a hub id, a folder or a bundle) to a bundle."""

import json
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from remask.bundle.bundle import Bundle, Origin
from remask.bundle.files import home, slug
from remask.errors import ModelError
from remask.models.dflash import IsDraftHead
from remask.models.families import CAUSAL, DFLASH
from remask_export.adapter import ADAPTER_FILE, Adapter
from remask_export.checkpoint.detect import Recognised
from remask_export.checkpoint.hub import OWN_ADAPTER_FILE, snapshots_of
from remask_export.exporter import export
from remask_export.writer import Calibrate

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"

OWN_ADAPTER = Path(OWN_ADAPTER_FILE).parent.name  # the folder for it inside a fine-tuned checkpoint

_SHIPPED_ADAPTERS = Path(__file__).parent.parent / "adapters"
_WEIGHTS_SHARE = 0.75  # of memory, in a precision that we choose: the rest is for the KV cache


class _Smaller(ModelError):
    """Its argument is the precision to export instead."""


def pinned(model: str | Path, revision: str | None) -> str | None:
    """The default model is held at the revision that its adapter was trained on."""
    return revision or (DEFAULT_REVISION if model == DEFAULT_MODEL else None)


def adapter_home(origin: Origin) -> Path:
    """Where `remask adapt` writes unless told otherwise."""
    return home() / "adapters" / f"{slug(origin.model)}-{origin.fingerprint}"


def head_home(origin: Origin) -> Path:
    """The same for `remask adapt --drafter`."""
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
    adapter: str | Path | bool = True,
    family: str | None = None,
    hf_overrides: Mapping[str, Any] | None = None,
    output: Path | None = None,
    memory: int | None = None,
    calibrate: Calibrate | None = None,
    may_quantise: bool = False,
    with_engines: bool = False,
    keeps_four_bits: bool = False,
) -> Bundle:
    """`adapter` is a path, True for the model's own if it has one, or False for none.

    A model that wouldn't fit in `memory` bytes is refused before it is downloaded. With
    `may_quantise`, it first gets the best integer precision that fits. With `keeps_four_bits`,
    an AWQ or GPTQ checkpoint is not converted to FP8.
    """
    model = model or DEFAULT_MODEL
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
    else:
        named = None if isinstance(adapter, bool) else Adapter.open(adapter)
        export_in = partial(
            export,
            model,
            revision=pinned(model, revision),
            family=family,
            overrides=hf_overrides,
            wants_adapter=adapter is not False,
            calibrate=calibrate,
            adapter_for=find_adapter if adapter is True else lambda origin: named,
            output=output,
            with_engines=with_engines,
        )
        chosen = precision or "fp32"

        def vet(recognised: Recognised) -> None:
            if keeps_four_bits and (own := default_precision(recognised, chosen)) != chosen:
                raise _Smaller(fitting_precision(model, recognised, own, memory, False))
            if (
                fitting := fitting_precision(model, recognised, chosen, memory, may_quantise)
            ) != chosen:
                size, room = recognised.bytes_in(chosen) / 1e9, (memory or 0) / 1e9
                message = "%s takes %.1f GB in %s, which leaves too little of %.1f GB: trying %s"
                log.warning(message, model, size, chosen, room, fitting)
                raise _Smaller(fitting)

        try:
            bundle = export_in(precision=chosen, vet=vet)
        except _Smaller as smaller:
            bundle = export_in(precision=smaller.args[0])
    return bundle


def mention_adapt(bundle: Bundle) -> None:
    if bundle.family == CAUSAL.name and not bundle.masks and bundle.recipe.wants_adapter:
        log.warning(
            "This autoregressive model has no adapter, so it drafts only by n-gram lookup. "
            "Give it a --drafter, or turn it into a denoiser with `remask adapt %s`.",
            bundle.recipe.origin.model,
        )


def default_precision(recognised: Recognised, devices_best: str) -> str:
    """A bf16 bundle keeps a checkpoint's 4-bit weights, where FP8 would nearly double them."""
    has_four_bits = recognised.quantisation and recognised.quantisation.method != "fp8"
    return "bf16" if has_four_bits and devices_best == "fp8" else devices_best


def fitting_precision(
    model: str | Path, recognised: Recognised, first: str, memory: int | None, may_quantise: bool
) -> str:
    """By a bundle's size, which is the least that any runtime needs."""
    *larger, last = (first, "int8", "int4") if may_quantise else (first,)
    for precision in larger:
        if memory is None or recognised.bytes_in(precision) <= memory * _WEIGHTS_SHARE:
            return precision
    if memory is not None and (needed := recognised.bytes_in(last)) > memory:
        smaller = {"fp32": "int8", "int8": "int4", "bf16": "fp8"}.get(last)
        other = f"--precision {smaller}, or " if smaller else ""
        raise ModelError(
            f"not enough memory: {model} takes {needed / 1e9:.1f} GB in {last}, of "
            f"{memory / 1e9:.1f} GB. Try {other}a smaller model"
        )
    return last
