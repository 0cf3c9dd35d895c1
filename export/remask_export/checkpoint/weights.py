"""A checkpoint's tensors under our names, checked against its architecture."""

import hashlib
import logging
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from remask.bundle.precisions import BLOCK, Packed
from remask.errors import ModelError
from remask.models.architecture import OPTIONAL_WEIGHTS, Architecture
from remask.models.families import Family
from remask.program.ops import Weight
from remask_export.checkpoint.quantised import UNUSED_SCALES, QuantisedMatrix, read_quantisation
from remask_export.checkpoint.tensors import FLOAT_TYPES, Stored, list_tensors

if TYPE_CHECKING:
    from remask_export.checkpoint.gguf.header import Tensor

log = logging.getLogger(__name__)

_VALUES_A_PIECE = 1 << 22

# Adapters and heads hold their model's fingerprint, so the order of its tensors can never change.
_FINGERPRINT_ORDER = """embedding norm head conditioning_norm conditioning_gate_up conditioning_down
attention_norm mlp_norm attended_norm sum_norm q_norm k_norm qkv full_qkv out gate_up shared_gate_up
down shared_down router router_bias router_gains router_norm experts_norm shared_norm routed_norm
output_gains expert_gate_up expert_down"""


def codes_for(values: np.ndarray, scales: np.ndarray, bits: int) -> np.ndarray:
    """The unsigned codes of rows that are whole multiples of their blocks' scales."""
    steps = np.where(scales == 0, 1, scales).astype(np.float32).repeat(BLOCK, 1)
    return (np.rint(values / steps) + 2 ** (bits - 1)).astype(np.uint8)


def tensors_of(family: Family, name: str, weight: Weight) -> list[str]:
    """The checkpoint's tensors that are stacked to make a weight."""
    parts = (part.format(*weight.numbers) for part in family.tensors.get(weight.source, ()))
    ending = name.rpartition(".")[2]
    return [part[:-1] if part.endswith("$") else f"{part}.{ending}" for part in parts]


class Weights:
    """Weights under our names, such as `layers.3.qkv.weight`. Matrices are [out, in]."""

    def __init__(
        self,
        folder: Path,
        family: Family,
        architecture: Architecture,
        expected: Mapping[str, Weight] | None = None,
        stored: "Mapping[str, Tensor] | None" = None,
    ) -> None:
        """`expected` replaces the weights of a whole model. With `stored`, `folder` is a GGUF."""
        self.folder, self.architecture = folder, architecture
        self._safetensors = {} if stored else list_tensors(folder)
        self._stored: Mapping[str, Stored | Tensor] = stored or self._safetensors
        self._blocks = {name: each for name, each in (stored or {}).items() if each.bits}
        self.is_gguf, self.quantisation = (
            bool(stored),
            None if stored else read_quantisation(folder),
        )
        self._quantised: dict[str, QuantisedMatrix] = {}
        self._parts: dict[str, list[str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._expected = dict(expected or self._weights_of_model(family))
        for name, weight in self._expected.items():
            self._claim(name, tensors_of(family, name, weight), weight.shape)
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
        weight = self._expected[name]
        if weight.order is not None:
            pieces = iter([np.concatenate(list(pieces))[weight.order]])
        if weight.offset or weight.factor != 1:
            offset, factor = np.float32(weight.offset), np.float32(weight.factor)
            pieces = ((piece + offset) * factor for piece in pieces)
        yield from pieces

    def is_packed(self, name: str) -> bool:
        """Whether all of its parts are quantised, and in one way."""
        if self.is_gguf:
            return name.startswith("layers.") and self.exact_bits(name) == 4
        parts = [self._quantised.get(part) for part in self._parts.get(name, ())]
        kinds = {part and part.codes.dtype for part in parts}
        return len(kinds) == 1 and None not in kinds and self.shapes[name][1] % 2 == 0

    def exact_bits(self, name: str) -> int | None:
        """4 or 8, if integers of that size hold all of a GGUF's matrix with its `own_scales`."""
        bits = [each.bits or 0 if each else 0 for each in self._blocks_of(name)]
        return max(bits) if all(bits) else None

    def own_scales(self, name: str, bits: int) -> np.ndarray:
        """A GGUF's scale for each block of a matrix, or NaN where `bits` can't hold its codes."""
        blocks, order = -(-self.shapes[name][1] // BLOCK), self._expected[name].order
        if not self.is_gguf:
            return np.broadcast_to(np.float16("nan"), (self.shapes[name][0], blocks))
        scales = np.concatenate(
            [
                each.scales()
                if each and (each.bits or 0) <= bits
                else np.full((self._stored[part].shape[0], blocks), np.nan, np.float16)
                for part, each in zip(self._parts[name], self._blocks_of(name), strict=True)
            ]
        )
        return scales if order is None else scales[order]

    def packed(self, name: str) -> Packed:
        if self.is_gguf:
            scales, groups = self.own_scales(name, 4), np.arange(self.shapes[name][1]) // BLOCK
            codes = codes_for(self.read(name), scales, 4)
            return Packed(
                codes, scales, np.full(scales.shape, 8, np.uint8), groups.astype(np.int32)
            )
        stacked = Packed.stack([self._quantised[part].read() for part in self._parts[name]])
        return stacked if (order := self._expected[name].order) is None else stacked.rows(order)

    def parts(self, name: str) -> dict[str, slice]:
        """The checkpoint's tensors that make up a weight, and the rows that each gives."""
        parts = self._parts[name]
        ends = [0, *accumulate(self._stored[part].shape[0] for part in parts)]
        return {part: slice(*ends[at : at + 2]) for at, part in enumerate(parts)}

    def read(self, name: str) -> np.ndarray:
        return np.concatenate(list(self.pieces(name)))

    def fingerprint(self) -> str:
        """Tells models apart wherever they are stored, by the first row of every tensor."""
        digest, ranks = hashlib.sha256(), {n: at for at, n in enumerate(_FINGERPRINT_ORDER.split())}

        def place(name: str) -> tuple[object, ...]:
            weight = self._expected[name]
            return weight.numbers, ranks.get(weight.source, len(ranks)), name.endswith(".bias")

        for name in sorted(self._parts, key=place):
            for part in self._parts[name]:
                stored = (
                    self._quantised[part].codes if part in self._quantised else self._stored[part]
                )
                if isinstance(stored, Stored):  # a transposed row is spread over the whole matrix
                    stored = stored._replace(is_transposed=False)
                digest.update(stored.read(0, 1).astype(np.float32).tobytes())
        return digest.hexdigest()[:16]

    def _blocks_of(self, name: str) -> "list[Tensor | None]":
        """Each part, if it is integers and scales that the model takes unchanged."""
        weight = self._expected[name]
        is_unchanged = not weight.offset and weight.factor == 1
        return [self._blocks.get(part) if is_unchanged else None for part in self._parts[name]]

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

    def _weights_of_model(self, family: Family) -> dict[str, Weight]:
        """Notes in `architecture` which of the optional weights the checkpoint has."""
        a = self.architecture
        possible = replace(a, optional=OPTIONAL_WEIGHTS, tied=False).program.weights

        def is_stored(name: str) -> bool:
            return any(part in self._stored for part in tensors_of(family, name, possible[name]))

        present = {".".join(name.split(".")[-2:]) for name in filter(is_stored, possible)}
        self.architecture = replace(a, optional=sorted(present.intersection(OPTIONAL_WEIGHTS)))
        head = {"head.weight": possible["head.weight"]} if is_stored("head.weight") else {}
        return {**self.architecture.program.weights, **head}

    def _claim(self, name: str, parts: list[str], shape: tuple[int, ...]) -> None:
        found = list(map(self._shape_of, parts))
        if any(not s or s[1:] != shape[1:] for s in found) or sum(s[0] for s in found) != shape[0]:
            raise ModelError(
                f"{' + '.join(parts) or name}: shape {' + '.join(map(str, found))}, "
                f"where {'its metadata' if self.is_gguf else 'config.json'} implies {shape}"
            )
        self._parts[name], self.shapes[name] = parts, shape

    def _shape_of(self, part: str) -> tuple[int, ...]:
        if self.quantisation and (
            matrix := QuantisedMatrix.find(part, self._safetensors, self.quantisation)
        ):
            self._quantised[part] = matrix
            return matrix.shape
        if part not in self._stored:
            raise ModelError(f"the checkpoint lacks the tensor {part}")
        if (dtype := self._stored[part].dtype) not in FLOAT_TYPES and part != "d2t":
            raise ModelError(f"tensor {part} has the unsupported type {dtype}")
        return self._stored[part].shape

    def _refuse_unused(self, family: Family) -> None:
        claimed = {part for parts in self._parts.values() for part in parts}
        claimed |= {each.name for m in self._quantised.values() for each in m.tensors.values()}
        harmless = (".inv_freq", *(UNUSED_SCALES if self.quantisation or self.is_gguf else ()))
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
