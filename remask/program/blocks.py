"""The blocks that most models are made of."""

import numpy as np

from remask.program.ops import Activation, AttentionShape, Routing, Value
from remask.program.rope import Rope, paired_order
from remask.program.tracer import Tracer


def attention(
    layer: Tracer,
    x: Value,
    shape: AttentionShape,
    rope: Rope,
    *,
    add: Value | None,
    norm: str | None = "attention_norm",
    rope_name: str = "rope.",
    source: str = "qkv",
    is_gated: bool = False,
    only_writes: bool = False,
) -> Value:
    """From the norm before the QKV projection, to the output projection.

    If `is_gated`, the checkpoint has each query head followed by a gate on that head's output.
    With `only_writes` it ends once the keys and values are in the KV cache.
    """
    queries, both = shape.heads * shape.size, 2 * shape.kv_heads * shape.size
    order, gains = qkv_order(shape, rope, is_gated), layer.gains(norm, x) if norm else None
    width = queries + both + is_gated * queries
    projected = layer.linear("qkv", x, width, norm=gains, source=source, order=order)
    if only_writes:
        own = layer.columns(projected, queries, both)
        return layer.attention(own, shape._replace(heads=0), rope, rope_name)
    qkv = layer.columns(projected, 0, queries + both) if is_gated else projected
    attended = layer.attention(qkv, shape, rope, rope_name)
    if is_gated:
        attended = layer.gated(attended, "sigmoid", layer.columns(projected, qkv.width, queries))
    return layer.linear("out", attended, x.width, add=add)


def qkv_order(shape: AttentionShape, rope: Rope, is_gated: bool = False) -> np.ndarray | None:
    """Of a checkpoint's rows: any gates go last, and rope's pairs go where ours has them."""
    if (order := paired_order(rope, shape.size)) is None and not is_gated:
        return None
    heads = shape.heads * (1 + is_gated) + 2 * shape.kv_heads
    rows = np.arange(heads * shape.size).reshape(heads, -1)
    gates = np.arange(1, 2 * shape.heads * is_gated, 2)
    rows, turned = (
        np.concatenate([np.delete(rows, gates, 0), rows[gates]]),
        shape.heads + shape.kv_heads,
    )
    if order is not None:
        rows[:turned] = rows[:turned, order]
    return rows.ravel()


def mlp(
    layer: Tracer,
    x: Value,
    width: int,
    *,
    add: Value | None,
    norm: str | None = "mlp_norm",
    activation: Activation = "silu",
    source_prefix: str = "",
) -> Value:
    """A gated MLP. With a `source_prefix`, its tensors have other entries in the family's table."""
    gains = layer.gains(norm, x) if norm else None
    inner = layer.linear(
        "gate_up", x, width, norm=gains, activation=activation, source=f"{source_prefix}gate_up"
    )
    return layer.linear("down", inner, x.width, add=add, source=f"{source_prefix}down")


def experts(layer: Tracer, x: Value, routing: Routing) -> Value:
    """A router and its experts, for an `x` that is normed already."""
    logits = layer.linear("router", x, routing.count, is_exact=True)
    return layer.experts(x, logits, routing, "silu")


def head(
    g: Tracer, x: Value, vocab: int, tied: bool, scale: float = 1, cap: float | None = None
) -> Value:
    """The final norm and the LM head. `scale` is folded into the norm's gains."""
    norm = g.gains("norm", x, scale)
    logits = g.linear("embedding" if tied else "head", g.logit_rows(x), vocab, norm=norm)
    return g.pointwise("softcap", logits, constant=cap) if cap else logits
