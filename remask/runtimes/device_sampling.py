"""Samples on the device, so that only a few numbers for each row of logits come back."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from remask.runtimes.device import Device
from remask.runtimes.packed import split_table
from remask.sampling import CANDIDATES, SamplingRequest, SamplingResult

_WORD = 0xFFFFFFFF


def sample(
    device: Device, logits: Tensor, samplings: Sequence[SamplingRequest]
) -> list[SamplingResult]:
    """The one download at the end is the pass's only wait for the device."""
    vocab = logits.shape[1]
    tops = min(max(each.sampler.request.top_logprobs for each in samplings), vocab)
    with_rows = [sampling for sampling in samplings if sampling.noise_keys]  # not prefill chunks
    scores = _score(device, logits, with_rows) if with_rows else logits
    logprobs = logits.log_softmax(-1)
    tokens = scores.argmax(-1, keepdim=True)
    mean = entropy = logits.mean(-1, keepdim=True)  # not finite if any logit isn't
    if any(sampling.entropy for sampling in samplings):
        entropy = -(logprobs.exp() * logprobs).sum(-1, keepdim=True)
    columns = [tokens, logprobs.gather(1, tokens), entropy, mean]
    if tops:
        columns += reversed(logprobs.topk(tops))
    if any(sampling.candidate_rows for sampling in samplings):
        columns += reversed(scores.topk(min(CANDIDATES, vocab)))
    table = device.download(torch.cat([column.float() for column in columns], 1))
    return split_table(table, tops, samplings)


def _score(device: Device, logits: Tensor, samplings: Sequence[SamplingRequest]) -> Tensor:
    def by_row(values: Sequence[Any], dtype: type) -> Tensor:
        counts = [len(sampling.noise_keys) for sampling in samplings]
        return device.upload(np.repeat(np.array(values, dtype), counts)[:, None])

    samplers = [sampling.sampler for sampling in samplings]
    scores = logits.clone()
    if any(sampler.has_penalties for sampler in samplers):
        _penalise(device, scores, samplings)
    if any(any(sampling.bitmasks) for sampling in samplings):
        _forbid(device, scores, samplings)
    if samplers[0].mask_id is not None:
        scores[:, samplers[0].mask_id].fill_(-math.inf)
    if all(sampler.is_greedy for sampler in samplers):
        return scores
    scores /= by_row([1 if s.is_greedy else s.request.temperature for s in samplers], np.float32)
    vocab = logits.shape[1]
    top_k = [s.request.top_k if 0 < s.request.top_k < vocab else vocab for s in samplers]
    top_p = [s.request.top_p if s.request.top_p < 1 else 2 for s in samplers]
    if min(top_k) < vocab or min(top_p) < 1:
        scores = _truncate(scores, by_row(top_k, np.int64), by_row(top_p, np.float32))
    keys = [_key(each.sampler.seed, key) for each in samplings for key in each.noise_keys]
    noise = _gumbel(device.upload(np.array(keys, np.int64)), vocab)
    return scores + noise * by_row([not s.is_greedy for s in samplers], np.float32)


def _penalise(device: Device, scores: Tensor, samplings: Sequence[SamplingRequest]) -> None:
    """In place, as `host_sampling.penalise` does."""
    places, changes = [], []
    rows = ((each, own_row) for each in samplings for own_row in range(len(each.noise_keys)))
    for row, (sampling, own_row) in enumerate(rows):
        sampler, request = sampling.sampler, sampling.sampler.request
        if not sampler.has_penalties:
            continue
        history = np.array(sampling.history_of(own_row), np.int64)
        seen, index = np.unique(history, return_inverse=True)
        counts = np.bincount(index[sampler.prompt_length :], minlength=len(seen))
        minus = request.presence_penalty * (counts > 0) + request.frequency_penalty * counts
        places.append(row * scores.shape[1] + seen)
        changes.append([np.full(len(seen), request.repetition_penalty), minus])
    at = device.upload(np.concatenate(places))
    factor, subtrahend = device.upload(np.concatenate(changes, axis=1).astype(np.float32))
    old = scores.view(-1)[at]
    scores.view(-1)[at] = torch.where(old > 0, old / factor, old * factor) - subtrahend


def _forbid(device: Device, scores: Tensor, samplings: Sequence[SamplingRequest]) -> None:
    """In place. The masks go up as bits, and are spread out on the device."""
    rows, masks, first = [], [], 0
    for sampling in samplings:
        for row, bits in enumerate(sampling.bitmasks, first):
            if bits:
                rows.append(row)
                masks.append(np.frombuffer(bits, np.uint8))
        first += len(sampling.noise_keys)
    at, packed = device.upload(np.array(rows, np.int64)), device.upload(np.stack(masks))
    spread = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=packed.device) & 1
    scores[at] = scores[at].masked_fill(spread.flatten(1)[:, : scores.shape[1]] == 0, -math.inf)


def _truncate(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ranked = scores.sort(descending=True).values
    ranked = ranked.masked_fill(ranked < ranked.gather(1, top_k - 1), -math.inf)
    short = (ranked.softmax(-1).cumsum(-1) < top_p).sum(-1, keepdim=True)
    return scores.masked_fill(scores < ranked.gather(1, short.minimum(top_k - 1)), -math.inf)


def _key(seed: int, number: int) -> tuple[int, int]:
    """Two well-mixed 32-bit words."""
    digest = hashlib.blake2b(f"{seed} {number}".encode(), digest_size=8).digest()
    return divmod(int.from_bytes(digest), 1 << 32)


def _gumbel(keys: Tensor, vocab: int) -> Tensor:
    """Noise from a hash of the key and the token, so that it has no state to keep apart."""
    x = torch.arange(vocab, device=keys.device)[None]
    for word in keys.T[:, :, None]:
        x = x ^ word
        for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):  # both fit 31 bits
            x = ((x ^ (x >> shift)) * multiplier) & _WORD
    # The smallest values give the largest noise, and `log1p` keeps all 32 bits of those.
    uniform = ((x.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))
