"""Exports a model's drafter, and checks that the two belong together."""

from pathlib import Path

from remask.bundle.bundle import Bundle
from remask.errors import ModelError
from remask.loading.models import prepare_bundle
from remask.loading.pairs import MTP
from remask.loading.readings import Measure, export_best_reading, remembered_head
from remask.models.head_config import IsDraftHead
from remask.text.encoder import Encoder
from remask_export.draft_head import export_head, export_mtp


def prepare_drafter(
    model: str | Path,
    target: Bundle,
    on_cpu: bool,
    measure: Measure | None = None,
    is_automatic: bool = False,
) -> Bundle:
    """Without `measure`, a head gets the usual reading of its config."""
    if "self_speculation" not in target.decoding.strategies:
        raise ModelError(
            f"a {target.family} model can't verify drafts, since its attention is not causal: "
            "leave out the drafter"
        )
    precision = target.recipe.precision
    precision = {"int4": "int8", "fp8": "bf16"}.get(precision, precision)
    if model == MTP and not Path(model).exists():
        return export_mtp(target, precision)
    if head := remembered_head(model, target, precision):
        return head
    try:  # a draft's precision changes no answer, so ours is the fastest that drafts well
        own = "int8" if on_cpu and is_automatic else precision
        drafter = prepare_bundle(model, precision=None if Bundle.is_at(model) else own)
    except IsDraftHead:
        return _prepare_head(model, target, precision, measure)
    decoding = drafter.decoding
    if decoding.attention == "full" or (
        decoding.attention == "block" and decoding.blocks_follow_prompt
    ):
        raise ModelError(
            f"{model} can't draft: a {drafter.family} model would compute the whole text again "
            "for every draft"
        )
    _check_vocabulary(model, drafter, target)
    return drafter


def _prepare_head(
    model: str | Path, target: Bundle, precision: str, measure: Measure | None
) -> Bundle:
    if not Bundle.is_at(model):
        if measure:
            return export_best_reading(model, target, precision, measure)
        return export_head(model, target, precision)
    head, base = Bundle.open(model), target.recipe.origin
    if (head.target_fingerprint, head.recipe.precision) != (base.fingerprint, precision):
        raise ModelError(
            f"the drafter {model} was exported in {head.recipe.precision} for a target with the "
            f"fingerprint {head.target_fingerprint}, but {base.model} has {base.fingerprint} and "
            f"needs {precision}: name {head.recipe.origin.model} instead"
        )
    return head


def _check_vocabulary(model: str | Path, drafter: Bundle, target: Bundle) -> None:
    """Each of the target's tokens must have the same id in the drafter, which may have more."""
    ours, theirs = (Encoder(each.vocabulary().tokenizer_json).vocab() for each in (target, drafter))
    differing = [token for token, id_ in ours.items() if theirs.get(token) != id_]
    differing = [token for token in differing if ours[token] != target.decoding.mask_id]
    if differing:
        token = min(differing, key=ours.__getitem__)
        found = f"has the id {theirs[token]}" if token in theirs else "is missing"
        raise ModelError(
            f"the drafter {model} has another vocabulary than {target.recipe.origin.model}: "
            f"{len(differing)} of {len(ours)} tokens differ. The target's token {ours[token]} is "
            f"{token!r}, which {found} in the drafter's {len(theirs)} tokens"
        )
