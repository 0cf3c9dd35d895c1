"""DiffusionGemma: Gemma 4 with experts, and with self-conditioning.

One set of weights both encodes committed text and denoises a canvas. The batch's `gate` says which.
"""

from dataclasses import dataclass
from typing import ClassVar

from remask.models.architecture import Config
from remask.models.gemma4 import Gemma4
from remask.program import blocks
from remask.program.ops import CONDITIONING, Value
from remask.program.tracer import Tracer


@dataclass(frozen=True, kw_only=True)
class DiffusionGemma(Gemma4):
    name = "diffusion_gemma"
    defaults: ClassVar[Config] = {
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "final_logit_softcapping": 30.0,
    }

    def embed(self, g: Tracer) -> Value:
        """A position that is being denoised adds an MLP of the last pass's mean embedding."""
        x, given = super().embed(g), g.input(CONDITIONING, self.hidden, is_fp32=True)
        earlier = g.pointwise("scale", given, constant=self.hidden**0.5)
        own = g.scope("conditioning", "conditioning_")
        both = blocks.mlp(own, earlier, self.mlp, add=x, norm="norm", activation="gelu")
        return g.pointwise("select", g.norm(None, both), x)
