import numpy as np
import pytest
import torch
from scipy import special, stats

from remask.decoding.predictions import Sampler
from remask.runtimes import device_sampling, host_sampling
from remask.runtimes.device import Device
from remask_client import Request

LOGITS = np.random.default_rng(0).normal(0, 2, (6, 500)).astype(np.float32)


def sampler(**options):
    return Sampler(Request(prompt=[0], seed=3, **options), prompt_length=2, mask_id=MASK)


MASK = int(LOGITS[0].argmax())


def on_device(logits, questions):
    return device_sampling.predict(Device(), torch.from_numpy(logits), questions)


def test_a_mixed_batch_gets_the_hosts_answers():
    best = LOGITS.argmax(-1).tolist()
    penalised = sampler(repetition_penalty=1.5, presence_penalty=1, frequency_penalty=0.5)
    questions = [
        sampler(top_logprobs=3).ask_afresh([1, 2], [], 2, entropy=True),
        penalised.ask([best[2], 7, best[3], best[3]], [best[4]], range(3), hints=1),
        sampler(temperature=5, top_k=1, top_logprobs=1).ask([1, 2], [], [0]),
    ]
    answers = zip(
        on_device(LOGITS, questions), host_sampling.predict(LOGITS, questions), strict=True
    )
    for question, (device, host) in zip(questions, answers, strict=True):
        for read in range(len(question.numbers)):
            assert device.token(read) == host.token(read) != MASK
            assert device.logprob(read) == pytest.approx(host.logprob(read), abs=1e-5)
            assert device.entropy(read) == pytest.approx(host.entropy(read), abs=1e-4)
            assert dict(device.top_logprobs(read)) == pytest.approx(dict(host.top_logprobs(read)))
            if question.sampler.is_greedy:
                np.testing.assert_allclose(
                    device.candidates(read), host.candidates(read), atol=1e-5
                )


@pytest.mark.parametrize(("top_k", "top_p"), [(12, 1), (0, 0.6), (20, 0.8)])
def test_draws_follow_the_truncated_distribution(top_k, top_p):
    draws, logits = 20_000, LOGITS[1].copy()
    question = sampler(temperature=0.8, top_k=top_k, top_p=top_p).ask([1, 2], [], range(draws))
    (predictions,) = on_device(np.tile(logits, (draws, 1)), [question])
    counts = np.bincount([predictions.token(read) for read in range(draws)], minlength=500)
    logits[MASK] = -np.inf
    expected = special.softmax(host_sampling.truncate(logits / 0.8, top_k, top_p).astype(float))
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], draws * expected[expected > 0]).pvalue > 0.01


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_fault_shows_in_its_own_row_only(bad):
    logits = LOGITS[:2].copy()
    logits[0, 5] = bad
    questions = [sampler(temperature=1, top_p=0.5).ask([1, 2], [], [0]) for _ in range(2)]
    assert [each.is_finite for each in on_device(logits, questions)] == [False, True]
