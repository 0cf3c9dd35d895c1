import pytest

from remask.loading.models import prepare_bundle
from remask_client import Reply
from tests import tiny

LENGTH = 8192


@pytest.mark.parametrize("family", ["causal", "sdar"])
def test_a_long_prompt_goes_in_shrinking_chunks_while_a_stream_moves(probed, tmp_path, family):
    model = tiny.write_checkpoint(tmp_path, max_position_embeddings=LENGTH, mask_token_id=0)
    engine, runtime = probed(
        prepare_bundle(model, family=family), max_context=LENGTH, prefix_cache_mb=0
    )
    prompt = tiny.random_ids(LENGTH - 8)
    alone = engine.generate(prompt, max_tokens=8)
    chunks = [(int(b.positions[0]), len(b.input_ids)) for b in runtime.batches]
    assert {width for start, width in chunks if start < 4096} == {256}
    assert max(width for start, width in chunks if start >= 4096) == 128
    if family == "causal":
        assert alone.token_ids == tiny.oracle_greedy(tiny.load_oracle(model), prompt, 8)

    runtime.batches.clear()
    runtime.may_run.clear()
    moving = engine.stream([1], regex="[a-z]{4000}", max_tokens=4000, width=1)
    long = engine.stream(prompt, max_tokens=8)
    runtime.may_run.set()
    assert Reply.join(long).token_ids == alone.token_ids
    moving.close()
    prefills = [batch for batch in runtime.batches if len(batch.input_ids) > 16]
    assert sum(len(batch.lengths) == 2 for batch in prefills) >= len(prefills) - 1 > 40
