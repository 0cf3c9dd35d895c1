"""The blocks that most models are made of."""

import numpy as np

from remask.program.ops import Activation, AttentionShape, Value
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
) -> Value:
    """From the norm before the QKV projection, to the output projection."""
    heads, rows = shape.heads + 2 * shape.kv_heads, None
    # Under a partial rope, each query's and key's dimensions move to where ours pairs them.
    if (order := paired_order(rope, shape.size)) is not None:
        by_head = np.arange(heads * shape.size).reshape(heads, -1)
        by_head[: -shape.kv_heads] = by_head[: -shape.kv_heads, order]
        rows = by_head.ravel()
    norm = layer.gains("attention_norm", x)
    qkv = layer.linear("qkv", x, heads * shape.size, norm=norm, source=source, order=rows)
    attended = layer.attention(qkv, shape, rope, rope_name, order)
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


def head(
    g: Tracer, x: Value, vocab: int, tied: bool, scale: float = 1, cap: float | None = None
) -> Value:
    """The final norm and the LM head. `scale` is folded into the norm's gains."""
    norm = g.gains("norm", x, scale)
    logits = g.linear("embedding" if tied else "head", g.logit_rows(x), vocab, norm=norm)
    return g.pointwise("softcap", logits, constant=cap) if cap else logits
