"""Models whose layers have sliding windows or convolutions, and so several block tables."""

import numpy as np
import pytest
import torch

from remask.errors import ModelError
from remask.loading.fp8.cache import plan_fp8_cache
from remask.loading.fp8.runtimes import PeakRuntime
from remask.loading.models import prepare_bundle
from remask.program.caches import PAGE_SIZE
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.gpu.tensorrt import TensorRTRuntime, profiles_for
from remask.runtimes.onnx.cuda import OnnxGpuRuntime
from remask_build import compile_pieces
from tests import tiny
from tests.gpu import fake_tensorrt
from tests.gpu.conftest import PretendDevice
from tests.passes import LIMITS, batch_of, text_pass

SHAPES = {
    "Gemma3": {
        "head_dim": 8,
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "Lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}
POOL = LIMITS._replace(pages=32)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        body: tiny.write_checkpoint(tmp_path_factory.mktemp(body), body, **shape)
        for body, shape in SHAPES.items()
    }


@pytest.mark.parametrize("name", ["torch", "kernels", "tensorrt", "onnxruntime-gpu"])
@pytest.mark.parametrize("body", SHAPES)
def test_pages_behind_a_window_change_no_logit(request, tmp_path, models, body, name):
    bundle, ids = prepare_bundle(models[body]), tiny.random_ids(70)
    if name == "kernels":
        request.getfixturevalue("interpreted")
    if name == "tensorrt":
        compile_pieces(fake_tensorrt, bundle, profiles_for(POOL), tmp_path / "engines")
        runtime = TensorRTRuntime(
            fake_tensorrt, tmp_path / "engines", bundle, POOL, PretendDevice(0)
        )
    else:
        kind = OnnxGpuRuntime if name == "onnxruntime-gpu" else TorchRuntime
        runtime = kind(bundle, POOL, PretendDevice(0))
    runtime.capture_graphs()
    windows = runtime.layout.windows
    tables = np.random.default_rng(0).permutation(32)[: 6 * len(windows)].reshape(2, 3, -1)

    def run(*passes):
        batch = batch_of(*passes, tables=tables.reshape(2, -1).tolist(), groups=len(windows))
        return runtime.run(batch).numpy().copy()

    first = run(text_pass(0, ids[:65]))
    is_freed = np.array(windows) > 0
    tables[0, 0, is_freed] = tables[0, 2, is_freed]
    second = run(text_pass(65, ids[65:67]), text_pass(0, ids[:1]))
    third = run(text_pass(67, ids[67:]), text_pass(1, ids[1:2]))
    expected = tiny.oracle_logits(tiny.load_oracle(models[body]), ids)
    rows = [*range(67), 0, 67, 68, 69, 1]
    np.testing.assert_allclose(np.concatenate([first, second, third]), expected[rows], atol=3e-4)


def test_a_layers_peaks_are_its_own_where_layers_share_lanes(models):
    runtime = PeakRuntime(prepare_bundle(models["Gemma3"]), POOL, PretendDevice(0))
    groups = len(runtime.layout.windows)
    runtime.run(batch_of(text_pass(0, tiny.random_ids(9)), tables=[range(groups)], groups=groups))
    for cache, place in runtime.layout.places.items():
        page = runtime.lanes(cache).unflatten(1, (-1, PAGE_SIZE))[:, place.group]
        expected = page.unflatten(2, (2, 8)).abs().amax((1, 3)).T
        assert torch.equal(runtime.peaks[cache.layer, :2], expected)


def test_a_model_with_convolutions_refuses_an_fp8_cache(models):
    bundle, message = prepare_bundle(models["Lfm2"]), "convolution layers.*--kv-cache-dtype auto"
    with pytest.raises(ModelError, match=message):
        plan_fp8_cache(bundle, None)
    with pytest.raises(ModelError, match=message):
        TorchRuntime(bundle, POOL._replace(fp8_cache=True), PretendDevice(0))
