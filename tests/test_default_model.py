"""The default model's real weights, with the adapter that ships."""

from concurrent.futures import ThreadPoolExecutor

import transformers

from remask import Engine
from remask.loading.models import DEFAULT_MODEL, DEFAULT_REVISION
from tests import tiny

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "A crate holds 12 melons. How many melons are in 7 crates?",
    "Give me three tips for a job interview.",
    "Translate 'good morning' into French, and add an emoji. 谢谢!",
    "Fix this: `for i in range(10) print(i)`",
    "Hi",
    "Summarise this. " + "The committee met on Monday and put off its decision once again. " * 22,
]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
TOKENS = 24


def ask_all(engine, at_once, **options):
    with ThreadPoolExecutor(at_once) as pool:
        ask = lambda chat: engine.generate(messages=chat, max_tokens=TOKENS, **options)  # noqa: E731
        return list(pool.map(ask, CHATS))


def test_greedy_text_is_that_of_transformers(default_engine):
    """Text is greedy if one pass over it finds each token to be the best after those before."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL, revision=DEFAULT_REVISION)
    oracle = tiny.load_oracle(DEFAULT_MODEL, revision=DEFAULT_REVISION)
    for chat, reply in zip(CHATS, ask_all(default_engine, 8), strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        logits = tiny.oracle_logits(oracle, prompt + reply.token_ids)
        *best, following = logits[len(prompt) - 1 :].argmax(-1).tolist()
        assert (reply.prompt_tokens, reply.token_ids) == (len(prompt), best)
        assert reply.text == tokenizer.decode(best)
        assert len(best) == TOKENS or following == tokenizer.eos_token_id


def test_sampled_text_is_autoregressives_whatever_else_runs(default_engine):
    options = {"temperature": 0.75, "top_p": 0.95, "seed": 5}
    plain = ask_all(default_engine, 8, strategy="autoregressive", **options)
    for at_once, width in [(1, None), (8, 6)]:
        replies = ask_all(default_engine, at_once, width=width, **options)
        assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in plain]


def test_the_adapter_alone_drafts_several_tokens_a_pass(default_engine):
    replies = ask_all(default_engine, 1, width=12, copy_guesses=False)
    assert sum(r.completion_tokens for r in replies) / sum(r.passes for r in replies) > 1.4


def test_a_second_turn_prefills_only_what_is_new(default_engine):
    chat = [{"role": "user", "content": "Name the largest planet."}]
    first = default_engine.generate(messages=chat, max_tokens=TOKENS)
    chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Smallest?"}]

    second = default_engine.generate(messages=chat, max_tokens=TOKENS)

    assert second.cached_tokens >= first.prompt_tokens + first.completion_tokens - 1
    with Engine.load(prefix_cache_mb=0, max_batch=1) as fresh:
        cold = fresh.generate(messages=chat, max_tokens=TOKENS)
    assert (cold.cached_tokens, cold.token_ids) == (0, second.token_ids)


def test_int8_answers():
    with Engine.load(precision="int8", max_batch=1) as engine:
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in engine.generate(messages=chat, max_tokens=16).text
