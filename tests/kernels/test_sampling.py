"""The GPU's sampler, and the noise that it shares with the CPU's."""

import sys
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import special, stats

from benchmarks.accept.random_batches import step_inputs_of
from remask.forward import ForwardBatch, ForwardPass, block_layout
from remask.runtimes import host_sampling, noise
from remask.runtimes.gpu.device import Device
from remask.runtimes.kernels import results
from remask.sampling import Sampler
from remask_client import Request


def rows_of(count, **options):
    sampler = Sampler(Request(prompt=[0], seed=3, **options), prompt_length=2)
    return sampler.at_offsets([1, 2], [], range(count))


def on_kernels(logits, samplings):
    counts = [len(each.noise_keys) for each in samplings]
    passes = [
        ForwardPass(0, [0], block_layout(1), [0] * count, each)
        for count, each in zip(counts, samplings, strict=True)
    ]
    source = SimpleNamespace(device=Device(), chance=Random(0))
    batch = ForwardBatch.of(passes, [[0]] * len(passes))
    inputs = step_inputs_of(batch, source, 1, 1, logits.shape[1])
    table = torch.zeros(len(logits), results.COLUMNS)
    source.device.kernels().sampling(torch.from_numpy(logits), inputs.by_row, inputs.heap, table)
    return results.split_table(table.numpy(), samplings)


@pytest.mark.parametrize(("top_k", "top_p"), [(12, 1), (0, 0.6), (20, 0.8)])
def test_draws_follow_the_truncated_distribution(interpreted, top_k, top_p):
    draws, logits = 4000, np.random.default_rng(0).normal(0, 1, 60).astype(np.float32)
    request = rows_of(draws, temperature=0.8, top_k=top_k, top_p=top_p)
    (result,) = on_kernels(np.tile(logits, (draws, 1)), [request])
    counts = np.bincount(result.tokens(draws), minlength=60)
    expected = special.softmax(host_sampling.truncate(logits / 0.8, top_k, top_p).astype(float))
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], draws * expected[expected > 0]).pvalue > 0.01


def test_a_seed_draws_the_hosts_noise_over_a_real_vocabulary(interpreted):
    flat, request = np.zeros((3, 131_072), np.float32), rows_of(3, temperature=1)
    (found,), (expected,) = on_kernels(flat, [request]), host_sampling.sample(flat, [request])
    assert found.tokens(3) == expected.tokens(3)
    for row in range(3):
        ids, scores = found.candidates(row)
        exact = noise.gumbel(noise.bits(noise.key_words(3, row), flat.shape[1]))
        np.testing.assert_allclose(scores, exact[ids], atol=1e-5)
        assert len(set(ids) & set(expected.candidates(row).ids)) >= 45


def test_the_noise_of_different_tokens_and_steps_is_independent():
    bits = np.stack([noise.bits(noise.key_words(0, key), 64) for key in range(20_000)]) / 2**32
    assert stats.kstest(bits.ravel(), "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef(bits.T) - np.eye(64)).max() < 0.035
    assert stats.chisquare(np.bincount(bits.argmin(1))).pvalue > 0.01


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_fault_shows_in_its_own_sequence_only(interpreted, bad):
    logits = np.random.default_rng(0).normal(0, 2, (3, 500)).astype(np.float32)
    logits[0, 5] = logits[2] = bad
    requests = [rows_of(1, temperature=1, top_p=0.5, top_k=9, top_logprobs=2) for _ in logits]
    assert [each.is_finite for each in on_kernels(logits, requests)] == [False, True, False]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_token_is_a_valid_id_whatever_the_logits_are(interpreted, temperature):
    logits = np.float32([[np.nan], [np.inf], [-np.inf]]).repeat(40, 1)
    (result,) = on_kernels(logits, [rows_of(3, temperature=temperature, top_p=0.5)])
    assert all(0 <= token < 40 for token in result.tokens(3))


@pytest.mark.parametrize(("top_k", "top_p"), [(50, 1), (0, 0.9), (900, 0.99)])
@pytest.mark.parametrize("spread", [6, 0.5])
def test_truncation_is_exact_also_where_the_lanes_miss_tokens(
    interpreted, monkeypatch, spread, top_k, top_p
):
    monkeypatch.setattr("remask.runtimes.kernels.truncation._LANES", 256)
    scores = np.random.default_rng(0).normal(0, spread, 1500).astype(np.float32)
    numbers = {"temperatures": 1.0, "top_k": top_k, "top_p": float(top_p), "min_p": 0.0}
    row = SimpleNamespace(**{name: torch.tensor([x]) for name, x in numbers.items()})
    truncation = sys.modules["remask.runtimes.kernels.truncation"]
    floor = truncation.run(torch.from_numpy(scores)[None], row).item()
    kept = np.isfinite(host_sampling.truncate(scores.copy(), top_k, top_p))
    np.testing.assert_array_equal(scores >= floor, kept)
