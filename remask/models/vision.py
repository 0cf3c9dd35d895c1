"""How a model takes images: the sizes that it scales them to, and their tokens in a prompt.

A vision tower turns a tile of pixels into embeddings. They replace those of the placeholder tokens.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from remask.program.ops import Attention, Embed, Op, Program
from remask_client import InvalidRequest

Size = tuple[int, int]  # the width and the height, in pixels
Spell = Callable[[Sequence[int]], str]

# Qwen's own limit is 16,384 tokens, and a tower's time grows with their square.
_MOST_QWEN_TOKENS, _LOW_QWEN_TOKENS, _LOW_GEMMA_TOKENS = 2560, 256, 70
_LONGEST_QWEN_RATIO = 200


class Tiling(NamedTuple):
    """An image is scaled to each of `sizes` in turn, and the result is cut into tiles, row by row.

    If there are several, all of it follows once more, scaled to one tile.
    """

    sizes: Sequence[Size]
    tile: Size

    @property
    def grid(self) -> tuple[int, int]:
        """The tiles' rows and columns."""
        return self.sizes[-1][1] // self.tile[1], self.sizes[-1][0] // self.tile[0]


@dataclass(frozen=True, kw_only=True)
class Vision(ABC):
    """A manifest stores its `name` and fields."""

    name: ClassVar[str]
    filter: ClassVar[str] = "BICUBIC"  # as Pillow names it

    placeholder: int
    side: int  # of the square of pixels that makes one token
    around: Sequence[int] = ()  # the tokens before and after an image's placeholders

    @abstractmethod
    def tiling(self, width: int, height: int, is_low: bool) -> Tiling:
        """`is_low` stands for OpenAI's `detail: low`."""

    def text(self, tiling: Tiling, spell: Spell) -> str:
        """What takes the place of the one placeholder that a chat template writes for an image."""
        return spell([self.placeholder]) * math.prod(self.tokens_of(tiling.tile))

    def in_template(self, spell: Spell) -> str:
        """What a chat template writes for an image."""
        return spell([self.placeholder])

    def tokens_of(self, tile: Size) -> tuple[int, int]:
        """Their rows and columns."""
        return tile[1] // self.side, tile[0] // self.side

    @property
    def widest_two_way(self) -> int:
        """The most tokens of an image, if they all see each other and so need one pass. Else 0."""
        return 0

    @property
    def input_id(self) -> int:
        """What the model is given in place of a placeholder."""
        return self.placeholder

    def applied_to(self, program: Program) -> Program:
        """The model's pass, with embeddings of images as a further input."""
        first, *rest = program.ops
        assert isinstance(first, Embed)
        changed = (self._attention(op) if isinstance(op, Attention) else op for op in rest)
        return replace(program, ops=(replace(first, takes_images=True), *changed))

    def _attention(self, op: Attention) -> Op:
        return op


@dataclass(frozen=True, kw_only=True)
class SmolVlmVision(Vision):
    name, filter = "smolvlm", "LANCZOS"

    tile: int
    longest_side: int
    splits: bool  # otherwise every image is one tile

    def tiling(self, width: int, height: int, is_low: bool) -> Tiling:
        """Even a small image is enlarged to `longest_side`."""
        longest, tile, ratio = self.longest_side, self.tile, width / height
        short = int(longest / ratio if ratio >= 1 else longest * ratio)
        short = max(short + short % 2, 1)
        long_tiles = math.ceil(longest / tile)
        short_tiles = max(math.ceil(int(long_tiles * tile * short / longest) / tile), 1)
        whole = (long_tiles * tile, short_tiles * tile)
        sizes = [(longest, short), whole if self.splits and not is_low else (tile, tile)]
        return Tiling(sizes if ratio >= 1 else [(b, a) for a, b in sizes], (tile, tile))

    def text(self, tiling: Tiling, spell: Spell) -> str:
        tile, mark = super().text(tiling, spell), "<fake_token_around_image>"
        whole, (rows, columns) = f"{mark}<global-img>{tile}{mark}", tiling.grid
        lines = (
            "".join(f"{mark}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        )
        return whole if rows == columns == 1 else "\n".join([*lines, "", whole])


@dataclass(frozen=True, kw_only=True)
class QwenVision(Vision):
    """With M-RoPE: a position is three numbers, which are equal for text.

    The token in row r and column c of an image that starts at p has (p, p + r, p + c). The text
    after the image goes on from the greatest of these.
    """

    name = "qwen"

    least_area: int
    most_area: int
    rope_sections: Sequence[int]  # how many of rope's pairs go by each of the three numbers

    def tiling(self, width: int, height: int, is_low: bool) -> Tiling:
        if max(width, height) > _LONGEST_QWEN_RATIO * min(width, height):
            raise InvalidRequest(f"has one side over {_LONGEST_QWEN_RATIO} times the other")
        tokens, side = _LOW_QWEN_TOKENS if is_low else _MOST_QWEN_TOKENS, self.side
        most = min(self.most_area, tokens * side**2)
        least = min(self.least_area, most)
        sides = [round(each / side) * side for each in (width, height)]
        if math.prod(sides) > most:
            factor = math.sqrt(width * height / most)
            sides = [max(math.floor(each / factor / side), 1) * side for each in (width, height)]
        elif math.prod(sides) < least:
            factor = math.sqrt(least / (width * height))
            sides = [math.ceil(each * factor / side) * side for each in (width, height)]
        return Tiling([size := (sides[0], sides[1])], size)

    def in_template(self, spell: Spell) -> str:
        return spell([self.around[0], self.placeholder, self.around[1]])

    def _attention(self, op: Attention) -> Op:
        pairs = range(op.shape.size // 2)
        axes = (pair % 3 if pair < 3 * self.rope_sections[pair % 3] else 0 for pair in pairs)
        return replace(op, rope_axes=tuple(axes))


@dataclass(frozen=True, kw_only=True)
class GemmaVision(Vision):
    name = "gemma"

    most_tokens: int
    pad_id: int
    two_way_layers: str  # those in which an image's tokens see each other: all, sliding or none

    def tiling(self, width: int, height: int, is_low: bool) -> Tiling:
        most = min(self.most_tokens, _LOW_GEMMA_TOKENS) if is_low else self.most_tokens
        factor = math.sqrt(most * self.side**2 / (width * height))
        counts = [math.floor(factor * each / self.side) for each in (width, height)]
        if not min(counts):  # a strip, one token wide
            counts = [min(max(a // b, 1), most) for a, b in ((width, height), (height, width))]
        return Tiling([size := (counts[0] * self.side, counts[1] * self.side)], size)

    def text(self, tiling: Tiling, spell: Spell) -> str:
        return spell(self.around[:1]) + super().text(tiling, spell) + spell(self.around[1:])

    @property
    def widest_two_way(self) -> int:
        return 0 if self.two_way_layers == "none" else self.most_tokens

    @property
    def input_id(self) -> int:
        """The E series reads its per-layer table at this id."""
        return self.pad_id

    def _attention(self, op: Attention) -> Op:
        is_causal = self.two_way_layers == "sliding" and not op.shape.window
        return replace(op, shape=op.shape._replace(is_causal=is_causal))


VISIONS: dict[str, type[Vision]] = {
    each.name: each for each in (SmolVlmVision, QwenVision, GemmaVision)
}
