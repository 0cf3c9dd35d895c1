"""Collects an ONNX graph's nodes, while its weights stream to a file beside it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

_OPSET, _IR_VERSION = 24, 11  # the newest that both TensorRT 11 and ONNX Runtime read
_ALIGNMENT = 64

Shape = Sequence[int | str]


class Builder:
    def __init__(self, weights_file: BinaryIO, dtype: ir.DataType) -> None:
        self._file, self.dtype = weights_file, dtype
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name="denoiser")

    def input(self, name: str, dtype: ir.DataType, shape: Shape) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self._graph.inputs.append(value)
        return value

    def output(self, value: ir.Value, name: str, dtype: ir.DataType, shape: Shape) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
        self._graph.outputs.append(value)

    def op(self, kind: str, *inputs: ir.Value, domain: str = "", **attributes: Any) -> ir.Value:
        node = ir.node(kind, inputs, attributes, domain=domain)
        self._graph.opset_imports.setdefault(domain, 1)
        self._graph.append(node)
        return node.outputs[0]

    def split(self, value: ir.Value, sizes: Sequence[int], axis: int) -> Sequence[ir.Value]:
        node = ir.node("Split", [value, self.ints(sizes)], {"axis": axis}, num_outputs=len(sizes))
        self._graph.append(node)
        return node.outputs

    def ints(self, values: int | Sequence[int]) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def constant(self, array: np.ndarray, name: str | None = None) -> ir.Value:
        name = name or f"{array.dtype}:{array.tolist()}"
        known = self._graph.initializers.get(name)
        return self._register(ir.tensor(array, name=name)) if known is None else known

    def weight(
        self,
        name: str,
        shape: Sequence[int],
        pieces: Iterable[np.ndarray],
        dtype: ir.DataType | None = None,
    ) -> ir.Value:
        """A weight that is asked for twice is written once."""
        if name in self._graph.initializers:
            return self._graph.initializers[name]
        dtype = dtype or self.dtype
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        for piece in pieces:
            self._file.write(piece.astype(dtype.numpy(), copy=False).tobytes())
        length = self._file.tell() - offset
        location = Path(self._file.name).name
        return self._register(
            ir.ExternalTensor(location, offset, length, dtype, shape=ir.Shape(shape), name=name)
        )

    def save(self, path: Path) -> None:
        ir.save(ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="remask"), path)

    def _register(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=tensor.name, const_value=tensor)
        self._graph.register_initializer(value)
        return value
