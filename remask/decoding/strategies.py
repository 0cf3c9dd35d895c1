"""Picks and sets up the decoder that a request asks for."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from remask.bundle.bundle import Bundle
from remask.decoding import causal, device_decoders, masked
from remask.decoding.denoising import (
    Plan,
    Rule,
    certainty,
    confidence,
    even_schedule,
    time_schedule,
)
from remask.decoding.device_decoders import DeviceDrafter
from remask.decoding.drafters.base import AcceptanceStats, Drafter
from remask.decoding.drafters.counts import DraftCounts
from remask.decoding.drafters.dflash import Block, DFlashDrafter
from remask.decoding.drafters.draft_model import DenoiserDrafter, drafting_request
from remask.decoding.drafters.lookup import BigramTable, TextDrafter
from remask.decoding.renoising import entropy_bound
from remask.decoding.speculative import self_speculation
from remask.decoding.state import Decoder, DecodingState
from remask.forward import CAUSAL_GRID, MAX_DRAFT_WIDTH, BlockGrid
from remask.models.families import DFLASH
from remask.program.caches import SPARE_POSITIONS
from remask.sampling import Sampler
from remask_client import InvalidRequest, Request

_MOST_SCOPES = 1024
# How `reasoning_effort` changes a lossy strategy's defaults: the power that its threshold is
# raised to, and the least tokens that a pass reveals.
_BY_EFFORT = {"instant": (4, 4), "low": (2, 2), "medium": (1, 1), "high": (0.25, 1)}
# The `threshold` and `edit_threshold` of LLaDA2.1's Speed and Quality presets, and of its code.
_EDIT_PRESETS = {
    "instant": (0.5, 0.0),
    "low": (0.5, 0.0),
    "medium": (0.7, 0.5),
    "high": (0.95, 0.9),
}
# The options that only some strategies read, and what users are told where one isn't read.
_WHY_UNUSED = {
    "width": "Only for self_speculation",
    "threshold": "Only for threshold strategies",
    "block_size": "This strategy has no blocks",
    "steps": "This strategy is exact",
    "remask_threshold": "This strategy revises by itself",
}


class Strategies:
    """Sets up a model's decoders, and holds the statistics that their drafters share."""

    def __init__(
        self,
        bundle: Bundle,
        drafter: Bundle | None = None,
        trees: bool = True,
        max_context: int | None = None,
        runs_ahead: bool = False,
    ) -> None:
        """Without `trees` all drafts are chains. On a GPU, trees are not batch-invariant."""
        self._drafter, self._runs_ahead = drafter, runs_ahead
        self._trees = trees and not bundle.architecture.program.takes_only_chains
        self._slots = (max_context or bundle.architecture.max_positions) + SPARE_POSITIONS
        self._of_drafter = Strategies(drafter) if drafter and drafter.family != DFLASH else None
        self._bundle, self._decoding = bundle, bundle.decoding
        self._vocab, self._bigrams = bundle.architecture.vocab, BigramTable(bundle.pairs())
        # By `Request.cache_scope`, since a reply's count of passes depends on these statistics.
        self._acceptance = lru_cache(_MOST_SCOPES)(lambda scope: AcceptanceStats())
        self.counts = DraftCounts()

    @property
    def names(self) -> list[str]:
        """The family's strategies that work with this bundle."""
        has_masks = self._decoding.mask_id is not None or self._bundle.masks
        return [name for name in self._decoding.strategies if has_masks or name != "threshold"]

    def start(self, state: DecodingState) -> tuple[Decoder, BlockGrid | None]:
        """The decoder, and the grid on which its text is committed: None under full attention."""
        request, decoding, family = state.request, self._decoding, self._bundle.family
        name = decoding.strategies[0] if request.strategy is None else request.strategy
        if name not in decoding.strategies:
            problem = f"{family} has no" if name in STRATEGIES else "unknown"
            choices = ", ".join(self.names)
            raise InvalidRequest(f"{problem} strategy {name!r:.40}: use {choices}", "strategy")
        sampler = Sampler(request, state.prompt_length, decoding.mask_id)
        if request.min_tokens:
            sampler.hold_back(state.stop_ids, self._vocab)
        decoder = STRATEGIES[name].decoder(self, state, sampler)
        if request.prompt_logprobs:
            if "autoregressive" not in decoding.strategies:
                raise InvalidRequest(
                    f"prompt_logprobs needs a causal model, and not {family}", "prompt_logprobs"
                )
            decoder = causal.with_prompt_logprobs(state, self._vocab, decoder)
        _, committed = masked.grids(decoding, self._block_size(request), state.prompt_length)
        return decoder, None if decoding.attention == "full" else committed

    def unused_options(self, strategy: str, can_think: bool) -> dict[str, str]:
        """The decoding options that have no effect with this strategy, each with the reason."""
        options, has_mask_token = STRATEGIES[strategy].options, self._decoding.mask_id is not None
        unused = {name: why for name, why in _WHY_UNUSED.items() if name not in options}
        if "steps" in unused:  # it is exact
            unused["remask_threshold"] = unused["steps"]
            if self._drafter or not (has_mask_token or self._bundle.masks):
                unused.setdefault("block_size", "This model drafts without masks")
            if not can_think:
                unused["reasoning_effort"] = "This model doesn't think"
        elif "remask_threshold" in options and not has_mask_token:
            unused |= dict.fromkeys(["steps", "remask_threshold"], "Not for an adapted model")
        return unused

    def _autoregressive(self, state: DecodingState, sampler: Sampler) -> Decoder:
        on_device = device_decoders.autoregressive(state, sampler)
        return self._on_device_once_able(state, causal.autoregressive(state, sampler), on_device)

    def _self_speculation(self, state: DecodingState, sampler: Sampler) -> Decoder:
        if (mask_id := self._decoding.mask_id) is None or self._drafter:
            return self._with_drafter(state, sampler)
        size = min(self._checked_block_size(state.request), state.request.width or SPARE_POSITIONS)
        on_host = causal.draft_then_verify(state, sampler, size, mask_id)
        if size > MAX_DRAFT_WIDTH:
            return on_host
        on_device = device_decoders.draft_then_verify(state, sampler, size, mask_id)
        return self._on_device_once_able(state, on_host, on_device)

    def _threshold(self, state: DecodingState, sampler: Sampler, dual: bool = False) -> Decoder:
        request = state.request
        power, _ = _BY_EFFORT[request.reasoning_effort or "medium"]
        threshold = _given_or(request.threshold, self._decoding.threshold**power)
        if self._decoding.mask_id is not None:
            plan = self._plan(state, Rule(confidence, even_schedule, threshold))
            return self._fill(state, sampler, plan, dual)
        if not (masks := self._adapter_masks(request)):
            raise InvalidRequest("threshold needs an adapter: `remask adapt` makes one", "strategy")
        if request.remask_threshold:
            raise InvalidRequest(
                "an adapter can't retry a token: self_speculation corrects every error",
                "remask_threshold",
            )
        return causal.threshold(state, sampler, masks, threshold)

    def _low_confidence(self, state: DecodingState, sampler: Sampler) -> Decoder:
        return self._fill(state, sampler, self._plan(state, Rule(confidence, even_schedule)))

    def _entropy(self, state: DecodingState, sampler: Sampler) -> Decoder:
        room = max(state.room, 1)
        block_size = min(state.request.block_size or room, room)
        plan = self._plan(state, Rule(certainty, time_schedule), block_size)
        return self._fill(state, sampler, plan)

    def _threshold_edit(self, state: DecodingState, sampler: Sampler) -> Decoder:
        request = state.request
        to_reveal, to_edit = _EDIT_PRESETS[request.reasoning_effort or "medium"]
        rule = Rule(confidence, even_schedule, _given_or(request.threshold, to_reveal))
        to_edit = _given_or(request.edit_threshold, to_edit)
        return masked.threshold_edit(state, sampler, self._plan(state, rule), to_edit)

    def _entropy_bound(self, state: DecodingState, sampler: Sampler) -> Decoder:
        request, settings = state.request, dict(self._decoding.renoising)
        _, pace = _BY_EFFORT[request.reasoning_effort or "medium"]
        usual_steps = math.ceil(settings["max_denoising_steps"] / pace)
        settings["max_denoising_steps"] = request.steps_per_block or usual_steps
        settings["entropy_bound"] = _given_or(request.entropy_bound, settings["entropy_bound"])
        state.max_passes = request.steps or math.inf
        size = self._block_size(request)
        return entropy_bound(state, sampler, settings, size, self._vocab, self._slots)

    def _with_drafter(self, state: DecodingState, sampler: Sampler) -> Decoder:
        """Speculation with drafts from the text, and from an adapter, a draft model or a head."""
        request, acceptance = state.request, self._acceptance(state.request.cache_scope)
        # A draft model's tokens are worth more than masks, which take positions from them.
        masks = 0 if self._drafter else self._adapter_masks(request)
        from_text = TextDrafter(sampler, self._bigrams, acceptance, masks, request.copy_guesses)
        drafter: Drafter = from_text
        if own := self._of_drafter:
            drafter = DenoiserDrafter(
                lambda s: own.start(s)[0],
                from_text,
                sampler,
                acceptance,
                self._vocab,
                self._trees,
                has_window=not self._runs_ahead,
            )
        elif self._drafter:
            drafter = DFlashDrafter(self._drafter, from_text, sampler, acceptance)
        on_host = self_speculation(state, sampler, drafter, from_text.mask_rates, self.counts)
        on_gpu = self._device_drafter(state, sampler) if self._runs_ahead else None
        # The host corrects an adapter's masks by its bigram counts, which gains more than the wait.
        if masks or (self._drafter and not on_gpu):
            return on_host
        on_device = device_decoders.self_speculation(
            state, sampler, on_gpu, acceptance, self.counts
        )
        return self._on_device_once_able(state, on_host, on_device)

    def _device_drafter(self, state: DecodingState, sampler: Sampler) -> DeviceDrafter | None:
        """None for a drafter that makes trees, or that needs the host between its passes."""
        if not (drafter := self._drafter):
            return None
        decoding, block = drafter.decoding, Block.of(drafter)
        if drafter.family == DFLASH:  # the scheduler must see a confidence before it picks a width
            is_confident = block.selection and block.selection.confidence
            return DeviceDrafter(sampler, block) if block.masks and not is_confident else None
        if self._trees or drafter.masks or decoding.strategies[0] != "self_speculation":
            return None
        if drafter.architecture.program.layout.state:
            return None
        own = Sampler(drafting_request(sampler), state.prompt_length, decoding.mask_id)
        return DeviceDrafter(own, block, gate=True)

    def _on_device_once_able(
        self, state: DecodingState, on_host: Decoder, on_device: Decoder
    ) -> Decoder:
        return _hand_over(state, on_host, on_device) if self._runs_ahead else on_host

    def _adapter_masks(self, request: Request) -> int:
        return min(request.block_size or self._bundle.masks, self._bundle.masks)

    def _block_size(self, request: Request) -> int:
        return request.block_size or self._decoding.block_size

    def _fill(
        self, state: DecodingState, sampler: Sampler, plan: Plan, dual_cache: bool = False
    ) -> Decoder:
        if self._decoding.attention == "full":
            return masked.full_attention(state, sampler, plan, self._decoding, dual_cache)
        return masked.by_blocks(state, sampler, plan, self._decoding)

    def _plan(self, state: DecodingState, rule: Rule, block_size: int = 0) -> Plan:
        request, decoding = state.request, self._decoding
        assert decoding.mask_id is not None
        state.max_passes = request.steps or math.inf
        room = max(state.room, 1)  # `apply` often leaves the model nothing to write
        block_size = block_size or self._checked_block_size(request)
        if request.steps and not request.block_size and decoding.attention == "full":
            block_size = max(block_size, math.ceil(room / request.steps))
        steps = request.steps and math.ceil(request.steps * block_size / room)
        _, pace = _BY_EFFORT[request.reasoning_effort or "medium"]
        usual = block_size if rule.threshold < math.inf else math.ceil(block_size / pace)
        has_grammar = state.constraint and state.constraint.has_grammar  # it remasks by itself
        return Plan(
            rule,
            decoding.mask_id,
            block_size,
            min(request.sub_block_size or decoding.sub_block_size or block_size, block_size),
            request.steps_per_block or steps or usual,
            0 if has_grammar else request.remask_threshold,
            decoding.seeded,
            decoding.shifted,
            self._runs_ahead,
        )

    def _checked_block_size(self, request: Request) -> int:
        """A whole last block can reach past the context, into the spare slots."""
        size, decoding = self._block_size(request), self._decoding
        if size > SPARE_POSITIONS and decoding.whole_blocks and decoding.attention != "full":
            raise InvalidRequest(
                f"block_size can be at most {SPARE_POSITIONS} for {self._bundle.family}",
                "block_size",
            )
        return size


class Strategy(NamedTuple):
    decoder: Callable[[Strategies, DecodingState, Sampler], Decoder]
    options: tuple[str, ...]  # those of `_WHY_UNUSED` that it reads


_BY_BLOCKS = ("block_size", "steps")
_BY_RANK = (*_BY_BLOCKS, "remask_threshold")
_BY_THRESHOLD = (*_BY_RANK, "threshold")
STRATEGIES = {
    "self_speculation": Strategy(Strategies._self_speculation, ("width", "block_size")),
    "autoregressive": Strategy(Strategies._autoregressive, ()),
    "threshold": Strategy(Strategies._threshold, _BY_THRESHOLD),
    "low_confidence": Strategy(Strategies._low_confidence, _BY_RANK),
    "threshold_dual_cache": Strategy(partial(Strategies._threshold, dual=True), _BY_THRESHOLD),
    "entropy": Strategy(Strategies._entropy, _BY_RANK),
    "threshold_edit": Strategy(Strategies._threshold_edit, (*_BY_BLOCKS, "threshold")),
    "entropy_bound": Strategy(Strategies._entropy_bound, _BY_BLOCKS),
}


def draft_grid(drafter: Bundle) -> BlockGrid:
    """The grid on which a draft model commits its text. It must not move with the prompt."""
    has_blocks = drafter.decoding.attention == "block" and drafter.family != DFLASH
    return BlockGrid(drafter.decoding.block_size) if has_blocks else CAUSAL_GRID


def _given_or(given: float | None, default: float) -> float:
    return default if given is None else given


def _hand_over(state: DecodingState, on_host: Decoder, on_device: Decoder) -> Decoder:
    """Decode on the host while a grammar applies. Token healing's ends after the first token."""
    result = None
    while not state.can_run_ahead:
        try:
            step = on_host.send(result) if result else next(on_host)
        except StopIteration:
            return
        if not state.can_run_ahead:
            result = yield step
    yield from on_device
