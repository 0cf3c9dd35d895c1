"""How much memory a runtime takes for a model's weights."""

import numpy as np

from remask.runtimes.native.packing import is_exact_in_bf16
from remask_export import Bundle
from remask_export.graph import WEIGHTS_FILE

_SAMPLED_ROWS = 8


def weight_bytes(bundle: Bundle, runtime: str) -> int:
    a, stored = bundle.architecture, (bundle.path / WEIGHTS_FILE).stat().st_size
    if runtime == "torch" and bundle.recipe.precision == "fp8":
        return max(stored, 2 * a.parameters)  # it expands them to bf16
    if runtime == "tensorrt" and a.tied:
        return stored + 2 * a.vocab * a.hidden  # its first and last engines each hold the embedding
    if runtime != "native":
        return stored
    # It holds an fp32 matrix in bf16 if that loses nothing. A few rows tell, without reading all.
    return stored - sum(
        array.nbytes // 2
        for _, array in bundle.tensors()
        if array.ndim == 2
        and array.dtype == np.float32
        and is_exact_in_bf16(array[:: max(len(array) // _SAMPLED_ROWS, 1)])
    )
