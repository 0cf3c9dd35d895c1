"""Layers with a sliding window free the pages that their window has left."""

import numpy as np
import pytest

from remask import Engine
from remask.engine.limits import MB, Limits, page_bytes
from remask.loading.models import prepare_bundle
from remask.program.caches import PAGE_SIZE
from remask.runtimes import host_sampling
from remask_client import Reply
from tests import tiny
from tests.probe import FIXED_LATENCY, megabytes_of, start_together

MODELS = {
    "some windows": tiny.WINDOWED,
    "only windows": {"body": "Mistral", "sliding_window": 20},
    "convolutions": {
        "body": "Lfm2",
        "num_hidden_layers": 4,
        "layer_types": ["conv", "full_attention", "conv", "conv"],
        "block_auto_adjust_ff_dim": False,
    },
}


@pytest.fixture(scope="module")
def five_in_six(tmp_path_factory):
    settings = tiny.WINDOWED | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "sliding_window": 512,
        "max_position_embeddings": 16384,
    }
    return prepare_bundle(tiny.write_checkpoint(tmp_path_factory.mktemp("windows"), **settings))


class IdleRuntime:
    """Computes nothing, and notes the most pages that a batch has named."""

    name = kernels = "idle"
    is_asynchronous = runs_ahead = False

    def __init__(self, bundle, limits):
        self.limits, self.layout = limits, bundle.architecture.program.layout
        self.most_pages = 0

    def run(self, batch):
        assert batch.block_tables.min() >= 0
        self.most_pages = max(self.most_pages, len(np.unique(batch.block_tables)))
        return np.zeros((len(batch.logit_indices), tiny.VOCAB), np.float32)

    def sample(self, logits, requests):
        return host_sampling.sample(logits, requests, None)

    def copy_page(self, source, target):
        pass


def idle_engine(bundle, megabytes, token_budget=256):
    limits = Limits.plan(bundle, kv_cache_mb=megabytes)
    runtime = IdleRuntime(bundle, limits.for_runtime(bundle, token_budget))
    return Engine(bundle, limits, runtime, FIXED_LATENCY), runtime


@pytest.mark.parametrize(("share", "token_budget"), [(1, 256), (0.23, 256), (0.23, 2048)])
def test_16384_tokens_take_under_a_quarter_of_the_cache(five_in_six, share, token_budget):
    """In a pool with room for all layers' tokens, and in one where large chunks must shrink."""
    a = five_in_six.architecture
    without_windows = 16384 * a.layers * 2 * a.kv_heads * a.head_dim * 4
    engine, runtime = idle_engine(five_in_six, share * without_windows / MB, token_budget)
    with engine:
        reply = engine.generate(tiny.random_ids(16384 - 100), max_tokens=100)
        facts, stats = engine.describe(), engine.stats()
    assert reply.prompt_tokens + reply.completion_tokens == facts["max_context"] == 16384
    assert runtime.most_pages * page_bytes(a, "fp32") < without_windows / 4
    assert 4 < facts["kv_cache_tokens"] / 16384 / share < 6
    assert (stats["preemptions"], stats["kv_cache_pages_used"]) == (0, 0)


def test_the_longest_context_that_a_pool_allows_can_be_filled(five_in_six):
    engine, _ = idle_engine(five_in_six, megabytes_of(five_in_six, 250))
    with engine:
        longest = engine.describe()["max_context"]
        assert longest > 250 // 6 * PAGE_SIZE
        streams = [
            engine.stream(tiny.random_ids(length), max_tokens=longest - length, width=32)
            for length in (longest - 1, longest - 300)
        ]
        assert [Reply.join(each).completion_tokens for each in streams] == [1, 300]


def test_pages_behind_a_window_stay_cached_and_are_evicted_first(five_in_six):
    engine, _ = idle_engine(five_in_six, megabytes_of(five_in_six, 900))
    first, second = tiny.random_ids(4000, seed=1), tiny.random_ids(4000, seed=2)

    def hit(prompt, **options):
        return engine.generate(prompt, **{"max_tokens": 1} | options).cached_tokens

    with engine:
        assert hit(first) == 0
        assert hit(first[:3001]) == 3000
        assert hit(first, tenant="other") == 0
        assert hit(second) == 0  # the pool now holds under half of what has been written
        assert hit(first) == 3999
        # Only the layer without a window still has this prefix. From now on all of them keep it.
        assert hit([*first[:1500], *second[:2000]]) <= PAGE_SIZE
        assert hit(tiny.random_ids(3000, seed=3)) == 0
        assert hit([*first[:1500], *second[2000:]]) == 1500


def test_a_prompt_is_found_after_an_answer_longer_than_the_window(five_in_six):
    """As when a chat's next turn leaves out the last answer's reasoning."""
    engine, _ = idle_engine(five_in_six, megabytes_of(five_in_six, 500))
    prompt = tiny.random_ids(2000)
    with engine:
        engine.generate(prompt, max_tokens=1500)
        assert engine.generate([*prompt, 7, 7], max_tokens=1).cached_tokens == 2000


@pytest.mark.parametrize("kind", MODELS)
def test_answers_are_exact_with_drafts_shared_prefixes_and_preemption(probed, tmp_path, kind):
    model = tiny.write_checkpoint(tmp_path, **MODELS[kind])
    bundle, oracle = prepare_bundle(model), tiny.load_oracle(model)
    groups = len(bundle.architecture.program.layout.windows)
    engine, runtime = probed(bundle, pages=12 * groups, drafter=bundle)
    stem = tiny.random_ids(150)
    prompts = [stem + tiny.random_ids(30 + n, seed=n) for n in range(1, 4)]
    prompts += [tiny.random_ids(10, seed=n) for n in range(4, 9)]
    options = {"max_tokens": 120, "ignore_eos": True, "copy_guesses": False}

    streams = start_together(engine, [{"prompt": each, **options} for each in prompts])
    replies = [Reply.join(stream) for stream in streams]
    engine.generate(stem, max_tokens=1)
    prompts.append([*stem, 5, 6])
    replies.append(engine.generate(prompts[-1], **options))

    for prompt, reply in zip(prompts, replies, strict=True):
        logits = tiny.oracle_logits(oracle, prompt + reply.token_ids)
        assert reply.token_ids == logits[len(prompt) - 1 : -1].argmax(1).tolist()
    assert engine.stats()["preemptions"] and replies[-1].cached_tokens == len(stem)
    assert max(reply.tokens_per_pass for reply in replies) > 2
    engine.generate(stem[:20], width=32, tenant="new", **options | {"max_tokens": 12})
    has_trees = any(batch.visible_bits.any() for batch in runtime.batches)
    assert has_trees == (kind != "convolutions")


def test_a_draft_models_pass_that_the_device_moves_back_finds_its_window(probed, tmp_path):
    bundle = prepare_bundle(tiny.write_checkpoint(tmp_path, **tiny.WINDOWED))
    engine, runtime = probed(bundle, runtime="torch", drafter=bundle, batch_invariant=True)
    prompt, options = tiny.random_ids(90), {"max_tokens": 150, "ignore_eos": True}

    reply = engine.generate(prompt, width=16, copy_guesses=False, **options)

    assert reply.token_ids == engine.generate(prompt, width=1, **options).token_ids
    assert reply.tokens_per_pass > 8
    moved = [b for b in runtime.of_drafter.batches if (c := b.samplings[0].carry) and c.slack]
    assert moved
    for batch in moved:
        first = (
            batch.positions[0] - batch.samplings[0].carry.slack - tiny.WINDOWED["sliding_window"]
        )
        read = batch.block_tables[:, 0, (first + 1) // PAGE_SIZE :]
        assert len(np.unique(read)) == read.size  # a freed entry would repeat another
