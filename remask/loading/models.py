"""From what a user names (nothing, a hub id, a folder or a bundle) to a bundle."""

import logging
from functools import partial
from pathlib import Path

from remask_export import PRECISIONS, Adapter, Bundle, ModelError, Origin, export
from remask_export.adapter import ADAPTER_FILE
from remask_export.bundle import Calibrate
from remask_export.families import CAUSAL
from remask_export.files import home, slug
from remask_export.recognition import Recognised

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"

OWN_ADAPTER = "denoiser"  # the folder for it inside a fine-tuned checkpoint

_SHIPPED_ADAPTERS = Path(__file__).parent.parent / "adapters"


def pinned(model: str | Path, revision: str | None) -> str | None:
    """The default model is held at the revision that its adapter was trained on."""
    return revision or (DEFAULT_REVISION if model == DEFAULT_MODEL else None)


def adapter_home(origin: Origin) -> Path:
    """Where `remask adapt` writes unless told otherwise."""
    return home() / "adapters" / f"{slug(origin.model)}-{origin.fingerprint}"


def find_adapter(origin: Origin) -> Adapter | None:
    """The user's finished adapter for these weights, or the checkpoint's, or the one we ship."""
    made = sorted((home() / "adapters").glob(f"*-{origin.fingerprint}/{ADAPTER_FILE}"))
    beside = Path(origin.model).glob(f"{OWN_ADAPTER}/{ADAPTER_FILE}")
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
    output: Path | None = None,
    memory: int | None = None,
    calibrate: Calibrate | None = None,
) -> Bundle:
    """`adapter` is a path, True for the model's own if it has one, or False for none.

    A model that wouldn't fit in `memory` bytes is refused before it is downloaded.
    """
    model = model or DEFAULT_MODEL
    if Bundle.is_at(model):
        bundle = Bundle.open(model)
        agrees = precision in (None, bundle.recipe.precision) and family in (None, bundle.family)
        if revision or output or adapter is not True or not agrees:
            raise ModelError(
                f"{model} is a finished {bundle.recipe.precision} bundle: "
                "to export with other options, name the checkpoint"
            )
    else:
        named = None if isinstance(adapter, bool) else Adapter.open(adapter)
        precision = precision or "fp32"
        bundle = export(
            model,
            revision=pinned(model, revision),
            precision=precision,
            family=family,
            wants_adapter=adapter is not False,
            vet=partial(_check_fit, model, precision, memory),
            calibrate=calibrate,
            adapter_for=find_adapter if adapter is True else lambda origin: named,
            output=output,
        )
    return bundle


def mention_adapt(bundle: Bundle) -> None:
    if bundle.family == CAUSAL.name and not bundle.masks and bundle.recipe.wants_adapter:
        log.warning(
            "This autoregressive model has no adapter, so it drafts only by n-gram lookup. "
            "`remask adapt %s` turns it into a denoiser.",
            bundle.recipe.origin.model,
        )


def _check_fit(
    model: str | Path, precision: str, memory: int | None, recognised: Recognised
) -> None:
    """By the least that any runtime needs: our CPU kernels keep bf16 weights in 2 bytes."""
    stored = recognised.config.get("dtype") or recognised.config.get("torch_dtype")
    held = "bf16" if (precision, stored) == ("fp32", "bfloat16") else precision
    needed = recognised.architecture.parameters * PRECISIONS[held].bytes_a_weight
    if memory is not None and needed > memory:
        advice = "Try --precision int8, or" if precision == "fp32" else "Try"
        raise ModelError(
            f"not enough memory: {model} takes {needed / 1e9:.1f} GB in {precision}, "
            f"of {memory / 1e9:.1f} GB. {advice} a smaller model"
        )
