"""A kernel's dataflow buffers, and the tables that its masks are read from."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import maximum, minimum, substitute
from tdsl.ir.expr.expression import Expr
from tdsl.ir.records import record
from tdsl.ir.specs import TILE, TensorSpec
from tdsl.tt_lang.source import Names
from tdsl.tt_lang.tensors import Frame


@dataclass(eq=False)
class Buffer:
    name: str
    like: str | None  # a tensor of its dtype and rank, if it has one
    dtype: str
    shape: tuple[int, ...]
    count: int
    threads: tuple[str, str]  # that fill it and empty it
    last_step: int
    holds_masks: bool = False

    @property
    def bytes(self) -> int:
        tile = TensorSpec((TILE, TILE), self.dtype, "tile").nbytes
        return self.count * math.prod(self.shape) * tile


class Buffers:
    """They all exist at once, so a kernel that is short of room lets its steps take turns."""

    def __init__(self, names: Names, are_shared: bool) -> None:
        self.names, self.are_shared = names, are_shared
        self.all: list[Buffer] = []

    def add(self, wanted: Buffer, first_step: int) -> str:
        """The name of a buffer that is as `wanted` from `first_step` on."""
        form = attrgetter("dtype", "shape", "threads")
        for each in self.all:
            may_share = self.are_shared or (each.holds_masks and wanted.holds_masks)
            if may_share and form(each) == form(wanted) and each.last_step < first_step:
                each.count, each.last_step = max(each.count, wanted.count), wanted.last_step
                return each.name
        wanted.name = self.names.new(f"{wanted.name}_dfb")
        self.all.append(wanted)
        return wanted.name

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self.all)


@record
class Masks:
    """For each offset, a block that tells where `offset + steps . (row, column)` is at least 0."""

    shape: tuple[int, ...]
    steps: tuple[int, int]
    offsets: range


def masks_for(
    margin: Expr, frame: Frame, shape: tuple[int, ...], corner: Mapping[Expr, Expr]
) -> tuple[Masks, Expr]:
    """A table and the entry for the block at `corner`. Blocks far from the edge share an entry."""
    terms = index.polynomial(margin)
    down, across = (0 if each is None else terms.get((each,), 0) for each in frame)
    reach = [
        step * (tiles * TILE - 1) for step, tiles in zip((down, across), shape[-2:], strict=True)
    ]
    all_false, all_true = -1 - sum(max(x, 0) for x in reach), -sum(min(x, 0) for x in reach)
    offset = substitute(margin, corner)
    stride = math.gcd(*(n for factors, n in index.polynomial(offset).items() if factors)) or 1
    low, high = map(int, index.bounds(offset))
    first = min(low + max(all_false - low, 0) // stride * stride, high)
    last = max(high - max(high - all_true, 0) // stride * stride, first)
    entry = minimum(maximum((offset - first) // stride, 0), (last - first) // stride)
    return Masks(shape, (down, across), range(first, last + 1, stride)), entry
