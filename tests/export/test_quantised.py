"""Checkpoints as publishers quantise them."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from remask.errors import ModelError
from remask.loading.models import prepare_bundle
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.onnx.cpu import OnnxCpuRuntime
from tests import tiny
from tests.export.quantised_layouts import LAYOUTS, compressed, write_quantised
from tests.files import edit_json
from tests.goldens import ROOT
from tests.passes import LIMITS, batch_of, text_pass
from tests.probe import native_runtime

IDS = tiny.random_ids(30)


def logits_on_each_runtime(bundle):
    runtimes = OnnxCpuRuntime(bundle, LIMITS, 1), TorchRuntime(bundle, LIMITS, Device())
    return [
        np.asarray(r.run(batch_of(text_pass(0, IDS)))) for r in (native_runtime(bundle), *runtimes)
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_logits_of_its_dequantised_weights(tmp_path, tiny_model, layout):
    quantised, plain = write_quantised(tiny_model, tmp_path, layout)
    expected = tiny.oracle_logits(tiny.load_oracle(plain), IDS)
    for logits in logits_on_each_runtime(prepare_bundle(quantised)):
        np.testing.assert_allclose(logits, expected, atol=1e-3)


@pytest.mark.parametrize("layout", ["fp8 blocks", "gptq"])
def test_experts_and_a_partial_rope_are_read_too(tmp_path, layout):
    quantised, plain = map(prepare_bundle, write_quantised(ROOT / "llada2", tmp_path, layout))
    expected = native_runtime(plain).run(batch_of(text_pass(0, IDS)))
    for logits in logits_on_each_runtime(quantised):
        np.testing.assert_allclose(logits, expected, atol=1e-3)


@pytest.mark.parametrize("layout", ["compressed channel", "awq"])
def test_a_bundle_keeps_the_stored_size_unless_it_is_quantised_anew(tmp_path, layout):
    model = tiny.write_checkpoint(tmp_path / "model", hidden_size=384, intermediate_size=512)
    quantised, plain = write_quantised(model, tmp_path, layout)
    stored = load_file(quantised / "model.safetensors")
    published = sum(tensor.nbytes for name, tensor in stored.items() if ".layers." in name)
    held = sum(
        x.nbytes for name, x in prepare_bundle(quantised).tensors() if name.startswith("layers.")
    )
    assert held < 1.08 * published
    one, other = (dict(prepare_bundle(f, precision="int8").tensors()) for f in (quantised, plain))
    np.testing.assert_array_equal(*(each["layers.1.down.weight.codes"] for each in (one, other)))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, r"gptq \(3 bits"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, r"awq \(4 bits, gemv"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"modelopt \(NVFP4"),
        (
            compressed("nvfp4-pack-quantized", type="float", num_bits=4),
            r"compressed-tensors \(nvfp4",
        ),
    ],
)
def test_another_quantisation_says_what_to_use(tmp_path, tiny_model, settings, named):
    folder, _ = write_quantised(tiny_model, tmp_path, "awq")
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(
        ModelError, match=f"unsupported quantisation {named}.*use the bf16 original"
    ):
        prepare_bundle(folder)


@pytest.mark.parametrize(
    ("layout", "kind", "change", "message"),
    [
        ("awq", "qzeros", None, "lacks its 'qzeros'"),
        ("gptq", "g_idx", lambda groups: groups + 99, "shapes disagree"),
        ("fp8 blocks", "weight_scale_inv", lambda scales: scales[:2], "2 scales don't fit"),
        ("fp8 tensor", "weight_scale", lambda scale: scale / 0, "NaN or infinity"),
    ],
)
def test_a_broken_matrix_is_named(tmp_path, tiny_model, layout, kind, change, message):
    folder, _ = write_quantised(tiny_model, tmp_path, layout)
    tensors, name = load_file(folder / "model.safetensors"), f"model.layers.1.mlp.up_proj.{kind}"
    old = tensors.pop(name)
    save_file(tensors | ({name: change(old)} if change else {}), folder / "model.safetensors")
    with pytest.raises(ModelError, match=rf"layers\.1\.mlp\.up_proj.*{message}"):
        prepare_bundle(folder)
