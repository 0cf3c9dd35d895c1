"""Reads the metadata and the list of tensors at the start of a GGUF file."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from remask.bundle.precisions import BLOCK
from remask.errors import ModelError
from remask_export.checkpoint.gguf.names import shards_of

# In these types a weight is an integer of so many bits, times the fp16 that starts its block of 32.
_INTEGER_BITS = {Type.Q4_0: 4, Type.Q5_0: 8, Type.Q8_0: 8, Type.IQ4_NL: 8}
_LENGTH = struct.Struct("<Q")


class CutShort(ModelError):
    """The file ends before all that its header describes."""


@dataclass(frozen=True)
class Tensor:
    """A tensor, or some of its rows. It is read as a `Stored` is."""

    name: str
    file: Path
    offset: int
    shape: tuple[int, ...]
    type: Type
    rows: np.ndarray | None = None  # the stored row that gives each row
    columns: np.ndarray | None = None  # likewise
    restore: Callable[[np.ndarray], np.ndarray] | None = None  # the checkpoint's values

    @property
    def dtype(self) -> str:
        return self.type.name if self.type in (Type.F16, Type.BF16) else "F32"

    @property
    def size(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) * size // weights

    @property
    def bits(self) -> int | None:
        """Those of the int4 or int8 that holds its values exactly, if one does."""
        splits_blocks = self.columns is not None and np.ptp(self._column_blocks(), axis=1).any()
        return None if splits_blocks or self.restore else _INTEGER_BITS.get(self.type)

    def part(self, start: int, stop: int) -> "Tensor":
        offset = self.offset + start * self.size // self.shape[0]
        return replace(self, offset=offset, shape=(stop - start, *self.shape[1:]))

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        with np.errstate(all="ignore"):  # the caller refuses NaN and infinity
            values = gguf.dequantize(self._bytes(start, stop), self.type)
            values = values.reshape(-1, *self.shape[1:])
            values = values if self.columns is None else values[:, self.columns]
            return self.restore(values) if self.restore else values

    def scales(self) -> np.ndarray:
        """[rows, blocks] in fp16, if it has `bits`."""
        blocks = self._bytes(0, None).reshape(self.shape[0], self.shape[1] // BLOCK, -1)
        scales = blocks[..., :2].copy().view(np.float16)[..., 0]
        return scales if self.columns is None else scales[:, self._column_blocks()[:, 0]]

    def _column_blocks(self) -> np.ndarray:
        assert self.columns is not None
        return self.columns.reshape(-1, math.gcd(BLOCK, len(self.columns))) // BLOCK

    def _bytes(self, start: int, stop: int | None) -> np.ndarray:
        shape = self.shape[0], self.size // self.shape[0]
        stored = np.asarray(np.memmap(self.file, np.uint8, "r", self.offset, shape))
        return stored[start:stop] if self.rows is None else stored[self.rows[start:stop]]


class _Reader(gguf.GGUFReader):
    """It needs only the header. The library's own reader makes several arrays for each token, which
    takes ten seconds for Gemma's vocabulary, and does not notice where a file ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.found: list[Tensor] = []
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """An array's one part has all of its items."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, at = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind != GGUFValueType.STRING:
            items = self._get(at, self.gguf_scalar_to_np[kind], count)
            return 12 + items.nbytes, [items], [0], [GGUFValueType.ARRAY]
        self._get(at, np.uint64, count)  # a damaged count fails here, and not after a long loop
        data, texts = self.data.data, []
        for _ in range(count):
            start, at = at + 8, at + 8 + _LENGTH.unpack_from(data, at)[0]
            if at > len(data):
                raise EOFError
            texts.append(str(data[start:at], "utf-8", "replace"))
        return at - orig_offs, [np.array(texts, object)], [0], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            sizes, (number,), (offset,) = (part.tolist() for part in field.parts[3:])
            try:
                kind = Type(number)
                weights, size = gguf.GGML_QUANT_SIZES[kind]
                gguf.dequantize(np.zeros((1, size), np.uint8), kind)
            except (ValueError, NotImplementedError):
                named = next((each.name for each in Type if each == number), number)
                raise ModelError(
                    f"{self.path.name} has {field.name} in the type {named}, which the gguf "
                    "package can't dequantise: use a file in another type"
                ) from None
            if not sizes or not all(sizes) or sizes[0] % weights:
                raise ValueError(f"{field.name} has the shape {sizes[::-1]}")
            at = int(start_offs) + offset
            self.found.append(Tensor(field.name, self.path, at, tuple(sizes[::-1]), kind))


def read_header(path: Path) -> tuple[dict[str, Any], list[Tensor]]:
    try:
        reader = _Reader(path)
        return {key: _value(field) for key, field in reader.fields.items()}, reader.found
    except ModelError:
        raise
    except (EOFError, struct.error):
        raise CutShort(
            f"{path.name} ends inside its header: it is half downloaded or damaged"
        ) from None
    except OSError as error:
        raise ModelError(f"can't read {path}: {error.strerror}") from None
    except (ValueError, KeyError, OverflowError) as error:
        raise ModelError(f"{path.name} is damaged, or is no GGUF file: {error}") from None


def _value(field: gguf.ReaderField) -> Any:
    if field.types == [GGUFValueType.FLOAT32]:  # as the config had it: 1e-06, not 9.99999997e-07
        return float(str(field.parts[-1][0]))
    return field.parts[-1].tolist() if field.types == [GGUFValueType.ARRAY] else field.contents()


def read_shards(first: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A model's metadata, which its first file has, and the tensors of all of its files."""
    paths = [first.with_name(name) for name in shards_of(first.name)]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise ModelError(f"{missing[0]} is missing: the model is split into {len(paths)} files")
    headers = list(map(read_header, paths))
    for number, (path, (metadata, tensors)) in enumerate(zip(paths, headers, strict=True)):
        own = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if own != (number, len(paths)):
            raise ModelError(
                f"{path.name} is part {own[0] + 1} of {own[1]}: the files of a split model need "
                f"their own names, which end as in -{own[0] + 1:05}-of-{own[1]:05}.gguf"
            )
        needed = max((each.offset + each.size for each in tensors), default=0)
        if (size := path.stat().st_size) < needed:
            raise CutShort(
                f"{path.name} is cut short, with {size:,} of {needed:,} bytes: download it again"
            )
    return headers[0][0], {each.name: each for _, tensors in headers for each in tensors}
