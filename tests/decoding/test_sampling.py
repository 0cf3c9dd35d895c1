from collections import Counter

import numpy as np
import pytest
import torch
from scipy import special, stats
from transformers import TopKLogitsWarper, TopPLogitsWarper

from remask.runtimes.host_sampling import HostSamplingResult, penalise, truncate
from remask.sampling import Sampler
from remask_client import Request
from tests import tiny


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1), (0, 0.9), (40, 0.5), (0, 0), (9999, 0.999)])
def test_truncation_keeps_what_transformers_keeps(top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 3, 5000).astype(np.float32)
    expected = torch.tensor(logits)[None]
    for warper in (TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    np.testing.assert_array_equal(truncate(logits, top_k, top_p), expected[0])


def test_presence_and_frequency_count_the_answer_only():
    request = Request(prompt=[0], presence_penalty=0.5, frequency_penalty=0.25)
    logits = np.ones(4, np.float32)
    assert penalise(logits, [0, 1, 2, 2], 1, request).tolist() == [1, 0.25, 0, 1]
    assert logits.tolist() == [1, 1, 1, 1]


def test_the_noise_never_lifts_a_hopeless_token():
    logits = np.full(150_000, -50, np.float32)
    logits[7] = 0
    sampler = Sampler(Request(prompt=[0], temperature=1, seed=0), 0)
    requests = (sampler.at_offsets([], [], [n]) for n in range(400))
    assert {HostSamplingResult(logits[None], request).token(0) for request in requests} == {7}


def exact_distribution(oracle, prompt, length, temperature, top_k):
    answers = {(): 1.0}
    for _ in range(length):
        longer = {}
        for answer, probability in answers.items():
            logits = tiny.oracle_logits(oracle, [*prompt, *answer])[-1].astype(float)
            top = np.argsort(logits)[-top_k:]
            for token, share in zip(top, special.softmax(logits[top] / temperature), strict=True):
                longer[(*answer, token)] = probability * share
        answers = longer
    return answers


def test_sampled_answers_follow_the_models_distribution(engine, tiny_oracle):
    """A chi-squared test over whole answers. The same draws reject a wrong temperature."""
    # Every token has stood before, so there is always an n-gram to draft from.
    prompt, draws = [*range(256), 5, 9], 1500
    options = {"max_tokens": 3, "temperature": 0.7, "top_k": 3, "width": 8}
    replies = [engine.generate(prompt, seed=seed, **options) for seed in range(draws)]
    counts = Counter(tuple(reply.token_ids) for reply in replies)

    def p_value(temperature):
        exact = exact_distribution(tiny_oracle, prompt, 3, temperature, top_k=3)
        assert counts.keys() <= exact.keys()
        observed = [counts[answer] for answer in exact]
        return stats.chisquare(observed, [draws * p for p in exact.values()]).pvalue

    assert p_value(0.7) > 0.01
    assert p_value(1.0) < 1e-6


def test_a_long_tail_gets_its_share_though_few_tokens_are_given_noise():
    logits = np.full(20_000, -10, np.float32)
    logits[0], draws = 0, 3000
    sampler = Sampler(Request(prompt=[0], temperature=1, seed=0), 0)
    tokens = [
        HostSamplingResult(logits[None], sampler.at_offsets([], [], [n])).token(0)
        for n in range(draws)
    ]
    assert stats.binomtest(tokens.count(0), draws, special.softmax(logits)[0]).pvalue > 0.001
