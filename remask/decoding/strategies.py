"""Picks and sets up the decoder that a request asks for."""

import math
from functools import lru_cache

from remask.bundle.bundle import Bundle
from remask.decoding import causal, device_decoders, masked
from remask.decoding.denoising import Plan
from remask.decoding.device_decoders import DeviceDrafter
from remask.decoding.drafters.base import AcceptanceStats, Drafter
from remask.decoding.drafters.bigrams import BigramTable
from remask.decoding.drafters.dflash import DFlashDrafter
from remask.decoding.drafters.draft_model import DenoiserDrafter, drafting_request
from remask.decoding.drafters.lookup import TextDrafter
from remask.decoding.editing import Editing, threshold_edit
from remask.decoding.renoising import entropy_bound
from remask.decoding.rules import Rule, certainty, confidence, even_schedule, time_schedule
from remask.decoding.scoring import with_prompt_logprobs
from remask.decoding.speculative import self_speculation
from remask.decoding.state import Decoder, DecodingState
from remask.forward import CAUSAL_GRID, MAX_DRAFT_WIDTH, BlockGrid
from remask.models.families import DFLASH, FAMILIES
from remask.program.caches import SPARE_POSITIONS
from remask.sampling import Sampler
from remask_client import InvalidRequest, Request

STRATEGIES = tuple(dict.fromkeys(s for family in FAMILIES for s in family.decoding.strategies))

_MOST_SCOPES = 1024
# What `reasoning_effort` makes of a lossy strategy's defaults: the power that its threshold is
# raised to, and the least tokens a pass.
_BY_EFFORT = {"instant": (4, 4), "low": (2, 2), "medium": (1, 1), "high": (0.25, 1)}


def draft_grid(drafter: Bundle) -> BlockGrid:
    """The grid on which a draft model commits its text. It must not move with the prompt."""
    decoding = drafter.decoding
    return (
        BlockGrid(decoding.block_size)
        if decoding.attention == "block" and drafter.family != DFLASH
        else CAUSAL_GRID
    )


# The `threshold` and `edit_threshold` of LLaDA2.1's Speed and Quality presets, and of its code.
_EDIT_PRESETS = {
    "instant": (0.5, 0.0),
    "low": (0.5, 0.0),
    "medium": (0.7, 0.5),
    "high": (0.95, 0.9),
}


def _edit_preset(request: Request) -> tuple[float, float]:
    return _EDIT_PRESETS[request.reasoning_effort or "medium"]


def _hand_over(state: DecodingState, on_host: Decoder, on_device: Decoder) -> Decoder:
    """A grammar can end early, as that of token healing does after the answer's first token."""
    result = None
    while not state.can_run_ahead:
        try:
            step = on_host.send(result) if result else next(on_host)
        except StopIteration:
            return
        if not state.can_run_ahead:
            result = yield step
    yield from on_device


class Strategies:
    """A model's decoders, and the statistics that their drafters share."""

    def __init__(
        self,
        bundle: Bundle,
        drafter: Bundle | None = None,
        trees: bool = True,
        max_context: int | None = None,
        runs_ahead: bool = False,
    ) -> None:
        """`trees` can be off, since a GPU sums a tree's attention in another order."""
        self._drafter, self._runs_ahead = drafter, runs_ahead
        self._trees = trees and not bundle.architecture.program.takes_only_chains
        self._slots = (max_context or bundle.architecture.max_positions) + SPARE_POSITIONS
        self._of_drafter = Strategies(drafter) if drafter and drafter.family != DFLASH else None
        self._bundle, self._decoding = bundle, bundle.decoding
        self._bigrams = BigramTable(bundle.pairs())
        # By `Request.cache_scope`, since a reply's count of passes depends on these statistics.
        self._acceptance = lru_cache(_MOST_SCOPES)(lambda scope: AcceptanceStats())

    def start(self, state: DecodingState) -> tuple[Decoder, BlockGrid | None]:
        """The decoder, and the grid on which its text is committed: None under full attention."""
        decoder, grid = self._start(state)
        if not state.request.prompt_logprobs:
            return decoder, grid
        if "autoregressive" not in self._decoding.strategies:
            raise InvalidRequest(
                f"prompt_logprobs needs a causal model, and not {self._bundle.family}"
            )
        return with_prompt_logprobs(state, self._bundle.architecture.vocab, decoder), grid

    def unused_options(self, strategy: str, can_think: bool) -> dict[str, str]:
        """The decoding options that have no effect with this strategy, each with the reason."""
        is_exact = strategy in ("self_speculation", "autoregressive")
        has_masks, unused = self._decoding.mask_id is not None, {}
        if strategy != "self_speculation":
            unused["width"] = "Only for self_speculation"
        if not strategy.startswith("threshold"):
            unused["threshold"] = "Only for threshold strategies"
        if strategy == "autoregressive":
            unused["block_size"] = "This strategy has no blocks"
        elif is_exact and (self._drafter or not (has_masks or self._bundle.masks)):
            unused["block_size"] = "This model drafts without masks"
        if is_exact:
            unused |= dict.fromkeys(["steps", "remask_threshold"], "This strategy is exact")
        elif strategy in ("entropy_bound", "threshold_edit"):
            unused["remask_threshold"] = "This strategy revises by itself"
        elif not has_masks:
            unused |= dict.fromkeys(["steps", "remask_threshold"], "Not for an adapted model")
        if is_exact and not can_think:
            unused["reasoning_effort"] = "This model doesn't think"
        return unused

    def _start(self, state: DecodingState) -> tuple[Decoder, BlockGrid | None]:
        request, decoding = state.request, self._decoding
        strategy = decoding.strategies[0] if request.strategy is None else request.strategy
        if strategy not in decoding.strategies:
            problem = f"{self._bundle.family} has no" if strategy in STRATEGIES else "unknown"
            choices = ", ".join(decoding.strategies)
            raise InvalidRequest(f"{problem} strategy {strategy!r:.40}: use {choices}")
        sampler = Sampler(request, state.prompt_length, decoding.mask_id)
        if request.min_tokens:
            sampler.hold_back(state.stop_ids, self._bundle.architecture.vocab)
        if strategy == "autoregressive":
            on_host = causal.autoregressive(state, sampler)
            on_device = device_decoders.autoregressive(state, sampler)
            return self._on_device_once_able(state, on_host, on_device), CAUSAL_GRID
        if strategy == "self_speculation" and (decoding.mask_id is None or self._drafter):
            return self._speculative(state, sampler), CAUSAL_GRID
        if strategy == "entropy_bound":
            return self._renoising(state, sampler), CAUSAL_GRID
        if decoding.mask_id is None:
            return self._threshold_on_adapter(state, sampler), CAUSAL_GRID

        plan = self._plan(state, strategy, decoding.mask_id)
        is_full = decoding.attention == "full"
        if not is_full and decoding.whole_blocks and plan.block_size > SPARE_POSITIONS:
            raise InvalidRequest(
                f"block_size can be at most {SPARE_POSITIONS} for {self._bundle.family}"
            )
        if strategy == "self_speculation":
            size = min(plan.block_size, request.width or plan.block_size)
            on_host = causal.draft_then_verify(state, sampler, size, plan.mask_id)
            if size > MAX_DRAFT_WIDTH:
                return on_host, CAUSAL_GRID
            on_device = device_decoders.draft_then_verify(state, sampler, size, plan.mask_id)
            return self._on_device_once_able(state, on_host, on_device), CAUSAL_GRID
        state.max_passes = request.steps or math.inf
        if is_full:
            dual_cache = strategy == "threshold_dual_cache"
            return masked.full_attention(state, sampler, plan, decoding, dual_cache), None
        _, committed = masked.grids(decoding, plan.block_size, state.prompt_length)
        if strategy == "threshold_edit":
            given, steps = request.edit_threshold, request.max_post_steps
            editing = Editing(_edit_preset(request)[1] if given is None else given, steps)
            return threshold_edit(state, sampler, plan, editing), committed
        return masked.by_blocks(state, sampler, plan, decoding), committed

    def _speculative(self, state: DecodingState, sampler: Sampler) -> Decoder:
        request, acceptance = state.request, self._acceptance(state.request.cache_scope)
        # A draft model's tokens are worth more than masks, which take positions from them.
        masks = 0 if self._drafter else self._masks(request)
        from_text = TextDrafter(sampler, self._bigrams, acceptance, masks, request.copy_guesses)
        drafter: Drafter = from_text
        if own := self._of_drafter:
            vocab = self._bundle.architecture.vocab
            drafter = DenoiserDrafter(
                lambda s: own.start(s)[0], from_text, sampler, acceptance, vocab, self._trees
            )
        elif self._drafter and (mask_id := self._drafter.decoding.mask_id) is not None:
            size = self._drafter.decoding.block_size
            drafter = DFlashDrafter(size, mask_id, from_text, sampler, acceptance)
        on_host = self_speculation(state, sampler, drafter, from_text.mask_rates)
        on_gpu = self._device_drafter(state, sampler) if self._runs_ahead else None
        # The host corrects an adapter's masks by its bigram counts, which gains more than the wait.
        if masks or (self._drafter and not on_gpu):
            return on_host
        on_device = device_decoders.self_speculation(state, sampler, on_gpu, acceptance)
        return self._on_device_once_able(state, on_host, on_device)

    def _device_drafter(self, state: DecodingState, sampler: Sampler) -> DeviceDrafter | None:
        """None for a drafter that makes trees, or that needs the host between its passes."""
        if not (drafter := self._drafter):
            return None
        decoding = drafter.decoding
        masks = [] if decoding.mask_id is None else [decoding.mask_id] * (decoding.block_size - 1)
        if drafter.family == DFLASH:
            return DeviceDrafter(sampler, masks)
        if self._trees or drafter.masks or decoding.strategies[0] != "self_speculation":
            return None
        own = Sampler(drafting_request(sampler), state.prompt_length, decoding.mask_id)
        return DeviceDrafter(own, masks, gate=True)

    def _on_device_once_able(
        self, state: DecodingState, on_host: Decoder, on_device: Decoder
    ) -> Decoder:
        return _hand_over(state, on_host, on_device) if self._runs_ahead else on_host

    def _renoising(self, state: DecodingState, sampler: Sampler) -> Decoder:
        request, settings = state.request, dict(self._decoding.renoising)
        _, pace = _BY_EFFORT[request.reasoning_effort or "medium"]
        usual_steps = math.ceil(settings["max_denoising_steps"] / pace)
        settings["max_denoising_steps"] = request.steps_per_block or usual_steps
        if request.entropy_bound is not None:
            settings["entropy_bound"] = request.entropy_bound
        state.max_passes = request.steps or math.inf
        size, vocab = (
            request.block_size or self._decoding.block_size,
            self._bundle.architecture.vocab,
        )
        return entropy_bound(state, sampler, settings, size, vocab, self._slots)

    def _masks(self, request: Request) -> int:
        return min(request.block_size or self._bundle.masks, self._bundle.masks)

    def _threshold_on_adapter(self, state: DecodingState, sampler: Sampler) -> Decoder:
        request, masks = state.request, self._masks(state.request)
        if not masks:
            raise InvalidRequest("threshold needs an adapter: `remask adapt` makes one")
        if request.remask_threshold:
            raise InvalidRequest(
                "an adapter can't retry a token: self_speculation corrects every error"
            )
        return causal.threshold(state, sampler, masks, self._threshold(request))

    def _plan(self, state: DecodingState, strategy: str, mask_id: int) -> Plan:
        request, decoding = state.request, self._decoding
        room = max(state.room, 1)  # `apply` often leaves the model nothing to write
        block_size = request.block_size or decoding.block_size
        if request.steps and not request.block_size and decoding.attention == "full":
            block_size = max(block_size, math.ceil(room / request.steps))
        if strategy == "entropy":
            rule = Rule(certainty, time_schedule)
            block_size = min(request.block_size or room, room)
        elif strategy == "low_confidence":
            rule = Rule(confidence, even_schedule)
        elif strategy == "threshold_edit" and request.threshold is None:
            rule = Rule(confidence, even_schedule, _edit_preset(request)[0])
        else:
            rule = Rule(confidence, even_schedule, self._threshold(request))
        steps = request.steps and math.ceil(request.steps * block_size / room)
        _, pace = _BY_EFFORT[request.reasoning_effort or "medium"]
        usual = block_size if strategy.startswith("threshold") else math.ceil(block_size / pace)
        has_grammar = state.constraint and state.constraint.has_grammar  # it remasks by itself
        return Plan(
            rule,
            mask_id,
            block_size,
            min(request.sub_block_size or decoding.sub_block_size or block_size, block_size),
            request.steps_per_block or steps or usual,
            0 if has_grammar else request.remask_threshold,
            decoding.seeded,
            decoding.shifted,
            self._runs_ahead,
        )

    def _threshold(self, request: Request) -> float:
        power, _ = _BY_EFFORT[request.reasoning_effort or "medium"]
        return self._decoding.threshold**power if request.threshold is None else request.threshold
