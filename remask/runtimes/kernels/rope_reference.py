import torch
from torch import Tensor
from torch.nn import functional

from remask.runtimes.kernels.arguments import FP8, Rope
from remask.runtimes.kernels.quantise_reference import to_fp8


def run(qkv: Tensor, given: Rope) -> None:
    weights, (keys, values, scales), inputs = given
    count, (_, kv_heads, size) = int((inputs.slots >= 0).sum()), keys.shape
    heads = qkv[:count].unflatten(1, (-1, size))
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)

    def rotated(x: Tensor, tables: tuple[Tensor, Tensor], gains: Tensor | None) -> Tensor:
        x = x.float()
        if gains is not None:
            x = functional.rms_norm(x, [size], gains.float(), weights.eps)
        cos, sin = (table[inputs.positions[:count], None] for table in tables)
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    if weights.value_norm:
        v = functional.rms_norm(v.float(), [size], eps=weights.eps)
    q.copy_(rotated(q, weights.query_tables, weights.query_gains))
    k = rotated(k, weights.key_tables, weights.key_gains)
    if scales is not None:
        k, v = k / scales[:, :1], v / scales[:, 1:]
    for cache, new in ((keys, k), (values, v)):
        cache[inputs.slots[:count]] = to_fp8(new) if cache.dtype == FP8 else new.to(cache.dtype)
