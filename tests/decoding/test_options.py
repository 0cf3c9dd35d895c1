"""The sampling options that benchmarks and evaluation harnesses send."""

import json
import math

import numpy as np
import pydantic
import pytest
from scipy.special import log_softmax

from remask.loading.models import prepare_bundle
from remask_client import InvalidRequest
from tests import tiny
from tests.goldens import GOLDENS, ROOT


@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_prompt_logprobs_are_those_of_transformers(probed, tiny_oracle, runtime):
    engine, _ = probed(runtime=runtime)
    ids = tiny.random_ids(300)
    plain = engine.generate(ids, max_tokens=5)  # which also caches the prompt
    reply = engine.generate(ids, max_tokens=5, prompt_logprobs=True, top_logprobs=2)

    expected = log_softmax(tiny.oracle_logits(tiny_oracle, ids)[:-1], axis=1)
    assert (reply.prompt_ids, reply.token_ids) == (ids, plain.token_ids)
    np.testing.assert_allclose(reply.prompt_logprobs, expected[np.arange(299), ids[1:]], atol=1e-3)
    assert [top[0][0] for top in reply.prompt_top_logprobs] == expected.argmax(1).tolist()
    assert set(ids) <= reply.token_bytes.keys()
    assert engine.generate([7], max_tokens=1, prompt_logprobs=True).prompt_ids == [7]


def test_prompt_logprobs_need_causal_attention(probed):
    with pytest.raises(InvalidRequest, match="needs a causal model"):
        probed(prepare_bundle(ROOT / "sdar"))[0].generate("Hi", prompt_logprobs=True)


@pytest.mark.parametrize(
    "family", ["nemotron", "sdar", "dream", "llada2", "diffusion-gemma", "qwen3-moe"]
)
def test_no_strategy_stops_before_min_tokens(probed, family):
    engine, _ = probed(prepare_bundle(ROOT / family))
    eager = {"logit_bias": {GOLDENS[family]["stop_ids"][0]: 100}, "max_tokens": 20, "seed": 0}
    for strategy in engine.describe()["strategies"]:
        counts = [
            engine.generate("Hi", strategy=strategy, **eager, **more).completion_tokens
            for more in ({}, {"min_tokens": 7}, {"ignore_eos": True})
        ]
        assert counts == [0, 7, 20], strategy


def test_logit_bias_bans_and_favours(engine):
    first = engine.generate([1, 2], max_tokens=1).token_ids[0]
    assert (
        first not in engine.generate([1, 2], max_tokens=20, logit_bias={str(first): -100}).token_ids
    )
    assert engine.generate([1, 2], max_tokens=3, logit_bias={9: 100}).token_ids == [9] * 3
    with pytest.raises(InvalidRequest, match="999 is outside the vocabulary"):
        engine.generate([1], logit_bias={999: 1})


def test_min_p_keeps_exactly_the_tokens_near_the_likeliest(engine):
    tops = engine.generate([1, 2], max_tokens=1, top_logprobs=20).top_logprobs[0]
    near = {id_ for id_, logprob in tops if logprob / 2 >= tops[0][1] / 2 + math.log(0.6)}
    options = {"max_tokens": 1, "temperature": 2, "min_p": 0.6}
    assert 1 < len(near) < 20
    assert {engine.generate([1, 2], seed=n, **options).token_ids[0] for n in range(200)} == near


def test_a_list_of_prompts_or_chats_gives_a_list_of_answers(probed):
    engine, _ = probed(max_batch=2, max_wait=0.5)
    prompts = ["a", "bc", [1, 2, 3]] * 5
    replies = engine.generate(prompts, max_tokens=4)
    assert [r.token_ids for r in replies] == [
        engine.generate(p, max_tokens=4).token_ids for p in prompts
    ]
    chats = [[{"role": "user", "content": text}] for text in ("a", "abc")]
    short, long = engine.generate(messages=chats, max_tokens=1)
    assert long.prompt_tokens == short.prompt_tokens + 2 == len(engine.tokenize(messages=chats[1]))


def test_a_pydantic_class_is_a_schema(engine):
    class Flag(pydantic.BaseModel, extra="forbid"):
        is_set: bool

    assert Flag(**json.loads(engine.generate("Hi", json_schema=Flag).text))
