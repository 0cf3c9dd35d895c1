import numpy as np
import pytest
import torch
from scipy import special, stats

from remask.runtimes import device_sampling, host_sampling
from remask.runtimes.device import Device
from remask.sampling import Sampler
from remask_client import Request

LOGITS = np.random.default_rng(0).normal(0, 2, (6, 500)).astype(np.float32)


def sampler(**options):
    return Sampler(Request(prompt=[0], seed=3, **options), prompt_length=2, mask_id=MASK)


MASK = int(LOGITS[0].argmax())


def on_device(logits, requests):
    return device_sampling.sample(Device(), torch.from_numpy(logits), requests)


def test_a_mixed_batch_gets_the_hosts_results():
    best = LOGITS.argmax(-1).tolist()
    penalised = sampler(repetition_penalty=1.5, presence_penalty=1, frequency_penalty=0.5)
    requests = [
        sampler(top_logprobs=3).with_fresh_noise([1, 2], [], 2, entropy=True),
        penalised.at_offsets([best[2], 7, best[3], best[3]], [best[4]], range(3), candidate_rows=1),
        sampler(temperature=5, top_k=1, top_logprobs=1).at_offsets([1, 2], [], [0]),
    ]
    results = zip(on_device(LOGITS, requests), host_sampling.sample(LOGITS, requests), strict=True)
    for request, (device, host) in zip(requests, results, strict=True):
        for row in range(len(request.noise_keys)):
            assert device.token(row) == host.token(row) != MASK
            assert device.logprob(row) == pytest.approx(host.logprob(row), abs=1e-5)
            assert device.entropy(row) == pytest.approx(host.entropy(row), abs=1e-4)
            assert dict(device.top_logprobs(row)) == pytest.approx(dict(host.top_logprobs(row)))
            if request.sampler.is_greedy:
                np.testing.assert_allclose(device.candidates(row), host.candidates(row), atol=1e-5)


@pytest.mark.parametrize(("top_k", "top_p"), [(12, 1), (0, 0.6), (20, 0.8)])
def test_draws_follow_the_truncated_distribution(top_k, top_p):
    draws, logits = 20_000, LOGITS[1].copy()
    request = sampler(temperature=0.8, top_k=top_k, top_p=top_p).at_offsets(
        [1, 2], [], range(draws)
    )
    (result,) = on_device(np.tile(logits, (draws, 1)), [request])
    counts = np.bincount([result.token(row) for row in range(draws)], minlength=500)
    logits[MASK] = -np.inf
    expected = special.softmax(host_sampling.truncate(logits / 0.8, top_k, top_p).astype(float))
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], draws * expected[expected > 0]).pvalue > 0.01


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_fault_shows_in_its_own_sequence_only(bad):
    logits = LOGITS[:2].copy()
    logits[0, 5] = bad
    requests = [sampler(temperature=1, top_p=0.5).at_offsets([1, 2], [], [0]) for _ in range(2)]
    assert [each.is_finite for each in on_device(logits, requests)] == [False, True]
