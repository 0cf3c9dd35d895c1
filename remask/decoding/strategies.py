"""Picks and sets up the decoder that a request asks for."""

import math

from remask.decoding import causal, masked
from remask.decoding.canvas import Canvas
from remask.decoding.denoising import Plan
from remask.decoding.guessing import Guesser, Lore
from remask.decoding.passes import CAUSAL_GRID, Decoder, Grid
from remask.decoding.predictions import Sampler
from remask.decoding.rules import Rule, certainty, confidence, even_schedule, time_schedule
from remask_client import InvalidRequest
from remask_export import FAMILIES, Bundle, Decoding
from remask_export.graph import SPARE_POSITIONS

STRATEGIES = tuple(dict.fromkeys(s for family in FAMILIES for s in family.decoding.strategies))

# What `reasoning_effort` makes of a lossy strategy's defaults: the power that its threshold is
# raised to, and the least tokens a pass.
_HASTE = {"instant": (4, 4), "low": (2, 2), "medium": (1, 1), "high": (0.25, 1)}


def start_decoder(canvas: Canvas, bundle: Bundle, lore: Lore) -> tuple[Decoder, Grid | None]:
    """The decoder, and the grid of what it commits: None if nothing is worth keeping."""
    request, decoding = canvas.request, bundle.decoding
    strategy = decoding.strategies[0] if request.strategy is None else request.strategy
    if strategy not in decoding.strategies:
        problem = f"{bundle.family} has no" if strategy in STRATEGIES else "unknown"
        choices = ", ".join(decoding.strategies)
        raise InvalidRequest(f"{problem} strategy {strategy!r:.40}: use {choices}")
    sampler = Sampler(request, canvas.prompt_length, decoding.mask_id)
    if strategy == "autoregressive":
        return causal.autoregressive(canvas, sampler), CAUSAL_GRID
    if decoding.mask_id is None:
        return _adapted(canvas, sampler, strategy, bundle, lore), CAUSAL_GRID

    plan = _plan(canvas, strategy, decoding, decoding.mask_id)
    if decoding.attention == "full":
        dual_cache = strategy == "threshold_dual_cache"
        return masked.whole_canvas(canvas, sampler, plan, decoding, dual_cache), None
    if decoding.whole_blocks and plan.block_size > SPARE_POSITIONS:
        raise InvalidRequest(f"block_size can be at most {SPARE_POSITIONS} for {bundle.family}")
    if strategy == "self_speculation":
        size = min(plan.block_size, request.width or plan.block_size)
        return causal.draft_then_check(canvas, sampler, size, plan.mask_id), CAUSAL_GRID
    _, settled = masked.grids(decoding, plan.block_size, canvas.prompt_length)
    return masked.by_blocks(canvas, sampler, plan, decoding), settled


def _adapted(
    canvas: Canvas, sampler: Sampler, strategy: str, bundle: Bundle, lore: Lore
) -> Decoder:
    request = canvas.request
    masks = min(request.block_size or bundle.masks, bundle.masks)
    if strategy == "self_speculation":
        guesser = Guesser(sampler, lore, masks, request.copy_guesses)
        return causal.self_speculation(canvas, sampler, guesser, request.width)
    if not masks:
        raise InvalidRequest("threshold needs an adapter: `remask adapt` makes one")
    if request.remask_threshold:
        raise InvalidRequest(
            "an adapter can't retry a token: self_speculation corrects every error"
        )
    return causal.threshold(canvas, sampler, masks, _threshold(canvas, bundle.decoding))


def _plan(canvas: Canvas, strategy: str, decoding: Decoding, mask_id: int) -> Plan:
    request = canvas.request
    block_size = request.block_size or decoding.block_size
    if strategy == "entropy":
        rule = Rule(certainty, time_schedule)
        block_size = min(request.block_size or canvas.room, canvas.room)
    elif strategy == "low_confidence":
        rule = Rule(confidence, even_schedule)
    else:
        rule = Rule(confidence, even_schedule, _threshold(canvas, decoding))
    steps = request.steps and math.ceil(request.steps * block_size / canvas.room)
    _, pace = _HASTE[request.reasoning_effort or "medium"]
    usual_steps = block_size if strategy.startswith("threshold") else math.ceil(block_size / pace)
    has_grammar = canvas.guide and canvas.guide.has_grammar  # which remasks by its own rule
    return Plan(
        rule,
        mask_id,
        block_size,
        min(request.sub_block_size or decoding.sub_block_size or block_size, block_size),
        request.steps_per_block or steps or usual_steps,
        0 if has_grammar else request.remask_threshold,
    )


def _threshold(canvas: Canvas, decoding: Decoding) -> float:
    request = canvas.request
    power, _ = _HASTE[request.reasoning_effort or "medium"]
    return decoding.threshold**power if request.threshold is None else request.threshold
