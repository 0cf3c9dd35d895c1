"""How much memory a runtime takes for a model's weights."""

from collections.abc import Mapping
from math import prod

import numpy as np

from remask.bundle.bundle import Bundle
from remask.bundle.precisions import PRECISIONS
from remask.models.architecture import Architecture
from remask.runtimes.native.packing import is_exact_in_bf16

_SAMPLED_ROWS = 8


def share_of_a_rank(a: Architecture, ranks: int) -> float:
    """Of the model's weights."""
    programs = a.on_a_rank(ranks), a.program
    own, whole = (sum(prod(w.shape) for w in each.weights.values()) for each in programs)
    return own / whole


def weight_bytes(bundle: Bundle, runtime: str, on_gpu: bool = True) -> int:
    a, precision = bundle.architecture, bundle.recipe.precision
    tensors = dict(bundle.tensors())
    for number, lora in enumerate(bundle.loras.values()):
        tensors |= {f"{n}.{number}.{at}": x for n in lora for at, x in enumerate(lora[n])}
    if runtime == "native":
        for table in a.program.tables:  # it maps the file, and reads only the rows in use
            if PRECISIONS[precision].bits or not (a.tied and table == "embedding.weight"):
                del tensors[table]
        return sum(array.nbytes // (1 + _packs_to_half(array)) for array in tensors.values())
    size = PRECISIONS[precision].dtype.bitwidth // 8
    keeps_codes = on_gpu or runtime != "torch"  # a CPU emulates FP8 in bf16
    keeps_four_bits = on_gpu and runtime in ("torch", "tensorrt")

    def bytes_of(name: str, array: np.ndarray) -> int:
        matrix, _, kind = name.rpartition(".")
        if kind == "packed" and keeps_four_bits and stays_in_four_bits(tensors, matrix):
            if is_mxfp4(tensors, matrix):
                return array.size + tensors[f"{matrix}.group_scales"].size
            return array.size + 4 * tensors[f"{matrix}.zeros"].size
        if kind in ("group_scales", "zeros", "groups"):  # they are counted with the codes
            return 0
        if kind == "packed":  # it is expanded, and in 4 bits a byte has two weights
            return array.size * size * (2 if array.dtype == np.uint8 else 1)
        return array.size * (1 if keeps_codes and array.itemsize == 1 else size)

    held = sum(bytes_of(name, array) for name, array in tensors.items())
    # TensorRT's first and last engines each hold a tied embedding. Self-conditioning needs a third.
    copies = (runtime == "tensorrt") * (a.tied + a.self_conditioning)
    return held + copies * size * a.vocab * a.hidden


def _packs_to_half(array: np.ndarray) -> bool:
    """Format 1 has bf16 matrices in fp32. A few rows tell, without reading them all."""
    is_fp32_matrix = array.ndim == 2 and array.dtype == np.float32
    return is_fp32_matrix and is_exact_in_bf16(array[:: max(len(array) // _SAMPLED_ROWS, 1)])


def stays_in_four_bits(tensors: Mapping[str, np.ndarray], weight: str) -> bool:
    """Whether the GPU kernel can take a 4-bit matrix as it is. Others are expanded.

    It needs adjacent groups of one size. Reordering the inputs makes them adjacent, but not for
    experts, which share their input.
    """
    if is_mxfp4(tensors, weight):
        return True
    if f"{weight}.zeros" not in tensors or not weight.startswith("layers."):
        return False
    groups = tensors[f"{weight}.groups"]
    sizes = np.bincount(groups, minlength=tensors[f"{weight}.zeros"].shape[1])
    return sizes.min() == sizes.max() and (".experts." not in weight or are_adjacent(groups))


def is_mxfp4(tensors: Mapping[str, np.ndarray], weight: str) -> bool:
    scales = tensors.get(f"{weight}.group_scales")
    return scales is not None and scales.dtype == np.uint8


def are_adjacent(groups: np.ndarray) -> bool:
    return bool((np.diff(groups) >= 0).all())
