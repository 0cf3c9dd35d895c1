"""What every runtime must do with a ragged batch. Those for a GPU run on the CPU here."""

import sys

import numpy as np
import psutil
import pytest
import torch

from remask.forward import BlockGrid, block_layout, full_layout, text_layout
from remask.loading.models import prepare_bundle
from remask.program.caches import PAGE_SIZE
from remask.runtimes.autograd import Network, PaddedBatch
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.gpu.tensorrt import TensorRTRuntime, profiles_for
from remask.runtimes.kernels import reference
from remask.runtimes.native.runtime import NativeRuntime
from remask.runtimes.onnx import tiling
from remask.runtimes.onnx.cpu import OnnxCpuRuntime
from remask.runtimes.onnx.cuda import OnnxGpuRuntime
from remask_build import compile_pieces
from tests import tiny
from tests.gpu import fake_tensorrt
from tests.gpu.conftest import PretendDevice
from tests.passes import LIMITS, TABLES, batch_of, draft_pass, forward_pass, text_pass, tree_layout

A, B, C = (tiny.random_ids(LIMITS.slots, seed) for seed in range(3))
WINDOW = 40


@pytest.fixture(params=["native", "onnxruntime", "torch", "kernels", "tensorrt", "onnxruntime-gpu"])
def open_runtime(request, tmp_path):
    if request.param == "kernels":
        request.getfixturevalue("interpreted")

    def open_(bundle, limits=LIMITS):
        if request.param == "tensorrt":
            path = tmp_path / "engines"
            compile_pieces(fake_tensorrt, bundle, profiles_for(limits), path)
            return TensorRTRuntime(fake_tensorrt, path, bundle, limits, PretendDevice(0))
        if on_cpu := {"native": NativeRuntime, "onnxruntime": OnnxCpuRuntime}.get(request.param):
            return on_cpu(bundle, limits, 1)
        on_device = OnnxGpuRuntime if request.param == "onnxruntime-gpu" else TorchRuntime
        return on_device(bundle, limits, PretendDevice(0))

    return open_


@pytest.fixture
def runtime(open_runtime, tiny_bundle):
    return open_runtime(tiny_bundle)


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    """A bundle whose second layer has a sliding window, and its oracle."""
    options = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
    model = tiny.write_checkpoint(tmp_path_factory.mktemp("slides"), "Qwen3", head_dim=8, **options)
    return prepare_bundle(model), tiny.load_oracle(model)


def run(runtime, *passes, tables=TABLES):
    groups = len(runtime.layout.windows)
    tables = [[page * groups + n for page in table for n in range(groups)] for table in tables]
    logits = runtime.run(batch_of(*passes, tables=tables, groups=groups))
    return (logits.numpy() if torch.is_tensor(logits) else logits).copy()


def prefill(ids):
    return forward_pass(0, ids, text_layout(0, len(ids)), logit_indices=[])


def assert_close(found, *expected):
    np.testing.assert_allclose(found, np.concatenate(expected), atol=2e-4, equal_nan=False)


def masked_logits(oracle, ids, visible):
    mask = torch.where(torch.from_numpy(visible), 0, -1e30)[None, None]
    with torch.no_grad():
        return oracle(torch.tensor([ids]), attention_mask=mask).logits[0].numpy()


def tree_logits(oracle, text, ids, parents):
    """Each node's logits, from its own path alone."""
    paths = []
    for token, parent in zip(ids, parents, strict=True):
        paths.append([*(paths[parent] if parent >= 0 else text), token])
    return [tiny.oracle_logits(oracle, path)[-1:] for path in paths]


def test_prefill_and_decoding_in_one_batch_equal_each_alone(runtime, tiny_oracle):
    assert run(runtime, prefill(A[:100]), prefill(B[:30])).shape == (0, tiny.VOCAB)
    passes = [text_pass(100, A[100:101]), text_pass(30, B[30:35]), text_pass(0, C[:90])]

    together = run(runtime, *passes)

    a, b, c = (tiny.oracle_logits(tiny_oracle, ids) for ids in (A, B, C))
    assert_close(together, a[100:101], b[30:35], c[:90])
    alone = [run(runtime, each, tables=[table]) for each, table in zip(passes, TABLES, strict=True)]
    assert_close(together, *alone)


@pytest.mark.default_cases("native", "onnxruntime", "torch", "tensorrt", "onnxruntime-gpu")
def test_random_chunks_fill_scattered_pages(runtime, tiny_oracle):
    chance, texts, done = np.random.default_rng(0), (A, B, C), [0, 0, 0]
    expected = [tiny.oracle_logits(tiny_oracle, ids) for ids in texts]
    while live := [index for index in chance.permutation(3) if done[index] < LIMITS.slots]:
        spans = {i: slice(done[i], done[i] + chance.choice([1, 1, 2, 5, 9, 70])) for i in live}
        passes = [text_pass(span.start, texts[i][span]) for i, span in spans.items()]
        logits = run(runtime, *passes, tables=[TABLES[i] for i in live])
        assert_close(logits, *(expected[i][span] for i, span in spans.items()))
        for i, span in spans.items():
            done[i] = span.stop


def test_only_the_logits_that_were_asked_for_come_out(runtime, tiny_oracle):
    passes = forward_pass(0, A[:9], text_layout(0, 9), [8, 2, 2]), prefill(B[:70])
    logits = run(runtime, *passes, forward_pass(0, C[:4], text_layout(0, 4), [0]))
    a, c = tiny.oracle_logits(tiny_oracle, A[:9]), tiny.oracle_logits(tiny_oracle, C[:1])
    assert_close(logits, a[[8, 2, 2]], c)


def test_each_sequence_gets_its_own_samples(runtime, tiny_oracle):
    passes = [text_pass(0, A[:3]), prefill(B[:5]), text_pass(0, C[:2])]
    first, _, last = runtime.sample(runtime.run(batch_of(*passes)), [p.sampling for p in passes])
    for result, ids in ((first, A[:3]), (last, C[:2])):
        best = tiny.oracle_logits(tiny_oracle, ids).argmax(-1).tolist()
        assert [result.token(row) for row in range(len(ids))] == best
    (result,) = runtime.sample(runtime.run(batch_of(passes[1])), [passes[1].sampling])
    assert result.is_finite


def test_sequences_share_pages(runtime, tiny_oracle):
    shared = 2 * PAGE_SIZE
    run(runtime, prefill(A[:shared]))
    tables = [TABLES[0][:2] + table[2:] for table in TABLES]
    tails = [A[shared:70], B[:40], C[:1]]
    logits = run(runtime, *(text_pass(shared, tail) for tail in tails), tables=tables)
    assert_close(logits, *(tiny.oracle_logits(tiny_oracle, A[:shared] + t)[shared:] for t in tails))


def test_rejected_drafts_leave_no_trace(runtime, tiny_oracle):
    run(runtime, prefill(A[:30] + B[:20]))
    logits = run(runtime, text_pass(30, A[30:33]))
    assert_close(logits, tiny.oracle_logits(tiny_oracle, A[:33])[30:])


@pytest.mark.parametrize("nodes", [7, 64])
def test_a_node_of_a_tree_sees_only_its_ancestors(runtime, tiny_oracle, nodes):
    chance = np.random.default_rng(0)
    parents = [int(chance.integers(-1, node)) for node in range(nodes)]
    run(runtime, prefill(A[:30]))
    logits = run(runtime, forward_pass(30, B[:nodes], tree_layout(parents)), text_pass(0, C[:3]))
    expected = tree_logits(tiny_oracle, A[:30], B[:nodes], parents)
    assert_close(logits, *expected, tiny.oracle_logits(tiny_oracle, C[:3]))


def test_masks_see_the_text_up_to_their_draft_and_each_other(runtime, tiny_bundle, tiny_oracle):
    weights = {name: torch.tensor(array.astype("f")) for name, array in tiny_bundle.tensors()}
    network = Network(tiny_bundle.architecture, weights, torch.device("cpu"), torch.float32)
    adapter = {n.removeprefix("adapter."): w for n, w in weights.items() if "adapter." in n}

    def masks_after(text, count):
        """By the training backend, in one pass under a dense mask."""
        ids, at = torch.tensor([text + [0] * count]), torch.arange(len(text) + count)
        is_mask = (at >= len(text))[None, :, None]
        visible = is_mask | (at <= at[:, None])
        batch = PaddedBatch(ids, at[None], visible, at[None], adapter=adapter, is_mask=is_mask)
        return network.logits(batch)[0, len(text) :].numpy()

    run(runtime, prefill(B[:5]), prefill(A[:28]))
    logits = run(runtime, text_pass(5, B[5:6]), draft_pass(28, A[28:32], [3, 1, 2]))
    assert_close(
        logits,
        tiny.oracle_logits(tiny_oracle, B[:6])[5:],
        tiny.oracle_logits(tiny_oracle, A[:32])[29:],
        *(masks_after(A[:end], count) for end, count in ((30, 3), (31, 1), (32, 2))),
    )


def test_a_token_sees_all_of_its_block(runtime, tiny_oracle):
    grid = BlockGrid(size=8, offset=3)
    text = run(runtime, text_pass(0, A[:27], grid))
    block = run(runtime, forward_pass(27, A[27:35], block_layout(8)))
    blocks = grid.index_of(np.arange(35))
    expected = masked_logits(tiny_oracle, A[:35], blocks <= blocks[:, None])
    assert_close(expected, text, block)


def test_full_attention_takes_positions_in_any_order(runtime, tiny_oracle):
    order = np.random.default_rng(0).permutation(100)
    shuffled = forward_pass(0, [A[at] for at in order], full_layout(0, order))
    logits = run(runtime, shuffled, forward_pass(0, B[:9], full_layout(0, range(9))))
    a, b = (
        masked_logits(tiny_oracle, ids, np.ones((len(ids),) * 2, bool)) for ids in (A[:100], B[:9])
    )
    assert_close(logits, a[order], b)


def test_a_sliding_window_matches_transformers(open_runtime, sliding):
    runtime, oracle = open_runtime(sliding[0], LIMITS._replace(pages=24)), sliding[1]
    assert list(sliding[0].architecture.windows) == [0, WINDOW]
    a, b = tiny.oracle_logits(oracle, A), tiny.oracle_logits(oracle, B)
    assert_close(run(runtime, text_pass(0, A[:110]), text_pass(0, B[:38])), a[:110], b[:38])

    parents = [-1, -1, 0, 1, 2]
    tree = forward_pass(110, C[:5], tree_layout(parents))
    logits = run(runtime, tree, text_pass(38, B[38:43]))
    assert_close(logits, *tree_logits(oracle, A[:110], C[:5], parents), b[38:43])


def test_a_copied_page_is_independent_of_its_source(runtime, tiny_oracle):
    run(runtime, prefill(A[:40]))
    tables = [TABLES[0], [TABLES[0][0], TABLES[1][1]]]
    runtime.copy_page(tables[0][1], tables[1][1])
    logits = run(runtime, text_pass(40, B[:4]), text_pass(40, C[:4]), tables=tables)
    assert_close(logits, *(tiny.oracle_logits(tiny_oracle, A[:40] + t[:4])[40:] for t in (B, C)))


def test_clearing_zeroes_those_pages_and_no_others(open_runtime, tiny_bundle, tiny_oracle):
    used, fresh = open_runtime(tiny_bundle), open_runtime(tiny_bundle)
    run(used, prefill(A[:64]), prefill(B[:64]))
    used.clear_pages([])
    used.clear_pages(TABLES[0][:2])
    logits = run(used, text_pass(64, A[64:66]), text_pass(64, B[64:66]))
    after_zeros = run(fresh, text_pass(64, A[64:66]))
    assert_close(logits, after_zeros, tiny.oracle_logits(tiny_oracle, B[:66])[64:])


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux counts memory")
def test_unused_pages_take_no_memory_on_a_cpu(open_runtime, tiny_bundle, tiny_oracle):
    pages = (1 << 30) // (4 * PAGE_SIZE * tiny_bundle.architecture.cache_values_per_token)
    before = psutil.Process().memory_info().rss
    runtime = open_runtime(tiny_bundle, LIMITS._replace(pages=pages))
    logits = run(runtime, text_pass(0, A[:40]), tables=[[pages - 1, 0]])
    assert psutil.Process().memory_info().rss - before < 128 << 20
    assert_close(logits, tiny.oracle_logits(tiny_oracle, A[:40]))


@pytest.mark.parametrize("open_runtime", ["torch", "onnxruntime", "onnxruntime-gpu"], indirect=True)
def test_attention_in_chunks_gives_the_same_logits(runtime, tiny_oracle, monkeypatch):
    monkeypatch.setattr(tiling, "_MAX_GATHERED_SLOTS", 64)  # two sequences
    monkeypatch.setattr(reference, "_MAX_SCORES", 210)  # seven queries
    expected = [tiny.oracle_logits(tiny_oracle, ids) for ids in (A, B, C)]
    for span in (slice(0, 30), slice(30, 32)):
        logits = run(runtime, *(text_pass(span.start, ids[span]) for ids in (A, B, C)))
        assert_close(logits, *(each[span] for each in expected))
