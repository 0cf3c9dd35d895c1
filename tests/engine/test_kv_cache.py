import pytest

from remask import Engine
from remask.bundle.bundle import WEIGHTS_FILE
from remask.engine.limits import MB, Limits
from remask.errors import ModelError
from remask.loading.models import prepare_bundle
from remask.program.caches import PAGE_SIZE
from remask.runtimes.memory import weight_bytes
from remask_client import ContextLengthExceeded, Reply
from remask_export.checkpoint.checkpoint import Checkpoint
from tests import tiny
from tests.goldens import ROOT
from tests.probe import megabytes_of, most_sequences, start_together

SAMPLED = {"temperature": 0.8, "seed": 5, "max_tokens": 90, "repetition_penalty": 0.7}


def test_a_known_prefix_is_not_computed_again(probed):
    engine, runtime = probed()
    prompt = tiny.random_ids(100)
    first = engine.generate(prompt, max_tokens=20)
    longer = prompt + first.token_ids + [7, 8, 9]
    runtime.batches.clear()

    second = engine.generate(longer, max_tokens=20, strategy="autoregressive")

    assert (first.cached_tokens, second.cached_tokens) == (0, 119)
    assert runtime.batches[0].input_ids.tolist() == longer[119:]
    fresh, _ = probed(prefix_cache_mb=0)
    assert second.token_ids == fresh.generate(longer, max_tokens=20).token_ids
    stats = engine.stats()
    assert (stats["prefix_cache_hits"], stats["prefix_cache_queries"]) == (119, 99 + 122)


@pytest.mark.parametrize("bound", ["pool", "prefix cache"])
def test_the_least_recently_used_prefix_is_evicted(probed, tiny_bundle, bound):
    limits = {"pages": 8} if bound == "pool" else {"prefix_cache_mb": megabytes_of(tiny_bundle, 8)}
    engine, _ = probed(**limits)

    def is_cached(token):
        return engine.generate([token] * 100, max_tokens=1).cached_tokens >= 3 * PAGE_SIZE

    assert [is_cached(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 1, 0, 1, 0]


def test_32_streams_share_one_system_prompt_that_is_prefilled_once(probed, tmp_path):
    """182 pages are 256 MB for the default model. Without sharing they hold three such streams."""
    bundle = prepare_bundle(tiny.write_checkpoint(tmp_path, max_position_embeddings=8192))
    engine, runtime = probed(bundle, pages=182)
    system = tiny.random_ids(1500)
    options = {"max_tokens": 60, "regex": "[a-z]{60}", "width": 1}
    requests = [{"prompt": [*system, n, n, n], **options} for n in range(32)]

    replies = [Reply.join(stream) for stream in start_together(engine, requests)]

    assert most_sequences(runtime) == 32
    assert sum((batch.positions < len(system)).sum() for batch in runtime.batches) == len(system)
    assert [reply.cached_tokens for reply in replies] == [0] + [len(system)] * 31
    stats = engine.stats()
    assert (stats["preemptions"], stats["kv_cache_pages_used"]) == (0, 0)


@pytest.mark.parametrize("family", ["causal", "nemotron", "sdar", "fast-dllm-v2", "dream"])
@pytest.mark.default_cases("causal", "sdar")
def test_a_seeds_text_is_the_same_alone_in_a_crowd_shared_and_preempted(
    probed, tiny_bundle, family
):
    bundle = tiny_bundle if family == "causal" else prepare_bundle(ROOT / family)
    prompts = [[8 + id_ % 240 for id_ in tiny.random_ids(70, seed=n)] for n in range(4)]
    options = SAMPLED | {"regex": "[a-z]{90}"}  # so that no answer ends early
    requests = [{"prompt": prompt, **options} for prompt in prompts] * 2
    single, _ = probed(bundle, prefix_cache_mb=0)
    alone = [single.generate(**request).token_ids for request in requests[:4]] * 2

    roomy, _ = probed(bundle)
    crowd = [Reply.join(stream) for stream in start_together(roomy, requests)]
    tight, _ = probed(bundle, pages=11)
    preempted = [Reply.join(stream) for stream in start_together(tight, requests)]

    assert [r.token_ids for r in crowd] == [r.token_ids for r in preempted] == alone
    if family != "dream":  # under full attention a request takes all of its pages at the start
        assert all(reply.cached_tokens > 30 for reply in crowd[4:])
        assert tight.stats()["preemptions"] > roomy.stats()["preemptions"] == 0


def test_the_default_context_is_the_models_own_bounded_by_the_pool(tiny_bundle):
    assert Limits.plan(tiny_bundle).max_context == 1024
    assert Limits.plan(tiny_bundle, kv_cache_mb=megabytes_of(tiny_bundle, 10)).max_context == 256


def test_a_request_that_can_never_fit_the_pool_is_refused_with_both_sizes(probed):
    engine, runtime = probed(pages=10)
    with pytest.raises(ContextLengthExceeded, match=r"300 tokens.* 256 .*0.07812 MB.*kv-cache-mb"):
        engine.stream([1] * 300)
    assert not runtime.batches

    reply = engine.generate([1] * 250, max_tokens=100, width=32, regex="[a-z]{100}")
    assert (reply.completion_tokens, reply.finish_reason) == (6, "length")
    assert "lowered from 100 to the 6" in reply.warning


def test_weights_are_charged_at_the_size_that_the_runtime_holds(tmp_path, monkeypatch):
    model = tiny.write_checkpoint(tmp_path, hidden_size=480, intermediate_size=2000)
    bundle = prepare_bundle(model)
    count = bundle.architecture.parameters
    assert (bundle.path / WEIGHTS_FILE).stat().st_size == pytest.approx(2 * count, rel=0.05)
    assert weight_bytes(bundle, "onnxruntime") == pytest.approx(4 * count, rel=0.05)
    assert weight_bytes(bundle, "native") == pytest.approx(2 * count, rel=0.05)

    memory = 2.4 * count + MB
    monkeypatch.setattr("remask.engine.limits.usable_memory", lambda: memory)
    assert Limits.plan(prepare_bundle(model, memory=memory), runtime="native").kv_cache_mb > 0
    with pytest.raises(ModelError, match="not enough memory"):
        Limits.plan(bundle, runtime="onnxruntime")


@pytest.mark.parametrize(("bytes_a_weight", "precision"), [(3, "fp32"), (2, "int8"), (1, "int4")])
def test_a_model_gets_the_best_precision_that_fits(
    tmp_path, monkeypatch, caplog, bytes_a_weight, precision
):
    model = tiny.write_checkpoint(tmp_path, hidden_size=480, intermediate_size=2000)
    memory = bytes_a_weight * Checkpoint.open(model).architecture.parameters
    for module in ("engine.limits", "loading.selection"):
        monkeypatch.setattr(f"remask.{module}.usable_memory", lambda: memory)
    with Engine.load(model) as engine:
        assert engine.describe()["precision"] == precision
        assert engine.generate([1], max_tokens=2).completion_tokens == 2
    assert (f"trying {precision}" in caplog.text) == (precision != "fp32")
    if precision == "int4":
        with pytest.raises(ModelError, match=r"not enough memory.*in fp32"):
            Engine.load(model, precision="fp32")
