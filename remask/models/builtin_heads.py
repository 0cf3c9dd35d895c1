"""The drafters that come with a model: Qwen3.5's `mtp.` layer, and Gemma 4's assistant.

Each pass guesses one token, from the token before it and a hidden state. For a draft's first token
that state is the target's, which the head keeps in its pages. Later passes have the batch's `gate`
set, and take the state that the last pass put out.
"""

from dataclasses import dataclass, fields
from typing import ClassVar

from remask.errors import ModelError
from remask.models.architecture import Architecture, Config, Fields, Head
from remask.models.gemma4 import Gemma4
from remask.models.qwen3_5 import Qwen35
from remask.program import blocks
from remask.program.ops import CONDITIONING, FEATURES, Selection, Value
from remask.program.tracer import Tracer


def _hidden_state(g: Tracer, width: int) -> Value:
    given = g.pointwise("scale", g.input(CONDITIONING, width, is_fp32=True), constant=1)
    return g.pointwise("select", given, g.previous(given))


def _fields_of(a: Architecture) -> Fields:
    return {each.name: getattr(a, each.name) for each in fields(a)}


@dataclass(frozen=True, kw_only=True)
class Mtp(Head, Qwen35):
    """Slot n joins token n with the target's state at n - 1, so slot 0 has no entry to attend to.

    A page thus depends only on the text up to its end, as the prefix cache requires.
    """

    name = "mtp"

    @classmethod
    def of(cls, target: Qwen35) -> "Mtp":
        own: Fields = {"layers": 1, "attention_layers": [0], "tapped_layers": [target.layers - 1]}
        return cls(**_fields_of(target) | own)

    def forward(self, g: Tracer) -> Value:
        x = self._layer(g, _hidden_state(g, self.hidden), only_writes=False)
        g.selection, h = Selection(1, self.vocab), g.norm(g.gains("norm", x), g.logit_rows(x))
        return g.join(g.linear("embedding" if self.tied else "head", h, self.vocab), h)

    def write_context(self, g: Tracer) -> None:
        x = g.input(FEATURES, self.hidden)
        self._layer(g, g.previous(g.norm(g.gains("target_norm", x), x)), only_writes=True)

    def _layer(self, g: Tracer, h: Value, only_writes: bool) -> Value:
        e = g.embed(self.vocab, self.hidden)
        normed = g.norm(g.gains("embedding_norm", e), e), g.norm(g.gains("hidden_norm", h), h)
        x, layer = g.linear("fc", g.join(*normed), self.hidden), next(g.layers(1))
        shape = self.attention_shape(0)._replace(skips_first=True)
        x = blocks.attention(
            layer, x, shape, self.rope, add=x, is_gated=True, only_writes=only_writes
        )
        return x if only_writes else self.feed_forward(layer, x)


@dataclass(frozen=True, kw_only=True)
class Assistant(Head, Gemma4):
    """Its layers attend to the target's last sliding and last full KV cache, and write nothing.

    Every pass of a draft stays at the same position. The head computes its own copy of those two
    caches, from the inputs of the target's two layers and with their weights.
    """

    name = "gemma4_assistant"
    defaults: ClassVar[Config] = {**Gemma4.defaults, "tie_word_embeddings": True}

    target_hidden: int = 0
    target_heads: int = 0

    @classmethod
    def of(cls, config: Config, target: Gemma4) -> "Assistant":
        own = cls.from_config({**config["text_config"], "num_kv_shared_layers": 0})
        window = max(target.windows, default=0)
        if not window or 0 not in target.windows:
            raise ModelError("an assistant needs a target with both sliding and full layers")
        sources = (target.shared_cache(window), target.shared_cache(0), target.layers)
        shared = "kv_heads", "full_kv_heads", "max_positions", "optional"
        changes: Fields = {name: getattr(target, name) for name in shared} | {
            "tapped_layers": [layer - 1 for layer in sources],
            # The position has no key of its own, and sees a whole window of earlier ones.
            "windows": [each and window + 1 for each in own.windows],
            "shared_layers": own.layers,
            "shared_mlp": own.mlp,
            "tied": False,
            "target_hidden": target.hidden,
            "target_heads": target.heads,
        }
        if {0, window + 1} != set(changes["windows"]):
            raise ModelError("an assistant needs both sliding and full layers")
        return cls(**_fields_of(own) | changes)

    def forward(self, g: Tracer) -> Value:
        width = self.target_hidden
        both = g.join(g.embed(self.vocab, width, width**0.5), _hidden_state(g, width))
        x = self.body(g, g.linear("fc", both, self.hidden))
        g.selection, h = Selection(1, self.vocab), g.norm(g.gains("norm", x), g.logit_rows(x))
        return g.join(g.linear("head", h, self.vocab), g.linear("feedback", h, width))

    def write_context(self, g: Tracer) -> None:
        *inputs, last = g.split(g.input(FEATURES, 3 * self.target_hidden), 3)
        g.previous(g.norm(g.gains("target_norm", last), last))
        for layer in g.scope("target").layers(2):
            shape, rope, name = self.heads_of(0 if layer.index else max(self.windows))
            x, shape = inputs[layer.index], shape._replace(heads=self.target_heads)
            blocks.attention(layer, x, shape, rope, add=None, rope_name=name, only_writes=True)

    def shared_cache(self, window: int) -> int:
        return 0 if window else 1
