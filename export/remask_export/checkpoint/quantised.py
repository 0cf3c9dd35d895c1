"""Reads the matrices of checkpoints that were published in FP8 or MXFP4, or by AWQ or GPTQ."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from remask.bundle.files import read_json
from remask.bundle.precisions import BLOCK, Packed
from remask.errors import ModelError
from remask_export.checkpoint.tensors import Stored

MODELOPT_FILE = "hf_quant_config.json"
# Scales for activations and the KV cache, which no weight depends on.
UNUSED_SCALES = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".input_zero_point")

_FP8_KINDS = ("weight", "weight_scale", "weight_scale_inv")
_GPTQ_KINDS = ("qweight", "qzeros", "scales", "g_idx")  # and AWQ's
_PACKED_KINDS = ("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx")
_KINDS = (*_FP8_KINDS, *_GPTQ_KINDS, *_PACKED_KINDS, "blocks")  # MXFP4 has blocks and scales
_LARGEST_EXPONENT = 252  # above it, MXFP4's values overflow fp32
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_AWQ_PLACES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])
_USUAL_BLOCK = (128, 128)


@dataclass(frozen=True)
class Quantisation:
    method: str  # fp8, mxfp4, gptq, awq, gguf, or packed for the 4 bits of compressed-tensors
    block: tuple[int, ...] = _USUAL_BLOCK  # of weights that share an FP8 scale, if any do
    group_size: int = -1  # inputs that share a 4-bit scale; all of them if it isn't positive
    zero_offset: int = 0  # GPTQ's first format stores each zero point one too low
    shares: Mapping[str, float] = field(default_factory=dict)  # of a GGUF's weights, by type

    @property
    def bytes_a_weight(self) -> float:
        return {"fp8": 1.04, "mxfp4": 0.5 + 1 / BLOCK}.get(self.method, 0.57)

    def __str__(self) -> str:
        if self.shares:
            types = (f"{share:.0%} {kind}" for kind, share in self.shares.items() if share >= 0.01)
            return f"GGUF: {', '.join(types)}"
        return {"fp8": "FP8", "mxfp4": "MXFP4"}.get(self.method, "4 bits")


def read_quantisation(folder: Path) -> Quantisation | None:
    """From the small files alone."""
    config = read_json(folder / "config.json")
    modelopt = read_json(folder / MODELOPT_FILE, required=False).get("quantization")
    given = config.get("quantization_config") or (
        modelopt and {"quant_method": "modelopt", **modelopt}
    )
    if not given:
        return None
    method = str(given.get("quant_method")).lower()
    detail, found = "", None
    if method == "fp8":
        found = Quantisation("fp8", tuple(given.get("weight_block_size") or _USUAL_BLOCK))
    elif method == "mxfp4" and config.get("model_type") == "gpt_oss":
        found = Quantisation("mxfp4")
    elif method == "gguf" and given.get("shares"):
        found = Quantisation("gguf", shares=given["shares"])
    elif method == "modelopt":
        detail = str(given.get("quant_algo") or (modelopt or {}).get("quant_algo"))
        found = Quantisation("fp8") if detail in _MODELOPT_FP8 else None
    elif method in ("gptq", "awq"):
        key, usual = ("version", "gemm") if method == "awq" else ("checkpoint_format", "gptq")
        form = str(given.get(key) or usual).lower()
        detail = f"{given.get('bits')} bits, {form}"
        if given.get("bits") == 4 and form in ("gptq", "gptq_v2", "gemm"):
            found = Quantisation(method, (), given.get("group_size") or -1, int(form == "gptq"))
    elif method == "compressed-tensors":
        detail, found = _compressed_tensors(given)
    if not found:
        raise ModelError(
            f"unsupported quantisation {method}{detail and f' ({detail})'}: use the bf16 original "
            "with --precision, or a checkpoint in FP8, or in 4 bits by AWQ or GPTQ"
        )
    return found


def _compressed_tensors(given: Mapping[str, Any]) -> tuple[str, Quantisation | None]:
    schemes = [group.get("weights") or {} for group in (given.get("config_groups") or {}).values()]
    types = {(scheme.get("type"), scheme.get("num_bits")) for scheme in schemes}
    detail, found = ", ".join([str(given.get("format")), *(f"{a}{b}" for a, b in types)]), None
    if given.get("transform_config") or given.get("sparsity_config"):
        detail += ", with transforms or sparsity"
    elif types == {("float", 8)} and given.get("format") in ("float-quantized", "naive-quantized"):
        found = Quantisation("fp8", tuple(schemes[0].get("block_structure") or _USUAL_BLOCK))
    elif types == {("int", 4)} and given.get("format") == "pack-quantized":
        found = Quantisation("packed")
    return detail, found


class QuantisedMatrix:
    """Each module decides by its own tensors, since routers and heads often stay unquantised."""

    def __init__(self, name: str, tensors: dict[str, Stored], how: Quantisation) -> None:
        self._name, self.tensors, self._how = name, tensors, how
        kinds = "blocks", "qweight", "weight_packed", "weight"
        self.codes = next(tensors[kind] for kind in kinds if kind in tensors)
        rows, columns = self.codes.shape[0], prod(self.codes.shape[1:])
        if "blocks" in tensors:
            self.shape = (rows, 2 * columns)
        elif "qweight" in tensors:
            self.shape = (8 * columns, rows) if how.method == "awq" else (columns, 8 * rows)
        elif "weight_shape" in tensors:
            self.shape = tuple(tensors["weight_shape"].read().tolist())
        else:
            self.shape = (rows, columns * (8 if "weight_packed" in tensors else 1))

    @classmethod
    def find(
        cls, name: str, stored: Mapping[str, Stored], how: Quantisation
    ) -> "QuantisedMatrix | None":
        module = name.removesuffix("weight")
        tensors = {kind: stored[module + kind] for kind in _KINDS if module + kind in stored}
        is_fp8 = "weight" in tensors and tensors["weight"].dtype == "F8_E4M3"
        is_quantised = is_fp8 or tensors.keys() & {"blocks", "qweight", "weight_packed"}
        return cls(name, tensors, how) if is_quantised else None

    def read(self) -> Packed:
        arrays = {kind: tensor.read() for kind, tensor in self.tensors.items()}
        try:
            if "blocks" in arrays:
                packed = self._mxfp4(arrays["blocks"], arrays["scales"])
            else:
                packed = self._fp8(arrays) if "weight" in arrays else self._four_bits(arrays)
            outputs, inputs = self.shape
            if (
                (packed.codes.shape, len(packed.scales)) != (self.shape, outputs)
                or packed.groups.shape != (inputs,)
                or not 0 <= packed.groups.min() <= packed.groups.max() < packed.scales.shape[1]
                or (packed.zeros is not None and packed.zeros.shape != packed.scales.shape)
            ):
                raise ValueError("its tensors' shapes disagree")
        except KeyError as error:
            raise ModelError(f"the quantised matrix {self._name} lacks its {error}") from None
        except ValueError as error:
            raise ModelError(f"can't read the quantised matrix {self._name}: {error}") from None
        if packed.is_mxfp4:
            has_nan = packed.scales.max() > _LARGEST_EXPONENT
        else:
            has_nan = packed.zeros is None and (packed.codes.view(np.uint8) & 127 == 127).any()
        if has_nan or not np.isfinite(packed.scales).all():
            raise ModelError(f"tensor {self._name} holds NaN or infinity")
        return packed

    def _mxfp4(self, blocks: np.ndarray, scales: np.ndarray) -> Packed:
        if blocks.shape != (*scales.shape, BLOCK // 2) or not blocks.dtype == scales.dtype == "u1":
            raise ValueError(f"MXFP4 needs {BLOCK // 2} bytes of blocks for each byte of scales")
        codes = _nibbles(blocks.reshape(len(blocks), -1).view("<i4"))
        return Packed(codes, scales, None, np.arange(self.shape[1], dtype=np.int32) // BLOCK)

    def _fp8(self, arrays: dict[str, np.ndarray]) -> Packed:
        """A weight is multiplied by its scale, also by one that is named `_inv`."""
        scales = arrays["weight_scale_inv" if "weight_scale_inv" in arrays else "weight_scale"]
        scales = scales.astype(np.float32).reshape(len(scales), -1)
        rows, columns = (
            _blocks_of(size, count, block)
            for size, count, block in zip(self.shape, scales.shape, self._how.block, strict=True)
        )
        return Packed(arrays["weight"], scales[rows], None, columns)

    def _four_bits(self, arrays: dict[str, np.ndarray]) -> Packed:
        (outputs, inputs), how = self.shape, self._how
        if "weight_packed" in arrays:
            codes, scales = _nibbles(arrays["weight_packed"])[:, :inputs], arrays["weight_scale"]
            zeros = np.full(scales.shape, 8, np.uint8)
            if "weight_zero_point" in arrays:
                zeros = _nibbles(arrays["weight_zero_point"].T).T[:outputs]
        elif how.method == "awq":
            codes, zeros = (_nibbles(arrays[kind], _AWQ_PLACES).T for kind in ("qweight", "qzeros"))
            scales = arrays["scales"].T
        else:
            codes, scales = _nibbles(arrays["qweight"].T), arrays["scales"].T
            zeros = (_nibbles(arrays["qzeros"]).T + np.uint8(how.zero_offset)) & 15
        groups = arrays.get("g_idx", arrays.get("weight_g_idx"))
        if groups is None or groups.min() < 0:
            size = how.group_size if how.group_size > 0 else -(-inputs // scales.shape[1])
            groups = np.arange(inputs) // size
        return Packed(codes, scales, zeros, groups.astype(np.int32))


def _blocks_of(size: int, scales: int, block: int) -> np.ndarray:
    """Each row's or column's scale. The last block can be partial."""
    if scales not in (1, size, -(-size // block)):
        raise ValueError(f"{scales} scales don't fit {size} weights in blocks of {block}")
    step = {size: 1, 1: size}.get(scales, block)
    return np.arange(size, dtype=np.int32) // step


def _nibbles(words: np.ndarray, places: np.ndarray | None = None) -> np.ndarray:
    """Eight values from each int32 of a row, the lowest bits first unless `places` says where."""
    pairs = np.ascontiguousarray(words, "<i4").view(np.uint8)
    values = np.stack([pairs & 15, pairs >> 4], -1).reshape(*words.shape, 8)
    return (values if places is None else values[..., places]).reshape(len(words), -1)
