"""Compiles every GPU kernel at an 8B model's shapes, with no GPU, and lists what each one uses."""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from benchmarks.random_checkpoint import SHAPES
from remask.runtimes import packed
from remask.runtimes.kernels import common, triton_kernels
from remask.runtimes.kernels.arguments import FP8, Form, RopeWeights
from remask.runtimes.step_inputs import StepShape, views_of
from remask_export import Architecture

_OPTIONS = ("num_warps", "num_stages")


class Launch(NamedTuple):
    kernel: Any
    arguments: dict[str, Any]
    options: dict[str, int]


def launches(in_fp8: bool) -> list[Launch]:
    """One of each kernel, as a step launches it. With FP8, also with QK norms."""
    a, found = Architecture.from_config(SHAPES["nemotron-8b"]), list[Launch]()

    def record(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        options = {name: constants.pop(name) for name in _OPTIONS if name in constants}
        found.append(
            Launch(kernel, dict(zip(kernel.arg_names, args, strict=False)) | constants, options)
        )

    new = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    kernels, count, form = triton_kernels(), 32, Form.FP8 if in_fp8 else Form.PLAIN
    stored = FP8 if in_fp8 else torch.bfloat16
    inputs = views_of(new(1 << 20, dtype=torch.int32), StepShape(count, count, count, count))
    x, qkv = new(count, a.hidden), new(count, a.projections["qkv"][0])
    cache, tables = new(count, a.kv_heads, a.head_dim, dtype=stored), (new(1), new(1))
    gains = new(a.head_dim) if in_fp8 else None
    scales = (new(1, dtype=torch.float32),) * 2 if in_fp8 else None
    with mock.patch.object(common, "launch", record):
        kernels.norm(x, x, new(a.hidden), a.eps, form)
        kernels.rope(
            qkv, RopeWeights(tables, tables, gains, gains, a.eps), cache, cache, inputs.by_position
        )
        for window in (0, 4096):
            kernels.attention(qkv, cache, cache, inputs, window, x)
        kernels.quantise(x, form)
        kernels.swiglu(new(count, 2 * a.mlp), form)
        kernels.matmul(x.to(stored), new(a.projections["qkv"], dtype=stored), scales, qkv)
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


def all_resources(capability: int) -> Iterator[dict[str, Any]]:
    for in_fp8 in (False, True)[: 1 + (capability >= 89)]:
        yield from (resources(launch, capability) for launch in launches(in_fp8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", default=[80, 90, 100])
    for capability in parser.parse_args().sm:
        for each in all_resources(capability):
            print(json.dumps(each), flush=True)


if __name__ == "__main__":
    main()
