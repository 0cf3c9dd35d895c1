"""Finds a model's drafter, and checks that the two belong together."""

import logging
from pathlib import Path

from remask.bundle.bundle import Bundle
from remask.errors import ModelError
from remask.loading.models import DEFAULT_MODEL, prepare_bundle
from remask.models.head_config import IsDraftHead
from remask.text.encoder import Encoder
from remask_export.draft_head import export_head, export_mtp

log = logging.getLogger(__name__)

BUILT_IN = "mtp"  # as a drafter's name, the layer that comes with the model
# The drafter that a hub model gets with no flag, by the model's id in lower case.
KNOWN_DRAFTERS = {
    "huggingfacetb/smollm2-360m-instruct": DEFAULT_MODEL,
    "huggingfacetb/smollm2-1.7b-instruct": DEFAULT_MODEL,
}


def prepare_drafter(
    drafter: str | Path | bool | None, target: Bundle, on_cpu: bool
) -> Bundle | None:
    """`drafter` is a hub id or a folder, True or None for the known one, or False for none."""
    if drafter is False:
        return None
    if drafter is not True and drafter is not None:
        precision = target.recipe.precision
        return _prepare(drafter, target, {"int4": "int8", "fp8": "bf16"}.get(precision, precision))
    known = KNOWN_DRAFTERS.get(target.recipe.origin.model.lower())
    if not known:
        return None
    try:  # a draft's precision changes no answer, so it is the fastest that drafts well
        precision = "int8" if on_cpu else target.recipe.precision.replace("fp8", "bf16")
        return _prepare(known, target, precision)
    except ModelError as error:
        log.warning("Going on without the drafter %s: %s", known, error)
        return None


def _prepare(model: str | Path, target: Bundle, precision: str) -> Bundle:
    if "self_speculation" not in target.decoding.strategies:
        raise ModelError(
            f"a {target.family} model can't verify drafts, since its attention is not causal: "
            "leave out the drafter"
        )
    if model == BUILT_IN and not Path(model).exists():
        return export_mtp(target, precision)
    try:
        drafter = prepare_bundle(model, precision=None if Bundle.is_at(model) else precision)
    except IsDraftHead:
        return _prepare_head(model, target, precision)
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


def _prepare_head(model: str | Path, target: Bundle, precision: str) -> Bundle:
    if not Bundle.is_at(model):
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
