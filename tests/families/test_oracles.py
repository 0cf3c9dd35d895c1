"""Other shapes than the goldens', against `transformers` and a loop that keeps no cache."""

import numpy as np
import pytest

from remask.forward import BlockGrid
from remask.loading.models import prepare_bundle
from remask_client import Reply
from tests import tiny
from tests.families.layouts import LAYOUTS, MASK, logits_under, write_layout
from tests.passes import batch_of, text_pass
from tests.probe import native_runtime


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("block", [1, 8, 80], ids=["causal", "blocks", "full"])
def test_logits_match_transformers(tmp_path, name, block):
    folder, oracle = write_layout(tmp_path, name)
    runtime = native_runtime(prepare_bundle(folder))
    ids = tiny.random_ids(80)
    logits = runtime.run(batch_of(text_pass(0, ids, BlockGrid(block))))
    expected = logits_under(oracle, ids, [at // block for at in range(80)])
    np.testing.assert_allclose(logits, expected, atol=3e-4)


def plain_loop(oracle, canvas, windows, block_of, shift=0, threshold=1.0, retry_below=0.0):
    """Fill each window's gaps, running all that it can see again at every pass."""

    def fill(window):
        confidences = {}
        while masks := [at for at in window if canvas[at] is None]:
            seen = [at for at in range(len(canvas)) if block_of(at) <= block_of(window[0])]
            ids = [MASK if canvas[at] is None else canvas[at] for at in seen]
            probabilities = logits_under(oracle, ids, list(map(block_of, seen))).softmax(-1)
            probabilities[:, MASK] = 0
            best = {at: probabilities[at - shift].max(-1) for at in masks}
            surest = max(masks, key=lambda at: best[at].values)
            for at in masks:
                if at == surest or best[at].values > threshold:
                    confidences[at], canvas[at] = float(best[at].values), int(best[at].indices)
        return confidences

    for window in windows:
        doubtful = sorted((sure, at) for at, sure in fill(window).items() if sure < retry_below)
        for _, at in doubtful[: len(window) // 2]:
            canvas[at] = None
        fill(window)
    return canvas


def answer_in(canvas, prompt, max_tokens):
    answer = [*canvas[len(prompt) : len(prompt) + max_tokens], tiny.END]
    return answer[: answer.index(tiny.END)]


@pytest.mark.parametrize("retry_below", [0, 0.1])
@pytest.mark.parametrize("name", ["stable-diffcoder", "sdar"])
def test_blocks_from_position_zero_after_a_chunked_prompt(tmp_path, probed, name, retry_below):
    folder, oracle = write_layout(tmp_path, name)
    prompt = [*tiny.random_ids(300), MASK, 5]
    windows = [range(start, start + 4) for start in range(300, 324, 4)]
    canvas = plain_loop(
        oracle, prompt + [None] * 22, windows, lambda at: at // 4, 0, 0.08, retry_below
    )
    engine, _ = probed(prepare_bundle(folder))
    reply = engine.generate(prompt, max_tokens=21, threshold=0.08, remask_threshold=retry_below)
    assert reply.token_ids == answer_in(canvas, prompt, 21)


def test_bd3lm_shortens_its_last_block(tmp_path, probed):
    folder, oracle = write_layout(tmp_path, "coder-bd3lm")
    prompt = tiny.random_ids(299)
    windows = [range(299, 307), range(307, 312)]
    canvas = plain_loop(oracle, prompt + [None] * 13, windows, lambda at: (at - 299) // 8)
    reply = probed(prepare_bundle(folder))[0].generate(prompt, max_tokens=13, block_size=8)
    assert reply.token_ids == answer_in(canvas, prompt, 13)


@pytest.mark.parametrize("retry_below", [0, 0.2])
@pytest.mark.parametrize(("name", "shift"), [("llada", 0), ("qwen3-mdlm", 0), ("dream", 1)])
def test_infilling_sees_the_suffix(tmp_path, probed, name, shift, retry_below):
    folder, oracle = write_layout(tmp_path, name)
    prompt, suffix = tiny.random_ids(9), [MASK, *tiny.random_ids(6, seed=1)]
    canvas = [*prompt, *[None] * 16, *suffix]
    plain_loop(oracle, canvas, [range(9, 17), range(17, 25)], lambda at: 0, shift, 1, retry_below)
    engine, _ = probed(prepare_bundle(folder))
    options = {"max_tokens": 16, "strategy": "low_confidence", "block_size": 8}

    reply = engine.generate(prompt, suffix=suffix, remask_threshold=retry_below, **options)

    assert reply.token_ids == answer_in(canvas, prompt, 16)
    assert reply.token_ids != engine.generate(prompt, **options).token_ids
    assert (reply.passes > 16) == bool(retry_below)


def test_nemotrons_verified_text_is_that_of_transformers(tmp_path, probed):
    folder, oracle = write_layout(tmp_path, "nemotron")
    engine, _ = probed(prepare_bundle(folder))
    prompt = tiny.random_ids(30)
    expected = tiny.oracle_greedy(oracle, prompt, 50, suppress_tokens=[MASK])
    assert Reply.join(engine.stream(prompt, max_tokens=50)).token_ids == expected
