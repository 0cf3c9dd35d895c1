"""Compiles every GPU kernel at an 8B model's shapes, with no GPU, and lists what each one uses."""

import argparse
import json
import math
import re
import subprocess
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import create_function_from_signature

from benchmarks.random_checkpoint import GPT_OSS_120B, SHAPES
from remask.bundle.precisions import BLOCK
from remask.models.architecture import Architecture
from remask.models.gpt_oss import GptOss
from remask.program.caches import StateShape
from remask.program.ops import Attention, Experts, Linear
from remask.runtimes.gpu.products import COUNTERS, Matrix, Products
from remask.runtimes.gpu.step_inputs import StepShape, views_of
from remask.runtimes.kernels import arguments, common, results, triton_kernels
from remask.runtimes.kernels.arguments import FP8, Activations, Epilogue, Form, Weights
from remask_export.checkpoint.detect import recognise

_FORMS = ("bf16", "fp8", "4-bit", "mxfp4")  # of the weights. MXFP4 takes gpt-oss's shapes
_GROUP = 128  # 4-bit weights that share a scale

_new = partial(torch.empty, dtype=torch.bfloat16, device="meta")


def recognised_shape(shape: str) -> Architecture:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape]), encoding="utf-8")
        return recognise(Path(folder), shape).architecture


def launches(shape: str, form: str, count: int) -> list[Any]:
    """The calls of `common.launch` in a step. FP8 also has QK norms and an FP8 cache."""
    a, kernels, in_fp8 = recognised_shape(shape), triton_kernels(), form == "fp8"
    products = Products(kernels, True, _new(COUNTERS, dtype=torch.int32))
    of_x = Form.FP8 if in_fp8 else Form.PLAIN
    sizes = StepShape(count, count, count, count, groups=2, sequences=count)
    inputs = views_of(_new(1 << 20, dtype=torch.int32), sizes)
    residual, at = _new(count, a.hidden), inputs.by_position
    ops, plain = a.program.ops, Epilogue(torch.bfloat16)

    def project(name: str, x: Activations, epilogue: Epilogue) -> Activations:
        return products.project(Matrix(*_weights(form, *a.layer_matrices[name])), x, epilogue)

    with mock.patch.object(common, "launch") as launch:
        _, x = kernels.norm(arguments.Pending(residual, residual), _new(a.hidden), a.eps, of_x)
        for op in {op.shape: op for op in ops if isinstance(op, Attention)}.values():
            layer, (heads, kv_heads, size, *_, value_norm) = f"layers.{op.cache.layer}", op.shape
            keys = _new(count, kv_heads, size, dtype=FP8 if in_fp8 else torch.bfloat16)
            cache = arguments.Cache(keys, keys, _new(1, dtype=torch.float32) if in_fp8 else None)
            tables, gains = (_new(1), _new(1)), _new(size) if in_fp8 or value_norm else None
            weights = arguments.RopeWeights(tables, tables, gains, gains, a.eps, value_norm)
            rope = arguments.Rope(weights, cache, at)
            fused = plain._replace(rope=rope) if size <= 128 else plain
            queries = project(f"{layer}.qkv", x, fused).operand
            attended = Activations.empty(residual, heads * size, of_x, size)
            kernels.attention(queries, cache, inputs, 4096 * in_fp8, 1.0, at.slots, attended)
            project(f"{layer}.out", attended, plain)
            kernels.rope(_new(count, op.inputs[0].width), rope)  # beside cuBLAS or TensorRT
            kernels.rope(queries, rope._replace(writes=False))
        activation = next(op.activation for op in ops if isinstance(op, Linear) and op.activation)
        inner = project(f"{layer}.gate_up", x, plain._replace(activation=activation, form=of_x))
        project(f"{layer}.down", inner, plain)
        kernels.swiglu(_new(count, 2 * a.mlp), of_x)
        if form == "bf16":
            kernels.conv(
                residual, _new(a.hidden, 1, 3), _new(8, count, a.hidden // 8), inputs, residual
            )
            s = StateShape(1, 16, 32, 128, 128, 4)  # Qwen3.5-9B's
            rates, matrices = _new(s.heads).float(), _new(2, *s.matrices).float()
            delta = arguments.DeltaLayer(
                _new(1, 1, s.taps), rates, rates, matrices, _new(2, *s.log)
            )
            kernels.delta(_new(count, s.channels), rates, delta, inputs, residual)
            last = arguments.Pending(residual, residual, inputs.by_row.logit_indices)
            kernels.norm(last, _new(a.hidden), a.eps, Form.PLAIN)
            logits = products.plain(residual, _new(a.vocab, a.hidden))
            kernels.resolve(inputs, inputs.heap, a.vocab)
            table = _new(count, results.SOFT_EMBEDDING, dtype=torch.float32)
            kernels.sampling(logits, inputs.by_row, inputs.heap, table)
            kernels.accept(inputs, inputs.heap, table)
        if shape == "nemotron-8b":  # it has no experts, so those of another model stand in
            ops = recognised_shape("llada2-mini").program.ops
        experts = next(op for op in ops if isinstance(op, Experts))
        e, rows = experts.routing, _new(count, experts.out.width)
        scores = products.plain(rows.float(), _new(e.count, experts.out.width).float())
        routes = kernels.route(scores, arguments.Router(e, scores[0], None), at.slots)
        stacked = tuple(_weights(form, e.count, *s) for s in list(experts.matrices.values())[:2])
        kernels.experts(rows, routes, stacked, experts.activation, rows)
    return launch.call_args_list


def gpt_oss_launches(count: int) -> list[Any]:
    """Those that only gpt-oss makes: attention with sinks, and MXFP4 experts with biases."""
    a, kernels = GptOss.from_config(GPT_OSS_120B), triton_kernels()
    sizes = StepShape(count, count, count, count, groups=2, sequences=count)
    inputs = views_of(_new(1 << 20, dtype=torch.int32), sizes)
    op = next(op for op in a.program.ops if isinstance(op, Experts))
    keys, rows = _new(count, a.kv_heads, a.head_dim), _new(count, a.hidden)
    queries, slots = _new(count, a.heads * a.head_dim), inputs.by_position.slots
    cache, sinks = arguments.Cache(keys, keys), _new(a.heads).float()
    shapes = [(op.routing.count, *shape) for shape in list(op.matrices.values())[:2]]
    stacked = tuple(_weights("mxfp4", *shape) for shape in shapes)
    biases = tuple(_new(shape[:2]) for shape in shapes)
    with mock.patch.object(common, "launch") as launch:
        for window in set(a.windows):
            out = Activations(queries)
            kernels.attention(queries, cache, inputs, window, 1.0, slots, out, sinks)
        router = arguments.Router(op.routing, None, None)
        routes = kernels.route(_new(count, op.routing.count).float(), router, slots)
        kernels.experts(rows, routes, stacked, op.activation, rows, biases)
    return launch.call_args_list


def _weights(form: str, *shape: int) -> Weights:
    *stack, outputs, inputs = shape
    if form == "mxfp4":
        sizes = (outputs, inputs // 2), (inputs // BLOCK, outputs)
        return Weights(*(_new(*stack, *size, dtype=torch.uint8) for size in sizes))
    if form == "4-bit":
        scales = _new(*stack, inputs // math.gcd(inputs, _GROUP), outputs, dtype=torch.int32)
        return Weights(_new(*stack, outputs, inputs // 2, dtype=torch.uint8), scales)
    if form == "fp8":
        return Weights(_new(shape, dtype=FP8), _new(*stack, 1, outputs, dtype=torch.float32))
    return Weights(_new(shape))


def compiled_as_launched(launch: Any, capability: int) -> Any:
    """Triton's own binder specialises the arguments, so this is the kernel that a GPU would get."""
    (kernel, _grid, *args), target = launch.args, GPUTarget("cuda", capability, 32)
    backend = triton.compiler.make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound = bind(*args, **launch.kwargs)
    options, signature, constants, aligned = kernel._pack_args(backend, launch.kwargs, *bound)
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=target, options=options.__dict__)


def resources(compiled: Any) -> dict[str, Any]:
    """Spills show as stack bytes."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": compiled.metadata.shared,
        "wgmma": "wgmma" in compiled.asm["ptx"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", default=[80, 90, 100])
    parser.add_argument(
        "--shape", choices=("nemotron-8b", "diffusion-gemma"), default="nemotron-8b"
    )
    parser.add_argument("--weights", choices=_FORMS, nargs="+", default=_FORMS)
    parser.add_argument("--positions", type=int, nargs="+", default=[16, 32, 64, 1024])
    flags = parser.parse_args()
    seen = set()
    for capability, form, count in product(flags.sm, flags.weights, flags.positions):
        if form == "fp8" and capability < 89:
            continue
        made = gpt_oss_launches(count) if form == "mxfp4" else launches(flags.shape, form, count)
        for launch in made:
            if (compiled := compiled_as_launched(launch, capability)).hash not in seen:
                seen.add(compiled.hash)
                about = {"kernel": launch.args[0].__name__, "sm": capability, "weights": form}
                sizes = {name: launch.kwargs.get(name.upper()) for name in ("rows", "outputs")}
                print(json.dumps(about | sizes | resources(compiled)), flush=True)


if __name__ == "__main__":
    main()
