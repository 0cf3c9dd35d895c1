"""Reads image files with Pillow, which is imported late: a GPU's benchmarks run without it."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from remask.models.vision import Tiling, Vision
from remask_client import InvalidRequest

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 8192**2
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values that swap the sides


@dataclass(frozen=True)
class Picture:
    """An image file whose header has been checked. Only `tiles` decodes it."""

    name: str  # for errors
    data: bytes = field(repr=False)
    tiling: Tiling
    digest: bytes  # of the file and its tiling

    @classmethod
    def read(cls, name: str, data: bytes, vision: Vision, is_low: bool) -> "Picture":
        from PIL.Image import Image

        with _opened(data) as image:
            if (width := image.width) * (height := image.height) > MOST_PIXELS:
                limit = f"the limit is {MOST_PIXELS:,} in all"
                raise InvalidRequest(f"has {width} by {height} pixels, and {limit}")
            # A PNG's own method decodes the pixels, to look for an eXIf chunk after them.
            exif = image.getexif() if b"eXIf" in data else Image.getexif(image)
        size = (height, width) if exif.get(_ORIENTATION) in _SIDEWAYS else (width, height)
        tiling = vision.tiling(*size, is_low)
        return cls(name, data, tiling, hashlib.sha256(repr(tiling).encode() + data).digest())

    def tiles(self, vision: Vision) -> list[np.ndarray]:
        """Each is [height, width, 3], in bytes."""
        from PIL import Image, ImageOps

        with named(self.name), _opened(self.data) as file:
            ImageOps.exif_transpose(file, in_place=True)
            image = _in_rgb(file)
        for size in self.tiling.sizes:
            image = image.resize(size, Image.Resampling[vision.filter])
        (rows, columns), pixels = self.tiling.grid, np.asarray(image)
        tiles = [tile for row in np.vsplit(pixels, rows) for tile in np.hsplit(row, columns)]
        if len(tiles) > 1:
            tiles.append(
                np.asarray(image.resize(self.tiling.tile, Image.Resampling[vision.filter]))
            )
        return tiles


@contextmanager
def named(name: str) -> Iterator[None]:
    """Start each refusal with the image's name."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"{name} {error}", "messages") from None


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except InvalidRequest:
        raise
    except Image.UnidentifiedImageError:
        raise InvalidRequest("is damaged, or is not a PNG, JPEG, WebP or GIF file") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidRequest(f"has more than {MOST_PIXELS:,} pixels") from None
    except Exception as error:  # its decoders raise errors of many types
        raise InvalidRequest(f"is damaged: {error}") from None


def _in_rgb(image: "Image") -> "Image":
    """With transparency over white."""
    from PIL import Image

    if image.mode.startswith("I"):  # `convert` would clip 16-bit grey
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
