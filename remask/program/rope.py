"""Rotary position tables, with the frequency scalings that checkpoints use."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from remask.errors import ModelError

Rope = Mapping[str, Any]


class RopeTable(NamedTuple):
    """Cosines or sines, which the exporter computes and stores as a weight."""

    rope: Rope
    head_dim: int
    positions: int
    is_sine: bool
    for_queries: bool  # where queries have a gain, it is folded into a pair of their own

    @classmethod
    def all_of(cls, rope: Rope, head_dim: int, positions: int) -> dict[str, "RopeTable"]:
        """By the ends of their names."""
        endings = ["0", "1", *(["q0", "q1"] if rope.get("llama_4_scaling_beta") else [])]
        return {end: cls(rope, head_dim, positions, "1" in end, "q" in end) for end in endings}

    @property
    def shape(self) -> tuple[int, int]:
        return self.positions, self.head_dim // 2

    def rows(self, rows: range | None = None) -> np.ndarray:
        rows = rows or range(self.positions)
        table = rope_tables(self.rope, self.head_dim, len(rows), rows.start)[self.is_sine]
        return table * _query_gains(self.rope, rows) if self.for_queries else table


def read_rope(config: Mapping[str, Any], may_be_partial: bool = False) -> dict[str, Any]:
    rope = _given(config)
    rope.setdefault("rope_theta", config.get("rope_theta") or 10000.0)
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("original_max_position_embeddings", config.get("max_position_embeddings"))
    if rope["rope_type"] == "su":
        rope["rope_type"] = "longrope"
    # Only Phi-3 takes longrope, since its context is then cut to where the short factors hold.
    if rope["rope_type"] not in (*_SCALINGS, *["longrope"] * (config.get("model_type") == "phi3")):
        raise ModelError(f"unsupported rope scaling {rope['rope_type']}")
    if (share := rope.get("partial_rotary_factor", config.get("partial_rotary_factor") or 1)) != 1:
        rope["partial_rotary_factor"] = share
        if rope["rope_type"] not in ("proportional", *["default", "longrope"] * may_be_partial):
            raise ModelError("partial rotary embeddings are unsupported in this model")
    try:
        rope_tables(rope, head_dim=2, positions=1)
    except (KeyError, TypeError) as error:
        raise ModelError(f"config.json has incomplete rope settings: {error}") from None
    return rope


def scaled_context(config: Mapping[str, Any], stated: int) -> int:
    """YaRN lengthens the context even where `max_position_embeddings` is left as it was."""
    rope = _given(config)
    factor = rope.get("factor")
    original = rope.get("original_max_position_embeddings", stated)
    is_yarn = rope.get("rope_type", rope.get("type")) == "yarn"
    if is_yarn and isinstance(factor, int | float) and isinstance(original, int):
        return max(stated, int(factor * original))
    return stated


def _given(config: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the spellings of transformers 4 (`rope_scaling`) and 5 (`rope_parameters`)."""
    given = {**(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    return {key: value for key, value in given.items() if value is not None}


def rope_tables(
    rope: Rope, head_dim: int, positions: int, first: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Cosines and sines from position `first` on, each [positions, head_dim / 2].

    Dimension j is paired with j + head_dim / 2. A pair that does not turn has the frequency 0.
    """
    turning, doubled = _turning(rope, head_dim), np.arange(0, head_dim, 2)
    spread = head_dim if rope["rope_type"] == "proportional" else max(turning, 1)
    frequencies = float(rope["rope_theta"]) ** -(doubled / spread) * (doubled < turning)
    gain: Any
    if rope["rope_type"] == "longrope":
        frequencies[: turning // 2] /= rope["short_factor"][: turning // 2]
        gain = np.where(doubled < turning, _longrope_gain(rope), 1)
    else:
        slowed, gain = _SCALINGS[rope["rope_type"]](rope, frequencies)
        frequencies = frequencies * (1 - slowed + slowed / rope.get("factor", 1))
    # The models were trained on angles rounded to fp32.
    angles = np.outer(
        np.arange(first, first + positions, dtype=np.float32), frequencies.astype(np.float32)
    )
    return np.cos(angles) * np.float32(gain), np.sin(angles) * np.float32(gain)


def paired_order(rope: Rope, head_dim: int) -> np.ndarray | None:
    """The order of a head's dimensions in which our pairs are a partial or interleaved rope's."""
    turning, is_interleaved = _turning(rope, head_dim), rope.get("interleaved")
    if not is_interleaved and (turning == head_dim or rope["rope_type"] == "proportional"):
        return None
    turned, rest = np.split(np.arange(head_dim), [turning])
    pairs = turned.reshape(-1, 2).T if is_interleaved else turned.reshape(2, -1)
    return np.concatenate([pairs, rest.reshape(2, -1)], axis=1).ravel()


def _query_gains(rope: Rope, rows: range) -> np.ndarray:
    """[rows, 1]: Ministral's factor on queries, which grows beyond the trained length."""
    spans = np.array(rows)[:, None] // rope["original_max_position_embeddings"]
    return (1 + rope["llama_4_scaling_beta"] * np.log1p(spans)).astype(np.float32)


def _turning(rope: Rope, head_dim: int) -> int:
    return int(head_dim * rope.get("partial_rotary_factor", 1)) // 2 * 2


def _longrope_gain(rope: Rope) -> float:
    growth = math.log(max(rope.get("factor", 1), 1)) / math.log(
        rope["original_max_position_embeddings"]
    )
    return rope.get("attention_factor") or math.sqrt(1 + growth)


def _llama3(rope: Rope, frequencies: np.ndarray) -> tuple[np.ndarray, float]:
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return np.clip((high - turns) / (high - low), 0, 1), 1.0


def _yarn(rope: Rope, frequencies: np.ndarray) -> tuple[np.ndarray, float]:
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        period = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return pairs * math.log(period) / math.log(rope["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    low = pair_that_turns(rope.get("beta_fast", 32))
    high = pair_that_turns(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / ((high - low) or 1e-3), 0, 1)
    if "attention_factor" in rope:
        return slowed, rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return slowed, gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return slowed, gain(1)


# Each gives how far every frequency moves toward 1/factor of itself, and the tables' gain.
_SCALINGS: dict[str, Callable[[Rope, np.ndarray], tuple[np.ndarray, float]]] = {
    "default": lambda _, frequencies: (np.zeros_like(frequencies), 1.0),
    "proportional": lambda _, frequencies: (np.ones_like(frequencies), 1.0),
    "linear": lambda _, frequencies: (np.ones_like(frequencies), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
