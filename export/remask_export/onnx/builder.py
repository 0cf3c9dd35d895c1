"""Collects an ONNX graph's nodes and initializers."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from remask.bundle.bundle import WEIGHTS_FILE, StoredTensor

_OPSET, _IR_VERSION = 24, 11  # the newest that both TensorRT 11 and ONNX Runtime read

Shape = Sequence[int | str]


class Builder:
    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        dtype: ir.DataType,
        folder: Path | str,
        file: str = WEIGHTS_FILE,
    ) -> None:
        """The weights stay in their `file`, which is in `folder`."""
        self.tensors, self.dtype, self._folder, self._file = tensors, dtype, folder, file
        self._inputs: dict[str, ir.Value] = {}
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name=Path(file).stem)

    def input(self, name: str, dtype: ir.DataType, shape: Shape) -> ir.Value:
        """Each input is declared when it is first used, since TensorRT takes no unused one."""
        if name not in self._inputs:
            self._inputs[name] = self.named(ir.Value(), name, dtype, shape)
            self._graph.inputs.append(self._inputs[name])
        return self._inputs[name]

    def output(self, value: ir.Value, name: str, dtype: ir.DataType, shape: Shape) -> None:
        self._graph.outputs.append(self.named(value, name, dtype, shape))

    def update(self, given: ir.Value, new: ir.Value) -> None:
        """`new` is the output that a runtime binds to the memory of the input `given`."""
        new.name, new.type, new.shape = f"{given.name}.updated", given.type, given.shape
        self._graph.outputs.append(new)

    def named(self, value: ir.Value, name: str, dtype: ir.DataType, shape: Shape) -> ir.Value:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
        return value

    def op(self, kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.outputs_of(kind, 1, *inputs, **attributes)[0]

    def reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        """A size of 0 keeps that of the same axis of `value`."""
        return self.op("Reshape", value, self.ints(shape))

    def split(self, value: ir.Value, sizes: Sequence[int], axis: int) -> Sequence[ir.Value]:
        return self.outputs_of("Split", len(sizes), value, self.ints(sizes), axis=axis)

    def top(self, value: ir.Value, count: ir.Value, largest: int = 1) -> Sequence[ir.Value]:
        """Values and indices along the last axis, in order."""
        return self.outputs_of("TopK", 2, value, count, largest=largest)

    def outputs_of(
        self, kind: str, count: int, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=count)
        self._graph.opset_imports.setdefault(domain, 1)
        self._graph.append(node)
        return node.outputs

    def ints(self, values: int | Sequence[int]) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def ones(self, size: int) -> ir.Value:
        return self.constant(np.ones(size, self.dtype.numpy()), f"{size} ones")

    def constant(self, array: np.ndarray, label: str | None = None) -> ir.Value:
        """Its name has a colon, which tells it from a weight."""
        name = f"{array.dtype}:{label or array.tolist()}"
        known = self._graph.initializers.get(name)
        return self._register(ir.tensor(array, name=name)) if known is None else known

    def weight(self, name: str) -> ir.Value:
        if (known := self._graph.initializers.get(name)) is not None:
            return known
        kind, shape, offset = self.tensors[name]
        dtype = ir.DataType[kind]
        place = self._file, offset, prod(shape) * dtype.bitwidth // 8
        tensor = ir.ExternalTensor(
            *place, dtype, shape=ir.Shape(shape), name=name, base_dir=self._folder
        )
        return self._register(tensor)

    def widened(self, value: ir.Value, weight: str) -> ir.Value:
        """`value` is `weight`, or rows of it. That may be stored in a smaller type than `dtype`."""
        stored = self.weight(weight).const_value
        is_same = stored is not None and stored.dtype == self.dtype
        return value if is_same else self.op("Cast", value, to=self.dtype)

    def model(self) -> ir.Model:
        return ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="remask")

    def _register(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=tensor.name, const_value=tensor)
        self._graph.register_initializer(value)
        return value
