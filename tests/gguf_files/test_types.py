"""What becomes of each type of weights."""

import json

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from remask import Engine
from remask.cli import main
from remask.loading.models import default_precision, prepare_bundle
from remask.loading.selection import choose
from remask_export.checkpoint.checkpoint import Checkpoint
from tests import tiny
from tests.gguf_files.files import CONVERTED, quantised, rewrite
from tests.goldens import ROOT
from tests.passes import run_alone, text_pass

IDS = tiny.random_ids(40)


def can_dequantise(kind):
    try:
        return gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind).size > 1
    except NotImplementedError:
        return False


def stored_values(bundle, name):
    """An integer matrix of a bundle, and its bits."""
    tensors = dict(bundle.tensors())
    codes, scales = tensors[f"{name}.codes"], tensors[f"{name}.scales"].astype(np.float32)
    bits = codes.shape[2] // 4
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, 32)
    values = (codes.astype(np.float32) - 2 ** (bits - 1)) * scales[..., None]
    return values.reshape(len(codes), -1), bits


def logits_of(path, **options):
    return run_alone(choose(path, kv_cache_mb=1, **options).runtime, text_pass(0, IDS))


def random_blocks(kind, rows, columns):
    """The library can't quantise to most types, but any bytes with modest scales are a block."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (400 * 256 // weights, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    usable = blocks[(peaks > 0.01) & (peaks < 1000)]
    return np.resize(usable, (rows, columns // weights * size))


@pytest.mark.parametrize("kind", list(filter(can_dequantise, Type)), ids=lambda kind: kind.name)
def test_int8_adds_next_to_no_error_to_any_type(tmp_path, kind):
    down, wide = random_blocks(kind, 32, 256), np.ones((256, 32), np.float32)
    tensors = {f"blk.{n}.ffn_{part}.weight": wide for n in (0, 1) for part in ("gate", "up")}
    tensors |= {f"blk.{n}.ffn_down.weight": (down, kind) for n in (0, 1)}
    path = rewrite(tmp_path / "m.gguf", keys={"qwen3.feed_forward_length": 256}, tensors=tensors)
    bundle, expected = prepare_bundle(path), gguf.dequantize(down, kind)
    found, bits = stored_values(bundle, "layers.1.down.weight")
    assert (bundle.recipe.precision, bits) == ("int8", 4 if kind == Type.Q4_0 else 8)
    is_exact = kind in (Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.IQ4_NL)
    assert np.linalg.norm(found - expected) <= (0 if is_exact else 0.007) * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("source", "kind"), [("llama", "Q8_0"), ("phi3", "Q4_0"), ("qwen3.5-moe", "Q4_0")]
)
def test_q8_0_and_q4_0_keep_their_values_where_rows_and_columns_move(tmp_path, source, kind):
    path = quantised(tmp_path, kind, source)
    bundle, weights = prepare_bundle(path), Checkpoint.open(path).weights
    names = [f"{name}.weight" for name, (_, n) in bundle.program().matrices.items() if n % 32 == 0]
    assert len(names) > 8
    for name in names:
        found, bits = stored_values(bundle, name)
        assert bits == int(kind[1]) and np.array_equal(found, weights.read(name)), name


def test_each_part_of_a_matrix_keeps_its_values_if_it_can(tmp_path):
    types = {"attn_q": Type.Q4_0, "attn_k": Type.Q4_1}
    path = rewrite(
        tmp_path / "m.gguf", "llama", lambda name: types.get(name.split(".")[-2], Type.Q8_0)
    )
    found, _ = stored_values(prepare_bundle(path), "layers.0.qkv.weight")
    errors = np.abs(found - Checkpoint.open(path).weights.read("layers.0.qkv.weight")).max(1)
    assert not errors[:32].any() and not errors[48:].any()
    assert 0 < errors[32:48].max() < 0.004


def test_nvfp4_takes_its_second_scale(tmp_path):
    blocks = random_blocks(Type.NVFP4, 32, 64)
    tensors = {"blk.0.attn_output.weight": (blocks, Type.NVFP4)}
    tensors |= {f"blk.0.attn_output.{end}": np.float32([0.25]) for end in ("scale", "input_scale")}
    weights = Checkpoint.open(rewrite(tmp_path / "m.gguf", tensors=tensors)).weights
    assert np.array_equal(
        weights.read("layers.0.out.weight"), gguf.dequantize(blocks, Type.NVFP4) / 4
    )


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_runtimes_give_the_dequantised_weights_logits(tmp_path, kind):
    path = quantised(tmp_path, kind)
    reader = gguf.GGUFReader(path)
    plain = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    expected = logits_of(rewrite(tmp_path / "plain.gguf", tensors=plain))
    for runtime in ("native", "onnxruntime"):
        assert np.std(logits_of(path, runtime=runtime) - expected) < 0.03 * np.std(expected)
    for runtime in ("native", "torch"):
        found = logits_of(path, runtime=runtime, precision="fp32")
        np.testing.assert_allclose(found, expected, atol=1e-3)
    is_packed = "layers.0.qkv.weight.packed" in prepare_bundle(path, precision="bf16").index
    assert is_packed == (kind == "Q4_0")


def test_a_gpu_does_not_quantise_it_again(tmp_path):
    seen = []
    Checkpoint.open(quantised(tmp_path, "Q8_0"), vet=seen.append)
    assert default_precision(seen[0], "fp8", offers_int8=False) == "bf16"


def test_doctor_names_the_types_and_the_precision(tmp_path, capsys):
    assert main(["doctor", str(quantised(tmp_path, "Q4_0"))]) == 0
    output = capsys.readouterr().out
    assert "GGUF: 100% Q4_0" in output and "fits: native in int8" in output


def test_it_has_a_drafter_and_is_one(tmp_path):
    golden, path = ROOT / "dflash", quantised(tmp_path, "Q8_0", "dflash-target")
    case = json.loads((golden / "golden.json").read_text())["cases"][0]
    request = {"prompt": case["prompt_ids"], "max_tokens": 24}
    pairs = (path, golden / "target"), (path, golden / "drafter"), (golden / "target", path)
    for target, drafter in pairs:
        with Engine.load(target, kv_cache_mb=8) as engine:
            expected = engine.generate(**request).token_ids
        with Engine.load(target, drafter=drafter, kv_cache_mb=8) as engine:
            assert engine.generate(**request).token_ids == expected
        assert choose(target, drafter=drafter, kv_cache_mb=8).drafter


def test_it_cannot_be_fine_tuned(tmp_path, capsys):
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 20)
    assert main(["finetune", str(CONVERTED / "qwen3.gguf"), str(data), "-o", f"{tmp_path}/o"]) == 1
    assert "a GGUF file can't be fine-tuned" in capsys.readouterr().err
