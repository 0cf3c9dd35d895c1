"""Lays a bundle's weights out as the kernels read them."""

import ctypes
import math
import mmap
from contextlib import suppress

import numpy as np

from remask.runtimes.native import layout
from remask_export import Bundle

_PANELS_AT_ONCE = 256  # so that packing needs little memory of its own
_SLAB = 64 << 20


class Packed:
    """Owns all the memory that `model` points to, except the KV cache."""

    def __init__(self, bundle: Bundle, lanes: int, cache: np.ndarray) -> None:
        a = self._architecture = bundle.architecture
        self._lanes, self._slabs, self._free = lanes, list[np.ndarray](), np.zeros(0, np.uint8)
        self._matrices: dict[str, layout.Matrix] = {}
        self._vectors: dict[str, int] = {}
        codes = {}
        for name, array in bundle.weights():
            stem, _, ending = name.rpartition(".")
            if ".gate_up." in name and ending != "a":
                array = self._interleave(array)
            if ending == "codes":
                codes[stem] = array
            elif ending == "scales":
                self._matrices[f"{stem}.int8"] = self._pack_int8(stem, codes.pop(stem), array)
            elif array.ndim == 2 and not name.startswith("rope."):
                self._matrices[name] = self._pack_exactly(array)
            else:
                self._vectors[name] = self._keep(array)

        self._layers = (layout.Layer * a.layers)(*(self._layer(n, cache) for n in range(a.layers)))
        head = self._weights("head" if not a.tied else "embedding")
        rope = [self._vectors[f"rope.{n}"] for n in (0, 1)]
        self.model = layout.Model(
            ctypes.addressof(self._layers),
            self._matrices["embedding.weight"],
            layout.Projection(weights=head, norm=self._vectors["norm.weight"]),
            self._vectors.get("adapter.mask_embedding"),
            *(self._vectors.get(f"rope.q{n}", rope[n]) for n in (0, 1)),
            *rope,
            cache[0].size,
            *(a.layers, a.hidden, a.heads, a.kv_heads, a.head_dim, a.mlp),
            max(
                [m.outputs for name, m in self._matrices.items() if name.endswith(".a")], default=0
            ),
            a.eps,
        )

    def _layer(self, index: int, cache: np.ndarray) -> layout.Layer:
        def vector(name: str) -> int | None:
            return self._vectors.get(f"layers.{index}.{name}")

        def projection(module: str, norm: str = "") -> layout.Projection:
            name = f"layers.{index}.{module}"
            low = (self._matrices.get(f"adapter.{name}.{n}", layout.Matrix()) for n in "ab")
            gains, bias = vector(f"{norm}.weight"), vector(f"{module}.bias")
            return layout.Projection(self._weights(name), *low, gains, bias)

        return layout.Layer(
            *(projection("qkv", "attention_norm"), projection("out")),
            *(projection("gate_up", "mlp_norm"), projection("down")),
            *(vector("q_norm.weight"), vector("k_norm.weight")),
            *(cache[0, 2 * index + n].ctypes.data for n in (0, 1)),
            self._architecture.window_of(index),
        )

    def _weights(self, module: str) -> layout.Matrix:
        name = f"{module}.weight"
        return self._matrices[f"{name}.int8" if f"{name}.int8" in self._matrices else name]

    def _interleave(self, array: np.ndarray) -> np.ndarray:
        """A vector of gates, then one of their ups, and so on."""
        halves = [_in_groups(half, self._lanes) for half in np.split(array, 2)]
        return np.stack(halves, 1).reshape(-1, *array.shape[1:])

    def _pack_exactly(self, matrix: np.ndarray) -> layout.Matrix:
        """In 16 bits if that loses nothing, as for any checkpoint that is stored in bf16."""
        lanes, (outputs, inputs) = self._lanes, matrix.shape
        is_short = is_exact_in_bf16(matrix)
        panels = _in_groups(matrix.view(np.uint32), 2 * lanes).transpose(0, 2, 1)
        packed = self._allocate((len(panels), inputs, lanes * (2 - is_short)), np.uint32)
        for start in range(0, len(panels), _PANELS_AT_ONCE):
            some = panels[start : start + _PANELS_AT_ONCE]
            some = some[..., :lanes] >> 16 | some[..., lanes:] if is_short else some
            packed[start : start + _PANELS_AT_ONCE] = some
        kind = layout.BF16 if is_short else layout.FP32
        return layout.Matrix(packed.ctypes.data, packed[0].nbytes, kind, inputs, outputs)

    def _pack_int8(self, name: str, codes: np.ndarray, scales: np.ndarray) -> layout.Matrix:
        a, panel = self._architecture, 2 * self._lanes
        _, inputs = a.projections.get(name.split(".")[-2], (a.vocab, a.hidden))
        signed = _in_groups(codes ^ 128, panel).transpose(0, 2, 3, 1)  # [panels, blocks, 32, panel]
        factors = _in_groups(scales, panel).transpose(0, 2, 1).copy().view(np.uint8)
        packed = self._allocate((*signed.shape[:2], 4 + signed.shape[2], panel), np.uint8)
        packed[:, :, :4], packed[:, :, 4:] = factors.reshape(packed[:, :, :4].shape), signed
        return layout.Matrix(packed.ctypes.data, packed[0].nbytes, layout.INT8, inputs, len(codes))

    def _keep(self, array: np.ndarray) -> int:
        """With room for a whole panel to be read at its end."""
        kept = self._allocate((array.size + 2 * self._lanes,), np.float32)
        kept[: array.size] = array.ravel()
        return kept.ctypes.data

    def _allocate(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._slabs.append(zeroed(max(size, _SLAB)))
            self._free = self._slabs[-1]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).reshape(shape)


def is_exact_in_bf16(values: np.ndarray) -> bool:
    return not np.bitwise_or.reduce(values.view(np.uint32), None) & 0xFFFF


def zeroed(size: int) -> np.ndarray:
    """Aligned bytes that take no memory until they are written, in huge pages if possible."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _in_groups(array: np.ndarray, size: int) -> np.ndarray:
    """[groups, size, ...], with zeros to fill the last."""
    if missing := -len(array) % size:
        array = np.concatenate([array, np.zeros((missing, *array.shape[1:]), array.dtype)])
    return array.reshape(-1, size, *array.shape[1:])
