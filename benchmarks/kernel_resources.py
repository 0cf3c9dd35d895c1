"""Compiles every GPU kernel at an 8B model's shapes, with no GPU, and lists what each one uses."""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from benchmarks.random_checkpoint import SHAPES
from remask.runtimes import packed
from remask.runtimes.kernels import common, triton_kernels
from remask.runtimes.kernels.arguments import FP8, ExpertMatrices, Form, RopeWeights, Router
from remask.runtimes.step_inputs import StepShape, views_of
from remask_export import Architecture
from remask_export.recognition import recognise

_OPTIONS = ("num_warps", "num_stages")


class Launch(NamedTuple):
    kernel: Any
    arguments: dict[str, Any]
    options: dict[str, int]


def recognised_shape(shape: str) -> Architecture:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape]), encoding="utf-8")
        return recognise(Path(folder), shape).architecture


def launches(shape: str, in_fp8: bool) -> list[Launch]:
    """One of each kernel, as a step launches it. With FP8, also with QK norms."""
    a, found = recognised_shape(shape), list[Launch]()

    def record(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        options = {name: constants.pop(name) for name in _OPTIONS if name in constants}
        found.append(
            Launch(kernel, dict(zip(kernel.arg_names, args, strict=False)) | constants, options)
        )

    new = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    kernels, count, form = triton_kernels(), 32, Form.FP8 if in_fp8 else Form.PLAIN
    stored = FP8 if in_fp8 else torch.bfloat16
    inputs = views_of(new(1 << 20, dtype=torch.int32), StepShape(count, count, count, count))
    x = new(count, a.hidden)
    scales = (new(1, dtype=torch.float32),) * 2 if in_fp8 else None
    with mock.patch.object(common, "launch", record):
        kernels.norm(x, x, new(a.hidden), a.eps, form)
        for layer in {a.heads_of(layer): layer for layer in range(a.layers)}.values():
            (kv_heads, size, _), shapes = a.heads_of(layer), a.matrices(layer)
            qkv, cache = new(count, shapes["qkv"][0]), new(count, kv_heads, size, dtype=stored)
            tables, gains = (new(1), new(1)), new(size) if in_fp8 or a.value_norm else None
            rope = RopeWeights(tables, tables, gains, gains, a.eps, a.value_norm)
            kernels.rope(qkv, rope, cache, cache, inputs.by_position)
            for window in (0, 4096):
                kernels.attention(
                    qkv, cache, cache, inputs, window, 1.0, new(count, shapes["out"][1])
                )
        kernels.quantise(x, form)
        kernels.swiglu(new(count, 2 * a.mlp), form)
        kernels.matmul(x.to(stored), new(a.projections["qkv"], dtype=stored), scales, qkv)
        if shape == "nemotron-8b":  # it has no experts, so those of another model stand in
            a = recognised_shape("llada2-mini")
        e = a.experts
        assert e
        of_router = new(e.count, dtype=torch.float32)
        routes = kernels.route(
            new(count, e.count, dtype=torch.float32),
            Router(e, of_router, None),
            inputs.by_position.slots,
        )
        matrices = tuple(
            ExpertMatrices(new(e.count, *size, dtype=stored), scales and scales[0])
            for size in a.mlp_matrices(e.width).values()
        )
        kernels.experts(new(count, a.hidden), routes, matrices, a.gelu, new(count, a.hidden))
        if not in_fp8:
            table = new(count, packed.COLUMNS, dtype=torch.float32)
            kernels.sampling(new(count, a.vocab), inputs.by_row, inputs.heap, table)
    return found


def resources(launch: Launch, capability: int) -> dict[str, Any]:
    """Pointers are declared aligned, as a real launch finds them. Spills show as stack bytes."""
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(launch.kernel.params):
        value = launch.arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = mangle_type(value)
            if torch.is_tensor(value):
                aligned[index,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(
        launch.kernel, signature, constexprs=constants, attrs=aligned
    )
    compiled = triton.compile(
        source, target=GPUTarget("cuda", capability, 32), options=launch.options
    )
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "kernel": launch.kernel.__name__,
        "sm": capability,
        "fp8": any("fp8" in kind for kind in signature.values()),
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": compiled.metadata.shared,
        "wgmma": "wgmma" in compiled.asm["ptx"],
    }


def all_resources(shape: str, capability: int) -> Iterator[dict[str, Any]]:
    for in_fp8 in (False, True)[: 1 + (capability >= 89)]:
        yield from (resources(launch, capability) for launch in launches(shape, in_fp8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", default=[80, 90, 100])
    parser.add_argument(
        "--shape", choices=("nemotron-8b", "diffusion-gemma"), default="nemotron-8b"
    )
    arguments = parser.parse_args()
    for capability in arguments.sm:
        for each in all_resources(arguments.shape, capability):
            print(json.dumps(each), flush=True)


if __name__ == "__main__":
    main()
