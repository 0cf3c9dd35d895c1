"""A draft head that guesses a block in one pass. DFlash 2 and DSpark are options on DFlash."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from remask.models.architecture import Head
from remask.models.llama import Llama
from remask.program import blocks
from remask.program.ops import FEATURES, Activation, AttentionShape, Selection, Value
from remask.program.tracer import Tracer

QK_NORMS = ["k_norm.weight", "q_norm.weight"]  # which every head has


@dataclass(frozen=True, kw_only=True)
class DFlash(Head, Llama):
    """Qwen3 layers over the text's last token, which is called the anchor, and a block of masks.

    Their context is not text: `write_context` makes it from some of the target's layers.
    """

    name = "dflash"

    causal_layers: Sequence[int] = ()  # in the others, each position sees the whole block
    is_gemma: bool = False  # the layers are Gemma 4's, with no window
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_cap: float | None = None
    # DFlash 2's convolutions:
    taps: int = 0
    group_size: int = 0
    # What `Selection` needs. A head with no `guesses` has none of it.
    guesses: int = 0
    from_anchor: bool = False  # the anchor's own position makes the first guess
    draft_vocab: int = 0  # if it is smaller than the target's
    rank: int = 0  # of DFlash 2's selector if there is a `top_k`, and else of the Markov head
    top_k: int = 0
    confidence_inputs: int = 0

    def forward(self, g: Tracer) -> Value:
        x = g.embed(self.vocab, self.hidden, self.embedding_scale)
        activation: Activation = "gelu" if self.is_gemma else "silu"
        for layer in g.layers(self.layers):
            shape = self.attention_shape(layer.index)
            attend = partial(blocks.attention, layer, shape=shape, rope=self.rope)
            x = self._residual(layer, x, "attention", attend)
            mlp = partial(blocks.mlp, layer, width=self.mlp, activation=activation)
            x = self._residual(layer, x, "mlp", mlp)
            if self.is_gemma:
                x = layer.pointwise("gate_gains", x, weight=layer.weight("output_gains", (2,)))
        if not self.guesses:
            return blocks.head(g, x, self.vocab, self.tied, self.logit_scale, self.logit_cap)
        g.selection, h = self._selection(g), g.norm(g.gains("norm", x), g.logit_rows(x))
        logits = g.linear("embedding" if self.tied else "head", h, g.selection.width)
        if self.logit_scale != 1:
            logits = g.pointwise("scale", logits, constant=self.logit_scale)
        if self.logit_cap:
            logits = g.pointwise("softcap", logits, constant=self.logit_cap)
        return g.join(logits, h)

    def write_context(self, g: Tracer) -> None:
        """One product gives the keys and values of all layers."""
        features = g.input(FEATURES, len(self.tapped_layers) * self.hidden)
        joined, width = g.linear("fc", features, self.hidden), self.cache_values_per_token
        order = blocks.qkv_order(self.attention_shape(0)._replace(heads=0), self.rope)
        if order is not None:
            order = np.add.outer(np.arange(0, width, len(order)), order).ravel()
        norm = g.gains("hidden_norm", joined)
        parts = g.split(g.linear("context_kv", joined, width, norm=norm, order=order), self.layers)
        for layer in g.layers(self.layers):
            shape = self.attention_shape(layer.index)._replace(heads=0)
            layer.attention(parts[layer.index], shape, self.rope)

    def attention_shape(self, layer: int, scale: float | None = None) -> AttentionShape:
        shape = super().attention_shape(layer, 1 if self.is_gemma else scale)
        return shape._replace(value_norm=self.is_gemma, is_causal=layer in self.causal_layers)

    def _residual(self, layer: Tracer, x: Value, name: str, block: Callable[..., Value]) -> Value:
        """`x` plus `block` of its norm, with DFlash 2's convolutions or Gemma's second norm."""
        if self.is_gemma:
            y = block(x, add=None)
            after = layer.gains("sum_norm" if name == "mlp" else "attended_norm", y)
            return layer.norm(after, y, add=x)
        if not self.taps:
            return block(x, add=x)
        normed, width = layer.norm(layer.gains(f"{name}_norm", x), x), x.width // self.group_size
        base = layer.weight(f"{name}_base", (2, self.taps, x.width))
        first, second = layer.split(layer.linear(f"{name}_taps", normed, 2 * self.taps * width), 2)
        y = block(layer.block_conv(normed, first, base, 0), add=None, norm=None)
        return layer.pointwise("add", x, layer.block_conv(y, second, base, 1))

    def _selection(self, g: Tracer) -> Selection:
        width, confident = self.draft_vocab or self.vocab, self.confidence_inputs

        def weight(module: str, is_there: int, *shape: int) -> str | None:
            return g.weight(module, shape, is_fp32=len(shape) == 1) if is_there else None

        return Selection(
            self.guesses,
            width,
            not self.from_anchor,
            weight("id_offsets", self.draft_vocab, width),
            weight("predecessors", self.rank, self.vocab, self.rank),
            weight("successors", self.rank, width, self.rank),
            weight("projection", self.top_k, self.rank, self.hidden),
            self.top_k,
            weight("confidence", confident, 1, confident),
            weight("confidence_bias", confident, 1),
        )
