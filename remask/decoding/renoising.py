"""DiffusionGemma's decoder. It has no mask: a canvas starts as random tokens.

Each pass keeps the tokens of lowest entropy, and gives the other positions new random ones. It also
gets the last pass's distributions, as embeddings. Any token can change until the canvas ends.
"""

from collections.abc import Mapping

import numpy as np

from remask.decoding.state import Decoder, DecodingState, Token
from remask.forward import ForwardPass, canvas_layout
from remask.sampling import Bitmask, Sampler, SamplingResult


def entropy_bound(
    state: DecodingState,
    sampler: Sampler,
    settings: Mapping[str, float],
    size: int,
    vocab: int,
    slots: int,
) -> Decoder:
    """A canvas is whole whatever `max_tokens` is, unless that would take more than `slots`."""
    coolest, hottest = settings["t_min"], settings["t_max"]
    stable_passes = int(settings["stability_threshold"])
    while not state.finish_reason:
        start = len(state.tokens)
        places = np.arange(min(size, slots - start)) + (start - state.prompt_length)
        steps = int(min(settings["max_denoising_steps"], state.passes_for_block(size, size)))
        ids, rows = random_ids(sampler.seed, 0, places, vocab), range(len(places))
        earlier: list[list[int]] = []  # each pass's likeliest tokens
        result: SamplingResult | None = None
        state.canvas = [None] * min(len(rows), state.room)
        for step in range(steps):
            temperature = coolest + (hottest - coolest) * (steps - step) / steps
            # A grammar is applied along the last pass's tokens, as far as they follow it.
            bitmasks = state.constrain(earlier[-1] if earlier else [])[1][: len(rows)]
            sampling = sampler.with_fresh_noise(state.tokens, [], len(rows), bitmasks)
            result = yield ForwardPass(
                start,
                ids.tolist(),
                canvas_layout(len(rows)),
                rows,
                sampling._replace(logit_scale=1 / temperature),
                conditioning=result.soft_embeddings() if result else None,
            )
            masks = [*sampling.bitmasks, *[None] * (len(rows) - len(sampling.bitmasks))]
            best = [_likeliest(sampler, result, row, masks[row]) for row in rows]
            entropies = np.array([result.entropy(row) for row in rows])
            order = entropies.argsort(kind="stable")
            kept = order[entropies[order].cumsum() - entropies[order] <= settings["entropy_bound"]]
            ids = random_ids(sampler.seed, step + 1, places, vocab)
            ids[kept] = [result.token(row) for row in kept]
            is_stable = earlier[len(earlier) - stable_passes :] == [best] * stable_passes
            earlier.append(best)
            if is_stable and entropies.mean() < settings["confidence_threshold"]:
                break
            state.canvas = best[: state.room]
        assert result
        state.accept_while_allowed([_token(state, result, row, best[row]) for row in rows])


def random_ids(seed: int, passes: int, places: np.ndarray, vocab: int) -> np.ndarray:
    """SplitMix64 of each place in the answer, and of the passes that its canvas has had."""
    counters = places.astype(np.uint64) + np.uint64((passes << 32) + 1)
    z = counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> np.uint64(shift)) * np.uint64(multiplier)
    return ((z ^ z >> np.uint64(31)) % np.uint64(vocab)).astype(np.int64)


def _likeliest(sampler: Sampler, result: SamplingResult, row: int, bitmask: Bitmask) -> int:
    """The token that the answer takes: the likeliest, or the sampled one if a grammar says so."""
    if sampler.is_greedy:
        return result.token(row)
    best, _ = result.likeliest(row)
    return best if not bitmask or bitmask[best // 8] >> best % 8 & 1 else result.token(row)


def _token(state: DecodingState, result: SamplingResult, row: int, id_: int) -> Token:
    drawn = state.token_at(result, row)
    if id_ == drawn.id:
        return drawn
    return drawn._replace(
        id=id_, logprob=result.likeliest(row)[1] if state.wants_logprobs else None
    )
