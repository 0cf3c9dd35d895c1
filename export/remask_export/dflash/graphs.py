"""The two ends of a head's context in ONNX: the target's taps, and the write to the head's pool."""

from collections.abc import Sequence

import onnx_ir as ir

from remask_export.attention import cache_names
from remask_export.builder import Builder, TensorSource
from remask_export.dflash.weights import CONTEXT_KV, CONTEXT_NORM, FC
from remask_export.dflash_config import HeadConfig
from remask_export.linear import PRECISIONS, Linear

FEATURES = "features"  # [positions, taps * hidden]


def with_taps(model: ir.Model, taps: Sequence[int]) -> ir.Model:
    """Give a target's graph the residual stream after these layers as one more output."""
    if taps:
        values = ir.convenience.create_value_mapping(model.graph)
        tapped = [values[f"residual.{tap + 1}"] for tap in taps]
        features = ir.Value(name=FEATURES, type=tapped[0].type)
        model.graph.append(ir.node("Concat", tapped, {"axis": 1}, outputs=[features]))
        model.graph.outputs.append(features)
    return model


def build_context_graph(head: HeadConfig, precision: str, tensors: TensorSource) -> ir.Model:
    """From features, positions and slots to every layer's keys and values, written in place."""
    a, kind = head.architecture, PRECISIONS[precision]
    g, joined, width = (
        Builder(tensors, kind.dtype),
        len(head.taps) * a.hidden,
        a.kv_heads * a.head_dim,
    )
    linear, pool_shape = Linear(g, precision), list[int | str](["pool_slots", width])

    def norm(x: ir.Value, weight: str) -> ir.Value:
        return g.op("RMSNormalization", x, g.weight(weight), epsilon=a.eps)

    features = g.input(FEATURES, kind.dtype, ["positions", joined])
    positions, slots = (
        g.reshape(g.input(name, ir.DataType.INT64, ["positions"]), -1, 1)
        for name in ("positions", "slots")
    )
    context = norm(linear(FC, (a.hidden, joined), features), CONTEXT_NORM)
    stacked = linear(CONTEXT_KV, (a.cache_values_per_token, a.hidden), context)
    for index, new in enumerate(g.split(stacked, [width] * 2 * a.layers, axis=1)):
        layer, is_value = divmod(index, 2)
        if not is_value:
            new = norm(
                g.reshape(new, -1, a.kv_heads, 1, a.head_dim), f"layers.{layer}.k_norm.weight"
            )
            new = g.op("RotaryEmbedding", new, g.weight("rope.0"), g.weight("rope.1"), positions)
            new = g.reshape(new, -1, width)
        if kind.cache_dtype != kind.dtype:
            new = g.op("Cast", new, to=kind.cache_dtype)
        name, updated = cache_names(a.layers)[index]
        written = g.op("ScatterND", g.input(name, kind.cache_dtype, pool_shape), slots, new)
        g.output(written, updated, kind.cache_dtype, pool_shape)
    return g.model()
