"""Which matrices of an AWQ or GPTQ checkpoint stay in 4 bits on a GPU. Others are expanded."""

from collections.abc import Mapping

import numpy as np


def stays_in_four_bits(tensors: Mapping[str, np.ndarray], weight: str) -> bool:
    """The kernel takes groups of one size. They are made adjacent by reordering the inputs.

    Experts share their input, so theirs must be adjacent already.
    """
    if f"{weight}.zeros" not in tensors or not weight.startswith("layers."):
        return False
    groups = tensors[f"{weight}.groups"]
    sizes = np.bincount(groups, minlength=tensors[f"{weight}.zeros"].shape[1])
    return sizes.min() == sizes.max() and (".experts." not in weight or are_adjacent(groups))


def are_adjacent(groups: np.ndarray) -> bool:
    return bool((np.diff(groups) >= 0).all())
