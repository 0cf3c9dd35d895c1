"""Decoders for a causal backbone, whose output at a position predicts the token after it.

The same goes for an adapter's masks. A backbone with a mask token predicts a mask in place.
"""

import math

from remask.decoding.prediction import RELIABLE_MATCH
from remask.decoding.state import Decoder, DecodingState
from remask.decoding.verifier import verify, verifying_pass
from remask.forward import ForwardPass, block_layout, text_layout
from remask.sampling import Sampler
from remask_client import Request

_SCORED_CHUNK = 128  # positions, each of which gets a row of logits


def autoregressive(state: DecodingState, sampler: Sampler) -> Decoder:
    """One token a pass: the baseline, and the text that `self_speculation` keeps."""
    while not state.finish_reason:
        verify(state, (yield verifying_pass(state, sampler, [], state.next_bitmask())))
        state.accept_forced()


def draft_then_verify(
    state: DecodingState, sampler: Sampler, block_size: int, mask_id: int
) -> Decoder:
    """`self_speculation` with a mask token: one pass drafts a block, and the next verifies it.

    They can't be one pass, since the block starts with the last token that verifying accepts.
    While the request's `prediction` holds, it replaces the drafting pass.
    """
    masks, layout = [mask_id] * (block_size - 1), block_layout(block_size, gate=True)
    while not state.finish_reason:
        count = min(block_size, state.room) - 1
        predicted = state.predicted(count)
        draft = list(predicted.tokens) if predicted.matched >= RELIABLE_MATCH else []
        if count and state.passes and not draft:
            state.canvas = [None] * count
            sampling = sampler.at_offsets(state.tokens, [], range(count), state.next_bitmask())
            block, rows = [state.tokens[-1], *masks], range(1, 1 + count)
            result = yield ForwardPass(len(state.tokens) - 1, block, layout, rows, sampling)
            draft = result.tokens(count)
        draft, bitmasks = state.constrain(draft)
        step = verifying_pass(state, sampler, draft, bitmasks)
        verify(state, (yield step), draft)
        state.accept_forced()


def threshold(state: DecodingState, sampler: Sampler, masks: int, confidence: float) -> Decoder:
    """Lossy: masks are accepted unverified, up to the first whose confidence is too low.

    The masks of a block are filled at once, so penalties count only the text before the block.
    """
    while not state.finish_reason:
        result = yield verifying_pass(state, sampler, [], state.next_bitmask(), masks)
        verify(state, result)
        for row in range(1, 1 + masks):
            if state.accept_forced() or state.finish_reason:
                break
            token = state.token_at(result, row)
            if math.exp(result.logprob(row)) < confidence or not state.allows(token.id):
                break
            state.accept(token)
        state.accept_forced()


def with_prompt_logprobs(state: DecodingState, vocab: int, decoder: Decoder) -> Decoder:
    """Score the prompt's tokens, and then run `decoder`.

    A bitmask forces each row to sample the prompt's next token, and leaves its logprob unchanged.
    """
    prompt = state.tokens[: state.prompt_length]
    sampler = Sampler(Request(prompt=[0], top_logprobs=state.request.top_logprobs), 0)
    for start in range(0, len(prompt) - 1, _SCORED_CHUNK):
        targets = prompt[start + 1 : start + 1 + _SCORED_CHUNK]
        ids, rows = prompt[start : start + len(targets)], range(len(targets))
        bitmasks = [(1 << token).to_bytes(-(-vocab // 32) * 4, "little") for token in targets]
        sampling = sampler.at_offsets([], [], rows, bitmasks)
        result = yield ForwardPass(
            start, ids, text_layout(start, len(ids)), rows, sampling, len(ids)
        )
        state.prompt_scores += [(result.logprob(row), result.top_logprobs(row)) for row in rows]
        state.passes = 0  # these are prefill
    yield from decoder
