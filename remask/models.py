"""From what a user names (nothing, a hub id, a folder or a bundle) to a bundle."""

from pathlib import Path

from remask_export import Adapter, Bundle, ModelError, Origin, export
from remask_export.adapter import ADAPTER_FILE
from remask_export.files import home, slug

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"

_SHIPPED_ADAPTERS = Path(__file__).parent / "adapters"


def pinned(model: str | Path, revision: str | None) -> str | None:
    """The default model is held at the revision that its adapter was trained on."""
    return revision or (DEFAULT_REVISION if model == DEFAULT_MODEL else None)


def adapter_home(origin: Origin) -> Path:
    """Where `remask adapt` writes unless told otherwise."""
    return home() / "adapters" / f"{slug(origin.model)}-{origin.fingerprint}"


def find_adapter(origin: Origin) -> Adapter | None:
    """The user's finished adapter for these weights, or else the one that we ship."""
    made = sorted((home() / "adapters").glob(f"*-{origin.fingerprint}/{ADAPTER_FILE}"))
    for path in (*made, *_SHIPPED_ADAPTERS.glob(f"*/{ADAPTER_FILE}")):
        adapter = Adapter.open(path)
        if adapter.base.fingerprint == origin.fingerprint:
            return adapter
    return None


def prepare(
    model: str | Path | None = None,
    *,
    revision: str | None = None,
    precision: str | None = None,
    adapter: str | Path | bool = True,
    output: Path | None = None,
) -> Bundle:
    """`adapter` is a path, True for the model's own if it has one, or False for none."""
    model = model or DEFAULT_MODEL
    if Bundle.is_at(model):
        bundle = Bundle.open(model)
        same_precision = precision in (None, bundle.recipe.precision)
        if revision or output or adapter is not True or not same_precision:
            raise ModelError(
                f"{model} is a finished {bundle.recipe.precision} bundle: "
                "to export with other options, name the checkpoint"
            )
        return bundle
    named = None if isinstance(adapter, bool) else Adapter.open(adapter)
    return export(
        model,
        revision=pinned(model, revision),
        precision=precision or "fp32",
        adapter_for=find_adapter if adapter is True else lambda origin: named,
        output=output,
    )
