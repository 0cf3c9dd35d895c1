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
    rope_name: str = "rope.",
    source: str = "qkv",
    is_gated: bool = False,
) -> Value:
    """From the norm before the QKV projection, to the output projection.

    If `is_gated`, the checkpoint has each query head followed by a gate on that head's output.
    """
    heads, width = shape.heads + 2 * shape.kv_heads, shape.heads * shape.size
    rows = np.arange(heads * shape.size + is_gated * width).reshape(-1, shape.size)
    gates = np.arange(1, 2 * shape.heads * is_gated, 2)
    rows = np.concatenate([np.delete(rows, gates, 0), rows[gates]])
    # Under a partial rope, each query's and key's dimensions move to where ours pairs them.
    if (order := paired_order(rope, shape.size)) is not None:
        turned = shape.heads + shape.kv_heads
        rows[:turned] = rows[:turned, order]
    moved = rows.ravel() if is_gated or order is not None else None
    norm = layer.gains("attention_norm", x)
    both = layer.linear("qkv", x, rows.size, norm=norm, source=source, order=moved)
    qkv = layer.columns(both, 0, heads * shape.size) if is_gated else both
    attended = layer.attention(qkv, shape, rope, rope_name, order)
    if is_gated:
        attended = layer.gated(attended, "sigmoid", layer.columns(both, qkv.width, width))
    return layer.linear("out", attended, x.width, add=add)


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
