"""A mixture of experts and its router, as read from `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from remask_export.errors import ModelError


@dataclass(frozen=True)
class Experts:
    """Each position goes to the `chosen` experts with the highest score plus bias.

    Their scores are their shares of the output. The bias, and a gain for each expert's share, are
    weights that a model may have.
    """

    count: int
    chosen: int
    width: int  # of each one's MLP
    shared_width: int = 0  # of an MLP that every position takes as well
    dense_layers: tuple[int, ...] = ()  # these have an ordinary MLP instead
    sigmoid: bool = False  # gives the scores, in place of a softmax
    normalise: bool = False  # the chosen scores, to a sum of 1
    scale: float = 1.0  # on the shares
    # Experts are chosen only from the groups whose two best scores have the highest sums.
    groups: int = 1
    chosen_groups: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "dense_layers", tuple(self.dense_layers))  # a manifest has a list


def read_experts(config: Mapping[str, Any], layers: int) -> Experts | None:
    if not (count := config.get("num_experts") or config.get("num_local_experts")):
        return None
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
    return Experts(
        count,
        chosen,
        width,
        config.get("shared_expert_intermediate_size")
        or width * (config.get("num_shared_experts") or 0),
        tuple(sorted(dense)),
        score == "sigmoid",
        bool(config.get("norm_topk_prob")),
        float(config.get("routed_scaling_factor") or 1),
        groups,
        chosen_groups,
    )
