"""A checkpoint's tensors under our names, checked against its architecture."""

import hashlib
import logging
import math
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from remask_export.architecture import Architecture
from remask_export.errors import ModelError
from remask_export.families import Family
from remask_export.packed import Packed
from remask_export.quantised_checkpoints import UNUSED_SCALES, QuantisedMatrix, read_quantisation
from remask_export.rope import paired_order
from remask_export.stored_tensors import FLOAT_TYPES, list_tensors

log = logging.getLogger(__name__)

_VALUES_A_PIECE = 1 << 22

# Our name, the checkpoint's names, the shape, and whether the weight must be there.
Expected = tuple[str, list[str], tuple[int, ...], bool]


class Weights:
    """Weights under our names, such as `layers.3.qkv.weight`. Matrices are [out, in]."""

    def __init__(
        self,
        folder: Path,
        family: Family,
        architecture: Architecture,
        expected: Iterable[Expected] = (),
    ) -> None:
        """`expected` replaces the weights of a whole model."""
        self.folder, self._architecture = folder, architecture
        self._stored, self.quantisation = list_tensors(folder), read_quantisation(folder)
        self._quantised: dict[str, QuantisedMatrix] = {}
        self._parts: dict[str, list[str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        expected = list(expected or expected_weights(family, architecture))
        # An optional weight that one layer has, every layer must have.
        present = {
            _kind(name) for name, parts, _, _ in expected if any(p in self._stored for p in parts)
        }
        for name, parts, shape, required in expected:
            if required or _kind(name) in present:
                self._claim(name, parts, shape)
        self._refuse_unused(family)
        self.head = "embedding.weight" if architecture.tied else "head.weight"
        if architecture.tied and "head.weight" in self:
            pairs = zip(self.pieces("head.weight"), self.pieces(self.head), strict=True)
            if not all(np.array_equal(*pair) for pair in pairs):
                log.warning("The stored head differs from the tied embedding, and is left out")
            del self.shapes["head.weight"]

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def dtype(self, name: str) -> str:
        """Safetensors' name for a type that holds all of the weight's parts."""
        parts = self._parts[name]
        dtypes = {"F32" if p in self._quantised else self._stored[p].dtype for p in parts}
        return dtypes.pop() if len(dtypes) == 1 else "F32"

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        """The weight in fp32, some rows at a time, so that memory use stays small."""
        pieces: Iterator[np.ndarray] = (
            piece for part in self._parts[name] for piece in self._pieces_of(part)
        )
        if (order := self._row_order(name)) is not None:
            pieces = iter([np.concatenate(list(pieces))[order]])
        if name.endswith("norm.weight"):
            a = self._architecture
            factors = {"norm": a.logit_scale, "router_norm": a.hidden**-0.5}
            factor = np.float32(factors.get(_kind(name)[0], 1))
            pieces = ((piece + np.float32(a.norm_offset)) * factor for piece in pieces)
        yield from pieces

    def is_packed(self, name: str) -> bool:
        """Whether all of its parts are quantised, and in one way."""
        parts = [self._quantised.get(part) for part in self._parts.get(name, ())]
        kinds = {part and part.codes.dtype for part in parts}
        return len(kinds) == 1 and None not in kinds and self.shapes[name][1] % 2 == 0

    def packed(self, name: str) -> Packed:
        stacked = Packed.stack([self._quantised[part].read() for part in self._parts[name]])
        return stacked if (order := self._row_order(name)) is None else stacked.rows(order)

    def parts(self, name: str) -> dict[str, slice]:
        """The checkpoint's tensors that make up a weight, and the rows that each gives."""
        parts = self._parts[name]
        ends = [0, *accumulate(self._stored[part].shape[0] for part in parts)]
        return {part: slice(*ends[at : at + 2]) for at, part in enumerate(parts)}

    def read(self, name: str) -> np.ndarray:
        return np.concatenate(list(self.pieces(name)))

    def fingerprint(self) -> str:
        """Tells models apart wherever they are stored, by the first row of every tensor."""
        digest = hashlib.sha256()
        for parts in self._parts.values():
            for part in parts:
                stored = (
                    self._quantised[part].codes if part in self._quantised else self._stored[part]
                )
                digest.update(stored.read(0, 1).astype(np.float32).tobytes())
        return digest.hexdigest()[:16]

    def _pieces_of(self, part: str) -> Iterator[np.ndarray]:
        packed = self._quantised[part].read() if part in self._quantised else None
        rows, *others = packed.codes.shape if packed else self._stored[part].shape
        step = max(1, _VALUES_A_PIECE // math.prod(others))
        for start in range(0, rows, step):
            if packed:
                yield packed.rows(slice(start, start + step)).values()
                continue
            piece = self._stored[part].read(start, start + step).astype(np.float32)
            if not np.isfinite(piece).all():
                raise ModelError(f"tensor {part} holds NaN or infinity")
            yield piece

    def _row_order(self, name: str) -> np.ndarray | None:
        """Under a partial rope, each query's and key's dimensions move to where ours pairs them."""
        a = self._architecture
        if _kind(name)[0] not in ("qkv", "q_norm", "k_norm"):
            return None
        if (order := paired_order(a.rope, a.head_dim)) is None or _kind(name)[0] != "qkv":
            return order
        rows = np.arange(self.shapes[name][0]).reshape(-1, a.head_dim)
        rows[: -a.kv_heads] = rows[: -a.kv_heads, order]
        return rows.ravel()

    def _claim(self, name: str, parts: list[str], shape: tuple[int, ...]) -> None:
        found = list(map(self._shape_of, parts))
        if any(not s or s[1:] != shape[1:] for s in found) or sum(s[0] for s in found) != shape[0]:
            raise ModelError(
                f"{' + '.join(parts) or name}: shape {' + '.join(map(str, found))}, "
                f"where config.json implies {shape}"
            )
        self._parts[name], self.shapes[name] = parts, shape

    def _shape_of(self, part: str) -> tuple[int, ...]:
        if self.quantisation and (
            matrix := QuantisedMatrix.find(part, self._stored, self.quantisation)
        ):
            self._quantised[part] = matrix
            return matrix.shape
        if part not in self._stored:
            raise ModelError(f"the checkpoint lacks the tensor {part}")
        if (dtype := self._stored[part].dtype) not in FLOAT_TYPES:
            raise ModelError(f"tensor {part} has the unsupported type {dtype}")
        return self._stored[part].shape

    def _refuse_unused(self, family: Family) -> None:
        claimed = {part for parts in self._parts.values() for part in parts}
        claimed |= {each.name for m in self._quantised.values() for each in m.tensors.values()}
        harmless = (".inv_freq", *(UNUSED_SCALES if self.quantisation else ()))
        unused = [
            name
            for name, tensor in self._stored.items()
            if not (name in claimed or name.endswith(harmless))
            and not (family.skipped_tensors and re.search(family.skipped_tensors, name))
            # GPTQ gives every matrix a bias, of zeros if it had none.
            and not (self.quantisation and name.endswith(".bias") and not tensor.read().any())
        ]
        if unused:
            raise ModelError(f"the checkpoint has tensors that Remask can't use: {unused[:3]}")


def _kind(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])


def expected_weights(family: Family, a: Architecture) -> Iterator[Expected]:
    def weight(
        name: str, module: str, shape: tuple[int, ...], required: bool, *numbers: int
    ) -> Expected:
        ending = name.rpartition(".")[2]
        parts = [part.format(*numbers) for part in family.tensors.get(module, ())]
        parts = [part[:-1] if part.endswith("$") else f"{part}.{ending}" for part in parts]
        return name, parts, shape, required

    yield weight("embedding.weight", "embedding", (a.vocab, a.hidden), True)
    yield weight("norm.weight", "norm", (a.hidden,), True)
    yield weight("head.weight", "head", (a.vocab, a.hidden), not a.tied)
    if a.self_conditioning:
        for module, shape in {"norm": (a.hidden,), **a.mlp_matrices(a.mlp)}.items():
            yield weight(f"conditioning.{module}.weight", f"conditioning_{module}", shape, True)
    for layer in range(a.layers):
        name, is_sparse = f"layers.{layer}", a.is_sparse(layer)
        for norm in ("attention_norm", "mlp_norm", "attended_norm", "sum_norm"):
            if norm in family.tensors:
                yield weight(f"{name}.{norm}.weight", norm, (a.hidden,), True, layer)
        for norm in ("q_norm", "k_norm"):
            yield weight(f"{name}.{norm}.weight", norm, (a.heads_of(layer).size,), False, layer)
        for module, shape in a.matrices(layer).items():
            # A family can have other tensors for a shared expert, or for layers with no window.
            variant = f"shared_{module}" if is_sparse else ""
            variant = "full_qkv" if module == "qkv" and not a.window_of(layer) else variant
            source = variant if variant in family.tensors else module
            yield weight(f"{name}.{module}.weight", source, shape, True, layer)
            yield weight(f"{name}.{module}.bias", source, shape[:1], False, layer)
        if not (a.experts and is_sparse):
            continue
        for module, dims in _sparse_layer_weights(a.experts.count, a.hidden).items():
            if module == "router" or module in family.tensors:
                yield weight(
                    f"{name}.{module}.weight", module, dims, module != "router_bias", layer
                )
        for expert in range(a.experts.count):
            for module, shape in a.mlp_matrices(a.experts.width).items():
                own = f"{name}.experts.{expert}.{module}.weight"
                yield weight(own, f"expert_{module}", shape, True, layer, expert)


def _sparse_layer_weights(experts: int, hidden: int) -> dict[str, tuple[int, ...]]:
    """All but the router are there only if the family names them. `graph.py` shows their use."""
    norms = ("router", "experts", "shared", "routed")
    return {
        "router": (experts, hidden),
        **dict.fromkeys(("router_bias", "router_gains"), (experts,)),
        **{f"{each}_norm": (hidden,) for each in norms},
        "output_gains": (2,),
    }
