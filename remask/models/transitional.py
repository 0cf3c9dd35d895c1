"""What the hand-written passes still ask of an architecture."""

# mypy: ignore-errors
from functools import cached_property
from types import SimpleNamespace

from remask.program import ops


class Transitional:
    def _ops(self, kind):
        return [op for op in self.program.ops if isinstance(op, kind)]

    @cached_property
    def _attentions(self):
        return self._ops(ops.Attention)

    def window_of(self, layer):
        return self._attentions[layer].shape.window

    def heads_of(self, layer):
        from collections import namedtuple

        op = self._attentions[layer]
        heads = namedtuple("Heads", "kv_heads size rope_tables")
        return heads(op.shape.kv_heads, op.shape.size, op.key_rope[0][:-1])

    def is_sparse(self, layer):
        return f"layers.{layer}.experts.0.down" in self.layer_matrices

    def matrices(self, layer):
        names = {m: f"layers.{layer}.{m}" for m in ("qkv", "out", "gate_up", "down")}
        return {m: self.layer_matrices[n] for m, n in names.items() if n in self.layer_matrices}

    def mlp_matrices(self, width):
        return {"gate_up": (2 * width, self.hidden), "down": (self.hidden, width)}

    projections = property(lambda self: self.matrices(0))
    cache_width = property(lambda self: self.program.layout.width)
    gelu = property(lambda self: self.activation != "silu")
    value_norm = property(lambda self: self._attentions[0].shape.value_norm)
    has_llamas_arithmetic = property(
        lambda self: self.name in ("llama", "moe") and "partial_rotary_factor" not in self.rope
    )

    def __getattr__(self, name):
        found = SimpleNamespace(
            embedding_scale=lambda: self._ops(ops.Embed)[0].scale,
            attention_scale=lambda: (
                None if self.name in ("llama", "moe") else self._attentions[0].shape.scale
            ),
            logit_cap=lambda: None,
        )
        return getattr(found, name)()


FC, CONTEXT_NORM, CONTEXT_KV = "fc.weight", "hidden_norm.weight", "context_kv.weight"


def rope_weights(a, rows=None):
    return {name: table.rows(rows) for name, table in a.program.ropes.items()}
