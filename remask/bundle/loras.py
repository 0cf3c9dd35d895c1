"""Low-rank changes to a matrix: a bundle's own adapter, and the LoRAs that requests choose."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

DRAFT_ADAPTER = 0  # as an owner. The LoRAs count from 1, and in a batch 0 stands for no LoRA
MOST_LORAS = 255


class LowRank(NamedTuple):
    """The matrix W becomes W + b a."""

    a: np.ndarray
    b: np.ndarray


Lora = Mapping[str, LowRank]  # by the matrices' names, such as `layers.3.qkv`


def stacked(by_owner: Mapping[int, LowRank]) -> tuple[LowRank, np.ndarray]:
    """All as one, and the owner of each row of its `a`. A position zeroes the other owners'."""
    downs, ups = (
        [x.astype(np.float32) for x in all_] for all_ in zip(*by_owner.values(), strict=True)
    )
    owners = np.repeat(list(by_owner), list(map(len, downs)))
    return LowRank(np.concatenate(downs), np.concatenate(ups, 1)), owners
