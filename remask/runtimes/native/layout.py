"""The structures of products.h and model.h."""

from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from typing import Any

FP32, BF16, FP16, INT8, INT4, BF16_PAIRS, FP8_CODES, NIBBLE_CODES = range(8)

# The weights that a layer may have, by their names in the graph too.
LAYER_VECTORS = (
    *("q_norm", "k_norm", "router_bias", "router_gains", "experts_norm"),
    *("attended_norm", "shared_norm", "routed_norm", "sum_norm", "output_gains"),
)


def _of(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("panel_bytes", c_int64),
        *_of(c_int32, "kind inputs outputs group_count"),
        ("groups", c_void_p),
    )


class Projection(Structure):
    _fields_ = (*_of(Matrix, "weights a b"), *_of(c_void_p, "norm bias"), ("inner", c_int64))


class Layer(Structure):
    _fields_ = (
        *_of(Projection, "qkv out gate_up down router"),
        *_of(c_void_p, " ".join(["experts", *LAYER_VECTORS, "keys values cos sin"])),
        *_of(c_int64, "window kv_heads head_size"),
    )


class Router(Structure):
    _fields_ = (
        *_of(c_int32, "experts chosen width groups chosen_groups sigmoid normalise"),
        ("scale", c_float),
    )


class Model(Structure):
    _fields_ = (
        ("layers", c_void_p),
        ("head", Projection),
        *_of(c_void_p, "q_cos q_sin k_cos k_sin"),
        ("page_bytes", c_int64),
        *_of(c_int32, "layer_count hidden heads kv_heads head_size mlp rank cache_kind"),
        *_of(c_float, "eps attention_scale"),
        *_of(c_int32, "gelu value_norm"),
        ("router", Router),
        ("conditioning", Projection * 2),
    )


class Batch(Structure):
    _fields_ = (
        *_of(c_void_p, "x positions window_ends slots sequence visible_until visible_bits gate"),
        *_of(c_void_p, "starts lengths block_tables logit_indices logits"),
        *_of(c_int32, "sequences table_width logit_rows tap_count"),
        *_of(c_void_p, "taps features conditioning"),
    )
