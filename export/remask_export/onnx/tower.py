"""The blocks that vision towers are made of, as an ONNX graph in fp32.

The graph takes one tile of pixels. A grid is [rows, columns, width], and all else has a row for
each patch. A weight is copied from the checkpoint when the graph first uses it.
"""

from collections.abc import Mapping, Sequence
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from remask.bundle.bundle import TOWER_WEIGHTS_FILE, StoredTensor
from remask.errors import ModelError
from remask_export.checkpoint.tensors import FLOAT_TYPES, Stored
from remask_export.onnx.builder import Builder

_FLOAT, _ALIGNMENT = ir.DataType.FLOAT, 64


class Tower(Builder):
    def __init__(self, stored: Mapping[str, Stored], file: BinaryIO) -> None:
        self._index: dict[str, StoredTensor] = {}
        super().__init__(self._index, _FLOAT, "", TOWER_WEIGHTS_FILE)
        self.stored, self._weights_file = stored, file

    def read(self, name: str) -> np.ndarray:
        if name not in self.stored or self.stored[name].dtype not in FLOAT_TYPES:
            raise ModelError(f"{name} is missing or quantised")
        return self.stored[name].read().reshape(self.stored[name].shape)

    def put(self, name: str, array: np.ndarray | None = None) -> ir.Value:
        """The checkpoint's tensor, or an `array` that was made from it, in its stored type."""
        array, file = self.read(name) if array is None else array, self._weights_file
        file.write(bytes(-file.tell() % _ALIGNMENT))
        dtype = ir.DataType.from_numpy(array.dtype)
        self._index[name] = StoredTensor(dtype.name, array.shape, file.tell())
        file.write(array.tobytes())
        return self.widened(self.weight(name), name)

    def floats(self, values: float | Sequence[float] | np.ndarray) -> ir.Value:
        return self.constant(np.array(values, np.float32))

    def patches(self, size: int, mean: Sequence[float], deviation: Sequence[float]) -> ir.Value:
        """The grid of normalised patches. It also sets `rows` and `columns`, their counts."""
        pixels = self.input("pixels", ir.DataType.UINT8, ["height", "width", 3])
        x = self.op("Div", self.op("Cast", pixels, to=_FLOAT), self.floats(255))
        x = self.op("Div", self.op("Sub", x, self.floats(mean)), self.floats(deviation))
        grid = self.squares(x, size, 3)
        self._sides = self.op("Shape", grid, end=2)
        self.rows, self.columns = (self.op("Gather", self._sides, self.ints(n)) for n in range(2))
        return self.reshape(grid, -1, 3 * size**2)

    def squares(self, grid: ir.Value, size: int, width: int) -> ir.Value:
        """A grid in which each square of `size` by `size` entries is joined, row by row."""
        for joined in (size * width, size * size * width):
            grid = self.op("Transpose", self.reshape(grid, 0, -1, joined), perm=[1, 0, 2])
        return grid

    def merged(self, x: ir.Value, size: int, width: int) -> ir.Value:
        """A row for each square of patches."""
        grid = self.op("Reshape", x, self.op("Concat", self._sides, self.ints([width]), axis=0))
        return self.reshape(self.squares(grid, size, width), -1, size * size * width)

    def interpolated(self, name: str, width: int) -> ir.Value:
        """A square table of positions, stretched bilinearly over the patches."""
        table = self.read(name)
        side = round(len(table) ** 0.5)
        planes = self.put(name, table.T.reshape(1, width, side, side))
        sizes = self.op("Concat", self.ints([1, width]), self._sides, axis=0)
        options = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
        (stretched,) = self.outputs_of("Resize", 1, planes, None, None, sizes, **options)
        return self.op("Transpose", self.reshape(stretched, width, -1), perm=[1, 0])

    def by_place(self, of_rows: ir.Value, of_columns: ir.Value, width: int) -> ir.Value:
        """For each patch, one table's entry for its row plus another's for its column."""
        rows = self.op("Gather", of_rows, self._up_to(self.rows))
        columns = self.op("Gather", of_columns, self._up_to(self.columns))
        return self.reshape(self.op("Add", self.reshape(rows, 0, 1, width), columns), -1, width)

    def angles(self, of_rows: np.ndarray, of_columns: np.ndarray) -> tuple[ir.Value, ir.Value]:
        """Each patch's cosines and sines, given each dimension's angle a row and a column."""
        tables = []
        for count, rates in ((self.rows, of_rows), (self.columns, of_columns)):
            places = self.reshape(self.op("Cast", self._up_to(count), to=_FLOAT), -1, 1)
            tables.append(self.op("Mul", places, self.floats(rates)))
        angles = self.reshape(self.by_place(tables[0], tables[1], len(of_rows)), 0, 1, -1)
        return self.op("Cos", angles), self.op("Sin", angles)

    def rotated(self, x: ir.Value, angles: Sequence[ir.Value], size: int, run: int) -> ir.Value:
        """Rope on heads of `size`. In each `run` of dimensions, the two halves are the pairs."""
        x, places = self.reshape(x, 0, -1, size), np.arange(size)
        signs = np.where(places % run < run // 2, -1, 1)
        partners = self.op("Gather", x, self.ints((places - signs * (run // 2)).tolist()), axis=2)
        turned = self.op("Mul", partners, self.op("Mul", angles[1], self.floats(signs)))
        return self.reshape(self.op("Add", self.op("Mul", x, angles[0]), turned), 0, -1)

    def attention(self, qkv: Sequence[ir.Value], heads: int, scale: float) -> ir.Value:
        """Of all patches to all. ONNX Runtime's own operator never holds the whole scores."""
        batches = (self.op("Unsqueeze", each, self.ints([0])) for each in qkv)
        attended = self.op(
            "MultiHeadAttention", *batches, domain="com.microsoft", num_heads=heads, scale=scale
        )
        return self.op("Squeeze", attended, self.ints([0]))

    def linear(self, x: ir.Value, module: str, weight: np.ndarray | None = None) -> ir.Value:
        bias = [self.put(f"{module}.bias")] if f"{module}.bias" in self.stored else []
        return self.op("Gemm", x, self.put(f"{module}.weight", weight), *bias, transB=1)

    def layer_norm(self, x: ir.Value, module: str, eps: float) -> ir.Value:
        weights = (self.put(f"{module}.{each}") for each in ("weight", "bias"))
        return self.op("LayerNormalization", x, *weights, epsilon=eps)

    def rms_norm(self, x: ir.Value, module: str | None, size: int, eps: float) -> ir.Value:
        """Of each run of `size` columns. Without a `module` it has no gains."""
        gains = self.put(f"{module}.weight") if module else self.ones(size)
        normed = self.op("RMSNormalization", self.reshape(x, 0, -1, size), gains, epsilon=eps)
        return self.reshape(normed, 0, -1)

    def gelu(self, x: ir.Value) -> ir.Value:
        return self.op("Gelu", x, approximate="tanh")

    def _up_to(self, count: ir.Value) -> ir.Value:
        return self.op("Range", self.ints(0), count, self.ints(1))
