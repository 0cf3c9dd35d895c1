"""Llama with a mixture of experts in place of its MLPs: Qwen3-MoE, SDAR-MoE and LLaDA's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from remask.errors import ModelError
from remask.models.architecture import Architecture, Config, Fields, size
from remask.models.llama import qwen_windows
from remask.program import blocks
from remask.program.ops import Routing, Value
from remask.program.rope import read_rope
from remask.program.tracer import Tracer


@dataclass(frozen=True, kw_only=True)
class Moe(Architecture):
    name = "moe"

    routing: dict[str, Any]  # the fields of `Routing`
    shared_width: int = 0  # of an MLP that every position takes as well
    dense_layers: Sequence[int] = ()  # these have an ordinary MLP instead

    def forward(self, g: Tracer) -> Value:
        x, routing = g.embed(self.vocab, self.hidden), Routing(**self.routing)
        for layer in g.layers(self.layers):
            x = blocks.attention(layer, x, self.attention_shape(layer.index), self.rope, add=x)
            if layer.index in self.dense_layers:
                x = blocks.mlp(layer, x, self.mlp, add=x)
                continue
            normed = layer.norm(layer.gains("mlp_norm", x), x)
            y = blocks.experts(layer, normed, routing)
            if width := self.shared_width:
                y = blocks.mlp(layer, normed, width, add=y, norm=None, source_prefix="shared_")
            x = layer.pointwise("add", x, y)
        return blocks.head(g, x, self.vocab, self.tied)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """A model with no dense layer need not give a width for one."""
        fields = read_experts(config)
        width = None if fields["dense_layers"] else fields["routing"]["width"]
        return super().from_config(
            {**config, "intermediate_size": config.get("intermediate_size") or width}
        )

    @classmethod
    def own_fields(cls, config: Config, sizes: Fields) -> Fields:
        rope = read_rope(config, may_be_partial=True)
        windows = qwen_windows(config, sizes["layers"])
        return {"rope": rope, "windows": windows, **read_experts(config)}


def count_experts(config: Config) -> int:
    return config.get("num_experts") or config.get("num_local_experts") or 0


def read_experts(config: Config) -> Fields:
    count, layers = count_experts(config), size(config, "num_hidden_layers")
    if (score := config.get("score_function") or "softmax") not in ("softmax", "sigmoid"):
        raise ModelError(f"unsupported router score {score}: softmax and sigmoid are built")
    step, pattern = config.get("decoder_sparse_step") or 1, config.get("moe_layer_freq")
    dense = {
        *range(config.get("first_k_dense_replace") or 0),
        *(config.get("mlp_only_layers") or ()),
    }
    dense |= {layer for layer in range(layers) if (layer + 1) % step}
    if isinstance(pattern, list):
        dense |= {layer for layer, is_sparse in enumerate(pattern) if not is_sparse}
    chosen, width = config.get("num_experts_per_tok"), config.get("moe_intermediate_size")
    groups = config.get("n_group") or 1
    chosen_groups = config.get("topk_group") or groups
    if not (
        isinstance(chosen, int)
        and isinstance(width, int)
        and width > 0
        and count % groups == 0
        and (groups == 1 or count >= 2 * groups >= 2 * chosen_groups)
        and 0 < chosen <= count // groups * chosen_groups
    ):
        raise ModelError(
            f"config.json has no usable router: it chooses {chosen!r} of {count} experts of width "
            f"{width!r}, from {chosen_groups} of {groups} groups"
        )
    routing = {
        "count": count,
        "chosen": chosen,
        "width": width,
        "sigmoid": score == "sigmoid",
        "normalise": bool(config.get("norm_topk_prob")),
        "scale": float(config.get("routed_scaling_factor") or 1),
        "groups": groups,
        "chosen_groups": chosen_groups,
    }
    shared = config.get("shared_expert_intermediate_size")
    shared = shared or width * (config.get("num_shared_experts") or 0)
    return {"routing": routing, "shared_width": shared, "dense_layers": sorted(dense)}
