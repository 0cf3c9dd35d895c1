"""Each processor's matrix products, against NumPy. Arm's run under qemu-user."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from remask.bundle.precisions import run_length
from remask.runtimes.native import library, packing
from remask_export.rounding import input_scales, quantise, quantise_in_steps, rotated

SOURCES = Path(library.__file__).parent
ARM = ["aarch64-linux-gnu-gcc", "-static"]
FLAGS = Path("/proc/cpuinfo").read_text().split()
# The compiler, the lanes, and whether it has bf16 dot products.
PROCESSORS = {
    "plain-c-in-avx512s-layout": (["cc", "-DLANES=16", "-DTILE=12"], 16, False),
    "avx2": (["cc", "-march=haswell"], 8, False),
    "avx_vnni": (["cc", "-march=alderlake"], 8, False),
    "avx512bw": (["cc", "-march=skylake-avx512"], 16, False),
    "avx512_bf16": (["cc", "-march=cooperlake"], 16, True),  # with VNNI
    "arm-dotprod-bf16": ([*ARM, "-march=armv8.2-a+dotprod+bf16"], 4, True),
}
OUTPUTS, INPUTS = 37, 150  # no whole number of panels or blocks


@pytest.fixture(scope="module", params=PROCESSORS)
def processor(request, tmp_path_factory):
    """Each is compiled without a warning, and then run if this machine can."""
    name = request.param
    (compiler, *flags), lanes, has_bf16_dot = PROCESSORS[name]
    is_arm = compiler == ARM[0]
    if is_arm and not (os.environ.get("CI") or all(map(shutil.which, (compiler, "qemu-aarch64")))):
        pytest.skip("it needs gcc-aarch64-linux-gnu and qemu-user")
    if name.startswith("avx") and platform.machine() != "x86_64":
        pytest.skip("it needs a compiler for x86")
    program, source = (
        tmp_path_factory.mktemp("kernel") / name,
        Path(__file__).with_name("product.c"),
    )
    checks = ["-Og", "-Wall", "-Werror", "-Wno-unused-function", "-Wno-psabi", f"-I{SOURCES}"]
    subprocess.run([compiler, *flags, *checks, source, "-o", program, "-lm"], check=True)
    if name.startswith("avx") and name not in FLAGS:
        pytest.skip(f"it compiles, but this processor has no {name}")

    def multiply(packed, x, outputs=OUTPUTS, run=0, scales=b""):
        panels = np.concatenate(list(packed.pieces))
        sizes = [x.shape[1], outputs, panels[0].nbytes, len(x), packed.fp16_scales, run]
        given = np.int32([packed.kind, *sizes]).tobytes() + panels.tobytes() + x.tobytes() + scales
        command = ["qemu-aarch64", "-cpu", "max", program] if is_arm else [program]
        output = subprocess.run(command, input=given, capture_output=True, check=True).stdout
        return np.frombuffer(output, np.float32).reshape(len(x), outputs)

    return multiply, lanes, has_bf16_dot


def random_operands():
    """With a block of zeros, and a block in which every product is the largest."""
    chance = np.random.default_rng(0)
    w, x = (chance.normal(size=(rows, INPUTS)).astype(np.float32) for rows in (OUTPUTS, 29))
    w[0, :32], w[1, :32], x[0, :32], x[1, :32], x[2, 32:64] = 3, -3, 5, -5, 0
    return w, x


def dequantised(codes, scales):
    if codes.shape[2] == 16:
        values = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, 32) - 8.0
    else:
        values = codes - 128.0
    return (values * scales[..., None]).reshape(len(codes), -1)[:, :INPUTS]


@pytest.mark.parametrize(
    "kind", ["int8", "int4", "int8 from GGUF", "int4 from GGUF", "fp16", "bf16"]
)
def test_products_are_right_and_the_same_in_any_batch(processor, kind):
    multiply, lanes, has_bf16_dot = processor
    w, x = random_operands()
    if kind.startswith("int"):
        scale_type = np.float16 if "GGUF" in kind else ml_dtypes.bfloat16
        codes, scales = quantise(w, int(kind[3]), scale_type)
        # Through an identity matrix, the result is the activations as the kernels round them.
        ones = quantise(np.eye(INPUTS, dtype=np.float32), int(kind[3]))
        rounded = (
            multiply(packing.pack_integers(*ones, lanes), x, INPUTS) / dequantised(*ones).diagonal()
        )
        assert np.abs(rounded - x).max() < np.abs(x).max() / 120
        assert np.std(rounded - x) < 0.008 * np.std(x)
        expected = rounded @ dequantised(codes, scales).T

        def pack():
            return packing.pack_integers(codes, scales.astype(scale_type), lanes)
    else:
        w = w.astype(np.float16 if kind == "fp16" else ml_dtypes.bfloat16)
        inputs = x.astype(w.dtype) if kind == "bf16" and has_bf16_dot else x
        expected = inputs.astype(float) @ w.astype(float).T

        def pack():
            return packing.pack_floats(w, lanes, has_bf16_dot)

    together = multiply(pack(), x)
    np.testing.assert_allclose(together, expected, atol=1e-4, rtol=1e-5)
    for count in range(1, 14):
        np.testing.assert_array_equal(multiply(pack(), x[-count:]), together[-count:])
    x[3, 70] = np.nan
    assert np.isnan(multiply(pack(), x)).all(1).tolist() == [n == 3 for n in range(len(x))]


@pytest.mark.parametrize("inputs", [512, 384, 192])
@pytest.mark.parametrize(("bits", "error"), [(8, 0.013), (4, 0.1)])
def test_rotated_products_survive_an_outlier_and_are_the_same_in_any_batch(
    processor, inputs, bits, error
):
    multiply, lanes, _ = processor
    chance, run = np.random.default_rng(0), run_length(inputs, bits)
    w, x = (chance.normal(size=(rows, inputs)).astype(np.float32) for rows in (OUTPUTS, 29))
    w[:, 5] *= 40  # unrotated, it would leave the rest of its run a few codes
    scales = input_scales(inputs)
    rows = rotated(w, scales, run)
    codes, factors, *steps = (
        quantise(rows, 8, run=run) if bits == 8 else quantise_in_steps(rows, run)
    )

    def product(x):
        packed = packing.pack_integers(codes, factors, lanes, *steps)
        return multiply(packed, x, run=run, scales=scales.tobytes())

    together = product(x)
    assert np.std(together - x @ w.T) < error * np.std(x @ w.T)
    for count in (1, 2, 5, 12, 13):
        np.testing.assert_array_equal(product(x[-count:]), together[-count:])
    x[3, 70] = np.nan
    assert np.isnan(product(x)).all(1).tolist() == [n == 3 for n in range(len(x))]


@pytest.mark.parametrize("bits", [8, 4])
def test_a_massive_activation_on_a_massive_weight_overflows_no_sum(processor, bits):
    """Once rotated, both have the largest code at every input, and all products have one sign."""
    multiply, lanes, _ = processor
    run, places = run_length(512, bits), [0, 1, 2, 3, 5, 130, 255, 511]
    w = np.eye(512, dtype=np.float32)[places]
    x, scales = np.concatenate([3000 * w, -3000 * w]), input_scales(512)
    rows = rotated(w, scales, run)
    codes, factors, *steps = (
        quantise(rows, 8, run=run) if bits == 8 else quantise_in_steps(rows, run)
    )
    packed = packing.pack_integers(codes, factors, lanes, *steps)
    found = multiply(packed, x, len(w), run, scales.tobytes())
    np.testing.assert_allclose(found, x @ w.T, atol=3000 * (0.015 if bits == 8 else 0.1))


@pytest.mark.parametrize(("bits", "largest"), [(8, 127), (4, -8)])
def test_weights_round_better_than_by_the_largest_value_alone(bits, largest):
    w = np.random.default_rng(0).normal(size=(500, INPUTS)).astype(np.float32)
    blocks = w[:, :128].reshape(-1, 32)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / largest
    plain = np.clip(np.rint(blocks / scales), -128, 127 if bits == 8 else 7) * scales - blocks
    ours = (dequantised(*quantise(w, bits)) - w)[:, :128]
    assert np.square(ours).mean() < np.square(plain).mean() * 0.95
