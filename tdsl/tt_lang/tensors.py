"""How each tensor lies on tiles. TT-Lang moves whole tiles, so everything has to be in them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import REMEMBERED, Expr, axis
from tdsl.ir.specs import TILE, Memory, TensorSpec, tiles_in
from tdsl.schedule.tiled.geometry import length_of

FORMATS = ("float32", "bfloat16", "bfloat8_b")

Frame: TypeAlias = tuple[Expr | None, Expr | None]  # the axes that run down a block, and across


@dataclass(eq=False)
class Tensor:
    """An argument or a result has its last two axes in the tiles, and a vector is one row.

    Any other is a matrix of tiles: its `plane` runs through them, and its other axes are stacked.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: str  # "argument", "result", "constant" or "intermediate"
    planned: TensorSpec | None
    values: np.ndarray[Any, Any] | None = None
    plane: tuple[int | None, int | None] | None = None
    leading: tuple[int, ...] = ()  # ones in front of that matrix, if blocks have them too

    def __post_init__(self) -> None:
        if self.is_given:
            self.shape = (1,) * (2 - len(self.shape)) + self.shape
            self.plane = len(self.shape) - 2, len(self.shape) - 1

    @property
    def is_given(self) -> bool:
        return self.role in ("argument", "result")

    @property
    def sides(self) -> tuple[int | None, int | None]:
        assert self.plane is not None
        return self.plane

    @property
    def stacked(self) -> list[int]:
        return [each for each in range(len(self.shape)) if each not in self.sides]

    @property
    def tiles(self) -> tuple[int, int]:
        """Down and across one plane."""
        down, across = (1 if each is None else tiles_in(self.shape[each]) for each in self.sides)
        return down, across

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.is_given:
            return self.shape
        planes = math.prod(self.shape[each] for each in self.stacked)
        return *self.leading, planes * self.tiles[0] * TILE, self.tiles[1] * TILE

    @property
    def spec(self) -> TensorSpec:
        """Where the plan has it, unless tiles would take more of L1 than the plan allowed for."""
        own = TensorSpec(self.stored_shape, self.dtype, "tile")
        if self.planned is None:
            return own
        memory = self.planned.memory
        is_alike = self.planned.layout == "tile" and self.planned.nbytes == own.nbytes
        if not (is_alike or self.is_given):
            is_small = own.pages <= max(self.planned.nbytes // own.page_bytes, _FEW_TILES)
            memory = Memory(memory.buffer if is_small else "dram")
        return TensorSpec(own.shape, own.dtype, "tile", memory)

    def frame(self, access: Expr) -> Frame:
        down, across = (None if x is None else driver(access.indices[x]) for x in self.sides)
        return down, across


_FEW_TILES = 64  # about one for each core


@lru_cache(REMEMBERED)
def driver(position: Expr) -> Expr | None:
    """The axis that an index follows one for one, through any tile of that axis."""

    def is_followed(along: Expr) -> bool:
        length = length_of(along)
        within = axis("within", min(length, TILE))
        start = axis("tile", tiles_in(length)) * TILE
        return within not in (substitute(position, {along: start + within}) - within).free

    axes = sorted((x for x in position.free if x.op == "axis"), key=lambda each: each.name)
    return max(filter(is_followed, axes), key=length_of, default=None)


def within(frame: Frame, axes: Iterable[Expr | None]) -> Frame:
    """With only some of its axes."""
    kept = set(axes)
    return frame[0] if frame[0] in kept else None, frame[1] if frame[1] in kept else None


class Classes:
    """Union-find."""

    def __init__(self) -> None:
        self.parents: dict[Hashable, Hashable] = {}

    def find(self, member: Hashable) -> Hashable:
        while (parent := self.parents.get(member)) is not None:
            member = parent
        return member

    def join(self, members: Sequence[Hashable]) -> None:
        first, *others = dict.fromkeys(map(self.find, members))
        self.parents |= dict.fromkeys(others, first)
