"""Writes changed copies of the GGUF files that llama.cpp's converter made."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.goldens import ROOT

CONVERTED = ROOT / "gguf"


def rewrite(path, source="qwen3", types=lambda name: Type.F32, keys=(), tensors=(), **options):
    """`types` gives each matrix's type by its name. `keys` and `tensors` replace the source's, and
    None removes one. A tensor is an array, or its bytes and their type."""
    reader = gguf.GGUFReader(CONVERTED / f"{source}.gguf")
    values = {key: field.contents() for key, field in reader.fields.items()} | dict(keys)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), **options)
    for key, value in values.items():
        if value not in (None, []) and not key.startswith("GGUF."):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    arrays = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    for name, array in (arrays | dict(tensors)).items():
        if isinstance(array, tuple):
            writer.add_tensor(name, array[0], raw_dtype=array[1])
        elif array is not None:
            is_matrix = array.ndim > 1 and array.shape[-1] % 32 == 0 and "gate_inp" not in name
            kind = types(name) if is_matrix else Type.F32
            writer.add_tensor(name, gguf.quantize(np.array(array), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantised(folder, kind, source="qwen3", **changes):
    return rewrite(folder / f"{source}-{kind}.gguf", source, lambda name: Type[kind], **changes)
