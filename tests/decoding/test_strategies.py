import itertools

import numpy as np
import pytest
from scipy import special

from remask.decoding.drafters.base import Draft, DraftToken
from remask.decoding.drafters.lookup import BigramTable, find_ngram
from remask.decoding.speculative import count_masks, rank_additions
from remask.models.families import CAUSAL
from remask_client import Reply
from tests import tiny

PROMPT = tiny.random_ids(20)
SAMPLINGS = [
    {},
    {"temperature": 0.3},
    {"temperature": 1.0, "top_k": 3},
    {"temperature": 0.8, "top_p": 0.5},
    {"repetition_penalty": 0.5},
    {"temperature": 0.2, "presence_penalty": -1.5, "frequency_penalty": 0.1},
]


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}])
@pytest.mark.parametrize("strategy", ["autoregressive", "self_speculation"])
def test_greedy_text_is_that_of_transformers(engine, tiny_oracle, strategy, options):
    reply = engine.generate(PROMPT, strategy=strategy, max_tokens=150, **options)
    assert reply.token_ids == tiny.oracle_greedy(tiny_oracle, PROMPT, 150, **options)


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
def test_a_seed_gives_one_text_at_every_width(engine, sampling):
    options = {"max_tokens": 200, "seed": 11, "ignore_eos": True, **sampling}
    expected = engine.generate(PROMPT, strategy="autoregressive", **options)
    replies = [engine.generate(PROMPT, width=width, **options) for width in (None, 1, 2, 5, 32)]
    assert all(reply.token_ids == expected.token_ids for reply in replies)
    assert all(reply.text == expected.text for reply in replies)
    assert replies[-1].passes < expected.passes == replies[1].passes


def test_other_seeds_and_no_seed_give_other_texts(engine):
    replies = [engine.generate(PROMPT, temperature=1, seed=seed) for seed in (1, 2, None, None)]
    assert len({tuple(reply.token_ids) for reply in replies}) == 4


@pytest.mark.parametrize("strategy", CAUSAL.decoding.strategies)
def test_max_tokens_is_exact_and_does_not_change_the_text(engine, strategy):
    options = {"strategy": strategy, "threshold": 0, "repetition_penalty": 0.3}
    longest = engine.generate(PROMPT, max_tokens=30, **options).token_ids
    for count in range(1, 30):
        reply = engine.generate(PROMPT, max_tokens=count, **options)
        assert (reply.token_ids, reply.finish_reason) == (longest[:count], "length")


@pytest.mark.parametrize("strategy", CAUSAL.decoding.strategies)
def test_an_answer_ends_where_the_context_does(probed, strategy):
    engine, _ = probed(max_context=1024)
    reply = engine.generate(tiny.random_ids(1015), strategy=strategy, threshold=0, width=32)
    assert (reply.completion_tokens, reply.finish_reason) == (9, "length")


@pytest.mark.parametrize("strategy", CAUSAL.decoding.strategies)
def test_stop_ids_and_strings_end_the_answer(engine, strategy):
    options = {"strategy": strategy, "threshold": 0, "max_tokens": 80}
    whole = engine.generate(PROMPT, **options)

    stop_id = whole.token_ids[30]
    by_id = engine.generate(PROMPT, stop_ids=[stop_id], **options)
    assert by_id.token_ids == whole.token_ids[: whole.token_ids.index(stop_id)]

    stop = whole.text[20:23]
    by_text = engine.generate(PROMPT, stop=stop, **options)
    assert by_text.text == whole.text[: whole.text.index(stop)]
    assert by_id.finish_reason == by_text.finish_reason == "stop"


def test_logprobs_are_the_models_own_before_any_processing(engine, tiny_oracle):
    options = {"temperature": 0.5, "repetition_penalty": 0.5, "seed": 0, "max_tokens": 40}
    reply = engine.generate(PROMPT, top_logprobs=3, **options)
    logits = tiny.oracle_logits(tiny_oracle, PROMPT + reply.token_ids)[len(PROMPT) - 1 : -1]
    expected = special.log_softmax(logits, axis=-1)
    chosen = expected[range(len(expected)), reply.token_ids]
    np.testing.assert_allclose(reply.logprobs, chosen, atol=1e-3)
    top_ids = [[id_ for id_, _ in top] for top in reply.top_logprobs]
    assert top_ids == np.argsort(-expected)[:, :3].tolist()


def test_threshold_runs_from_every_mask_accepted_to_none(engine):
    options = {"strategy": "threshold", "max_tokens": 24}
    exact = engine.generate(PROMPT, strategy="autoregressive", max_tokens=24)
    assert engine.generate(PROMPT, threshold=1, **options).token_ids == exact.token_ids
    assert engine.generate(PROMPT, threshold=0, **options).passes == 6
    assert engine.generate(PROMPT, threshold=0, block_size=1, **options).passes == 12


@pytest.mark.parametrize("strategy", CAUSAL.decoding.strategies)
def test_diffusing_shows_the_whole_canvas_at_each_pass(engine, strategy):
    options = {"strategy": strategy, "max_tokens": 40, "repetition_penalty": 0.5}
    frames = list(engine.stream(PROMPT, diffusing=True, **options))
    plain = engine.generate(PROMPT, **options)

    assert [frame.passes for frame in frames] == list(range(1, len(frames) + 1))
    assert all(frame.text == "".join(span.text for span in frame.canvas) for frame in frames)
    assert all(frame.canvas[-1].state == "mask" for frame in frames[:-1])
    for earlier, later in itertools.pairwise(frames):
        assert later.canvas[0].text.startswith(earlier.canvas[0].text)
    joined = Reply.join(frames)
    assert (joined.text, joined.token_ids) == (plain.text, plain.token_ids)


def test_ngram_lookup_follows_the_longest_and_latest_match():
    assert find_ngram("abcX.bcY.abc") == (3, ord("X"))
    assert find_ngram("cX.cY,c") == (1, ord("Y"))
    assert find_ngram("abc") == (0, None)
    assert find_ngram("aaa") == (2, ord("a"))


def test_bigrams_decide_between_a_masks_candidates():
    new, york, los, angeles, unseen = range(5)
    bigrams = BigramTable(np.array([(los, angeles, 9), (new, los, 1), (new, york, 9)]))
    undecided = np.float32([0, 2, 0, 2, 0])
    corrected = [undecided + bigrams.logit_biases(first, np.arange(5)) for first in (new, los)]
    assert np.argmax(corrected, axis=1).tolist() == [york, angeles]
    assert bigrams.likeliest_after(new)[0] == york
    assert bigrams.likeliest_after(unseen) is None


def test_positions_go_where_they_win_most():
    def masks(draft_rates, room=100):
        draft = Draft([DraftToken(rate, 0, None) for rate in draft_rates])
        additions = rank_additions(draft, [0.5, 0.5], most=3, room=room, usual=3)
        return count_masks(additions, len(draft_rates))

    assert masks([0.99, 0.99, 0.99]) == [0, 0, 0, 0]
    assert masks([0.95, 0.01]) == [0, 2]
    assert masks([0.02])[0] == 2
    assert masks([], room=2) == [0]
